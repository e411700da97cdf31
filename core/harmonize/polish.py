"""What a camera's response cannot explain: other weather, a different sky, shade where there was sun.

Once the responses are solved, each photo is nudged towards its neighbours by a smooth function of colour and
position. The neighbours stay as solved, so nothing adds up along a chain. B counts that function's terms.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from ..colour import LUMA
from ..matching.overlap import Overlap
from .equations import CONTRAST_SCALE, INDEPENDENT_SAMPLES, NOISE_FLOOR, OUTLIER_SCALE
from .light import modes_at

MAX_OVERLAPS = 10
REFERENCE_WORTH = 12  # in other neighbours: its colours are right by definition
MODES = 24
NEGLIGIBLE = 0.015  # a smaller polish is mostly gloss and parallax, and fades to none

Solved = Callable[[int, np.ndarray, np.ndarray], np.ndarray]  # a photo, colours and positions to colours


@dataclass(frozen=True)
class Polish:
    coefficients: np.ndarray | None  # [3, B]

    def __call__(self, rgb: np.ndarray, xy: np.ndarray) -> np.ndarray:
        """Solved colours [..., 3, S] at positions [..., 2, S or 1], polished."""
        return rgb if self.coefficients is None else rgb + self.coefficients @ _terms(rgb, xy)


def fit_polish(photo: int, overlaps: Sequence[Overlap], reference: int, solved: Solved) -> Polish:
    """`overlaps` are those that `photo` is part of."""
    best = sorted(overlaps, key=lambda overlap: (reference not in overlap.pair, -overlap.extent))[
        :MAX_OVERLAPS
    ]
    if not best:
        return Polish(None)
    designs, residuals, weights = zip(
        *(_samples(photo, each, reference, solved) for each in best), strict=True
    )
    design, residual, weight = np.hstack(designs), np.hstack(residuals), np.stack(weights)
    coefficients = np.zeros((3, len(design)), np.float32)
    for _ in range(3):  # reweighted as in `equations`: by each overlap's own scale, and against outliers
        error = ((residual - coefficients @ design) ** 2).mean(axis=0).reshape(weight.shape)
        typical = np.array([[np.median(row[used])] for row, used in zip(error, weight > 0, strict=True)])
        weighted = design * (weight / (typical / 0.45 + NOISE_FLOOR**2 + error / OUTLIER_SCALE)).ravel()
        normal = weighted @ design.T + np.eye(len(design))
        coefficients = np.linalg.solve(normal, weighted @ residual.T).T.astype(np.float32)
    size = np.mean((coefficients @ design) ** 2)
    return Polish(coefficients * size / (size + NEGLIGIBLE**2))


def _samples(
    photo: int, overlap: Overlap, reference: int, solved: Solved
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Terms [B, S], the change wanted [3, S] and weights [S]."""
    own = overlap.pair.index(photo)
    other = 1 - own
    mine = solved(photo, overlap.rgb[own], overlap.xy[own])
    theirs = solved(overlap.pair[other], overlap.rgb[other], overlap.xy[other]).clip(0, 1)
    residual = np.where((theirs > 0.97) & (mine > theirs), 0, theirs - mine)  # both will be white
    worth = INDEPENDENT_SAMPLES * np.sqrt(overlap.extent) / len(overlap.weight)
    weight = overlap.weight * worth / (1 + (overlap.contrast**2).mean(axis=0) / CONTRAST_SCALE**2)
    # The photo's own blown highlights do count: its neighbours show what they should be.
    weight *= (
        REFERENCE_WORTH if overlap.pair[other] == reference else 1.001 - overlap.clipped[other].max(axis=0)
    )
    return _terms(mine, overlap.xy[own]), residual, weight.astype(np.float32)


def _terms(rgb: np.ndarray, xy: np.ndarray) -> np.ndarray:
    """[..., B, S], scaled so that standard normal coefficients give a plausible polish."""
    luma = (LUMA @ rgb)[..., None, :]
    shown = luma.clip(0, 1)
    tones = np.exp(-(((luma.clip(0, 1.2) - np.linspace(0, 1.2, 5, dtype=np.float32)[:, None]) / 0.35) ** 2))
    dark_and_light = np.concatenate([1 - shown, shown], axis=-2) * np.sqrt(shown)

    def by_tone(terms: np.ndarray) -> np.ndarray:
        return (terms[..., None, :] * dark_and_light[..., None, :, :]).reshape(
            *rgb.shape[:-2], -1, rgb.shape[-1]
        )

    overshoot = (luma - 1).clip(0)
    hues = rgb[..., ::2, :] - rgb[..., 1:2, :]
    places = modes_at(xy)[..., :MODES, :]
    return np.concatenate(
        [0.03 * tones, 0.3 * overshoot, by_tone(0.1 * hues), by_tone(0.05 * places)], axis=-2
    )
