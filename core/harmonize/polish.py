"""What a camera's response cannot explain: other weather, a different sky, shade where there was sun.

Once the responses are solved, each photo is nudged towards its neighbours by a smooth function of colour and
position. The neighbours stay as solved, so nothing adds up along a chain. B counts that function's terms.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from ..colour import LUMA
from ..matching.overlap import Overlap, stack_overlaps
from .equations import CONTRAST_SCALE, INDEPENDENT_SAMPLES, NOISE_FLOOR, OUTLIER_SCALE, row_medians
from .light import modes_at

MAX_OVERLAPS = 10
REFERENCE_WORTH = 12  # in other neighbours: its colours are right by definition
MODES = 24
NEGLIGIBLE = 0.015  # a smaller polish is mostly gloss and parallax, and fades to none

Solved = Callable[
    [np.ndarray, np.ndarray, np.ndarray], np.ndarray
]  # photos, colours and positions to colours


@dataclass(frozen=True)
class Polish:
    coefficients: np.ndarray | None  # [3, B]

    def __call__(self, rgb: np.ndarray, xy: np.ndarray) -> np.ndarray:
        """Solved colours [..., 3, S] at positions [..., 2, S or 1], polished."""
        if self.coefficients is None:
            return rgb
        of_colour, tones, places = _factors(rgb, xy)
        by_colour, by_place = np.hsplit(self.coefficients, [of_colour.shape[-2]])
        dark, light = (by_place[:, tone::2] @ places * tones[..., tone, None, :] for tone in range(2))
        return rgb + by_colour @ of_colour + dark + light


def fit_polish(photo: int, overlaps: Sequence[Overlap], reference: int, solved: Solved) -> Polish:
    """`overlaps` are those that `photo` is part of."""
    best = sorted(overlaps, key=lambda overlap: (reference not in overlap.pair, -overlap.extent))[
        :MAX_OVERLAPS
    ]
    if not best:
        return Polish(None)
    design, residual, weight = _samples(photo, best, reference, solved)
    coefficients = np.zeros((3, len(design)), np.float32)
    for _ in range(3):  # reweighted as in `equations`: by each overlap's own scale, and against outliers
        error = ((residual - coefficients @ design) ** 2).mean(axis=0).reshape(weight.shape)
        typical = row_medians(error, weight > 0)[:, None]
        weighted = design * (weight / (typical / 0.45 + NOISE_FLOOR**2 + error / OUTLIER_SCALE)).ravel()
        normal = weighted @ design.T + np.eye(len(design))
        coefficients = np.linalg.solve(normal, weighted @ residual.T).T.astype(np.float32)
    size = np.mean((coefficients @ design) ** 2)
    return Polish(coefficients * size / (size + NEGLIGIBLE**2))


def _samples(
    photo: int, overlaps: Sequence[Overlap], reference: int, solved: Solved
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Of P overlaps: terms [B, P S], the change wanted [3, P S] and weights [P, S]."""
    both = stack_overlaps([each if each.pair[0] == photo else each.swapped() for each in overlaps])
    mine, theirs = solved(both.pairs, both.rgb, both.xy).swapaxes(0, 1)
    theirs = theirs.clip(0, 1)
    residual = np.where((theirs > 0.97) & (mine > theirs), 0, theirs - mine)  # both will be white
    worth = INDEPENDENT_SAMPLES * np.sqrt(both.extent[:, None]) / both.weight.shape[1]
    weight = both.weight * worth / (1 + (both.contrast**2).mean(axis=1) / CONTRAST_SCALE**2)
    # The photo's own blown highlights do count: its neighbours show what they should be.
    weight *= np.where(
        both.pairs[:, 1:] == reference, REFERENCE_WORTH, 1.001 - both.clipped[:, 1].max(axis=1)
    )
    of_colour, tones, places = _factors(np.hstack([*mine]), np.hstack([*both.xy[:, 0]]))
    return np.vstack([of_colour, _products(places, tones)]), np.hstack([*residual]), weight


def _factors(rgb: np.ndarray, xy: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The terms of colour alone; then two tones and MODES places, whose products are the other terms.

    They are scaled so that standard normal coefficients give a plausible polish.
    """
    luma = (LUMA @ rgb)[..., None, :]
    shown = luma.clip(0, 1)
    tones = np.exp(-(((luma.clip(0, 1.2) - np.linspace(0, 1.2, 5, dtype=np.float32)[:, None]) / 0.35) ** 2))
    dark_and_light = np.concatenate([1 - shown, shown], axis=-2) * np.sqrt(shown)
    overshoot = (luma - 1).clip(0)
    hues = rgb[..., ::2, :] - rgb[..., 1:2, :]
    of_colour = [0.03 * tones, 0.3 * overshoot, _products(0.1 * hues, dark_and_light)]
    return np.concatenate(of_colour, axis=-2), dark_and_light, 0.05 * modes_at(xy)[..., :MODES, :]


def _products(terms: np.ndarray, tones: np.ndarray) -> np.ndarray:
    """[..., 2 K, S]: each of K terms times each of two tones."""
    return (terms[..., None, :] * tones[..., None, :, :]).reshape(*tones.shape[:-2], -1, tones.shape[-1])
