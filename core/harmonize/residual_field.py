"""The residual field: what no camera response explains, such as shade where there was sun.

Once the responses are solved, each photo is moved towards its neighbours by a smooth function of colour and
position, fitted by ridge regression with IRLS. The neighbours stay as solved, so nothing adds up along a
chain. Where two photos have other shadows, plain regression would flatten the contrast (regression dilution).
So the instrumental variables are the terms at a colour on the way to the neighbour's.

B counts the function's terms, P a photo's overlaps and S the samples of each.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from itertools import groupby

import numpy as np

from ..colour import LUMA
from .bilateral_grid import PixelSample
from .correspondences import Overlap, OverlapBatch, viewpoint_change, weighted_median
from .response import field_basis
from .solver import CHI2_MEDIAN_1, NoiseModel

_SKY_BLUE = np.array([-0.55, 0.09, 0.83], np.float32)  # from grey, at one luma

SolvedColours = Callable[[np.ndarray, np.ndarray, np.ndarray], np.ndarray]  # of photos, colours and positions


@dataclass(frozen=True)
class ResidualFieldConfig:
    """What a photo's residual field is fitted to, and how free it is."""

    max_overlaps: int = 10  # the reference's first, then the largest
    reference_weight: float = 36  # against any other neighbour, unless only its gloss can differ
    modes: int = 32  # basis functions of position
    irls_iterations: int = 4
    midway: float = 0.2  # how far towards a neighbour's colours the instruments are taken
    ground_stiffness: float = 1500  # the precision with which the field is held at zero, over the whole frame
    sky_stiffness: float = 60000  # and that with which another day's sky is held where it should be
    sky_kept: float = 0.6  # the share of its lost brightness that a sky gets back under another light
    washed_out: float = 0.75  # the luma beyond which a brightened sky gives back as much
    overcast: float = 0.08  # how far from grey a sky's colour, over its luma, may be and still be natural
    blue_hues: float = 0.5  # and how much further from sky blue, for each unit of that
    negligible: float = 0.03  # a smaller field fades to none if it can only be gloss
    even_light: float = 0.003  # the light has not changed if the solved fields are smaller than this


@dataclass(frozen=True)
class ResidualField:
    """An additive correction of one photo's solved colours."""

    coefficients: np.ndarray  # [3, B]
    modes: int
    other_light: float  # in 0..1: how surely the photo was taken in another light than its neighbours

    def __call__(self, rgb: np.ndarray, xy: np.ndarray) -> np.ndarray:
        """Correct solved colours [..., 3, S] at positions [..., 2, S or 1]."""
        colour_terms, tones, spatial = _basis(rgb, xy, self.modes)
        by_colour, by_position = np.hsplit(self.coefficients, [colour_terms.shape[-2]])
        dark, light = (by_position[:, tone::2] @ spatial * tones[..., tone, None, :] for tone in range(2))
        return rgb + by_colour @ colour_terms + dark + light


def fit_residual_field(
    overlaps: Sequence[Overlap],
    pixels: PixelSample,
    reference: int,
    unevenness: float,
    solved: SolvedColours,
    noise: NoiseModel,
    config: ResidualFieldConfig,
) -> ResidualField:
    """Fit the field of the photo that comes first in all of the `overlaps`, of which there must be one.

    `unevenness` is the size of the median photo's solved field of brightness.
    """
    ranked = sorted(overlaps, key=lambda overlap: (overlap.pair[1] != reference, -overlap.extent))
    best = ranked[: config.max_overlaps]
    moved = viewpoint_change(best)
    parts = [
        _Equations.of(OverlapBatch.stack(list(alike)), is_reference, moved, solved, noise, config)
        for is_reference, alike in groupby(best, lambda overlap: overlap.pair[1] == reference)
    ]
    design, instruments, residual = (
        np.hstack([getattr(part, name) for part in parts]) for name in ("design", "instruments", "residual")
    )
    other_light = 1 - float(np.median(np.vstack([part.same_light(noise) for part in parts])))
    uneven = 1 - 1 / (1 + (unevenness / config.even_light) ** 4)
    gloss = moved * (1 - uneven * other_light)  # in 0..1: only the viewpoint has changed
    trust = config.reference_weight ** (1 - gloss**4)
    trusts = [trust if part.overlaps.pairs[0, 1] == reference else 1 for part in parts]
    own = solved(np.array(best[0].pair[0]), pixels.rgb, pixels.xy)
    other_sky = 1 - float(np.median(np.vstack([part.same_sky(noise) for part in parts])))
    other_sky *= max(moved, other_light)  # from one spot, in one light, it is the same sky
    prior, wanted = _prior(pixels, own, other_sky, config)

    coefficients = np.zeros((3, len(design)), np.float32)
    for _ in range(config.irls_iterations):
        precisions = [
            each * part.precision(coefficients, noise) for each, part in zip(trusts, parts, strict=True)
        ]
        weighted = instruments * np.hstack(precisions)
        normal, right = weighted @ design.T + prior, weighted @ residual.T + wanted
        coefficients = np.linalg.solve(normal, right).T.astype(np.float32)
    size = np.sqrt(np.mean((coefficients @ design) ** 2)) + 1e-6
    return ResidualField(
        coefficients / np.float32(1 + (gloss * config.negligible / size) ** 4), config.modes, other_light
    )


def _prior(
    pixels: PixelSample, solved: np.ndarray, other_sky: float, config: ResidualFieldConfig
) -> tuple[np.ndarray, np.ndarray]:
    """Hold the field at the photo's own pixels, of `solved` colours [3, S]: its terms [B, B] and [B, 3].

    What no match covers stays as solved. But a sky does not change with the light on the subject. So as far
    as it is an `other_sky`, in 0..1, a darkened or washed-out one is drawn back towards the brightness that
    it had, and one that is grey or blue keeps its hue.
    """
    design = _design(solved, pixels.xy, config.modes)
    solved = solved.clip(0)  # a vivid colour may be solved far out of gamut, where it has no hue
    ground, sky = (
        design * each / len(pixels.sky)
        for each in (config.ground_stiffness, config.sky_stiffness * other_sky**4 * pixels.sky)
    )
    before, after = ((LUMA @ rgb).clip(0.02) for rgb in (pixels.rgb, solved))
    luma = after + config.sky_kept * (after.clip(before, before.clip(config.washed_out)) - after)
    chroma = pixels.rgb / before - 1
    blueness = (_SKY_BLUE @ chroma).clip(0)
    cast = np.linalg.norm(chroma - np.outer(_SKY_BLUE, blueness), axis=0)
    natural = np.exp(-((cast / (config.overcast + config.blue_hues * blueness)) ** 4))
    wanted = luma * (natural * pixels.rgb / before + (1 - natural) * solved / after)
    return np.eye(len(design)) + (ground + sky) @ design.T, sky @ (wanted - solved).T


@dataclass(frozen=True)
class _Equations:
    """What a batch of overlaps asks of the field."""

    overlaps: OverlapBatch
    design: np.ndarray  # [B, P S]
    instruments: np.ndarray  # [B, P S]
    residual: np.ndarray  # [3, P S]
    weight: np.ndarray  # [P, S]

    @classmethod
    def of(
        cls,
        overlaps: OverlapBatch,
        is_reference: bool,
        moved: float,
        solved: SolvedColours,
        noise: NoiseModel,
        config: ResidualFieldConfig,
    ) -> "_Equations":
        own, others = solved(overlaps.pairs, overlaps.rgb, overlaps.xy).swapaxes(0, 1)  # [P, 3, S] each
        others = others.clip(0, 1)
        residual = np.where((others > 0.97) & (own > others), 0, others - own)  # both will be white
        texture = (overlaps.contrast**2).mean(axis=1) / noise.contrast_scale**2
        # Only a neighbour's blown highlights are discounted: the photo's own are to become what they show.
        weight = 1 if is_reference else 1.001 - overlaps.clipped[:, 1].max(axis=1)
        own, xy, residual = (np.hstack([*each]) for each in (own, overlaps.xy[:, 0], residual))
        design, instruments = _design(
            np.stack([own, own + moved * config.midway * residual]), xy, config.modes
        )
        return cls(overlaps, design, instruments, residual, weight / (1 + texture))

    def same_light(self, noise: NoiseModel) -> np.ndarray:
        """Rate how surely each pair was taken in one light: [P, 1] in 0..1."""
        return noise.one_light(self.overlaps, self.residual.reshape(3, *self.weight.shape).swapaxes(0, 1))

    def same_sky(self, noise: NoiseModel) -> np.ndarray:
        """Likewise, by the plain areas. Two days may light a facade alike, under different skies."""
        plain = replace(self.overlaps, subject=(1 - self.overlaps.subject) ** 8)
        return replace(self, overlaps=plain).same_light(noise)

    def precision(self, coefficients: np.ndarray, noise: NoiseModel) -> np.ndarray:
        """Weigh the samples [P S] as the solver does: by each overlap's own scale, and by Cauchy's."""
        left = (self.residual - coefficients @ self.design).reshape(3, *self.weight.shape).swapaxes(0, 1)
        weight, error = noise.sample_weights(self.overlaps, left), (left**2).mean(axis=1)
        variance = weighted_median(error, weight)[:, None] / CHI2_MEDIAN_1 + noise.floor**2
        return (self.weight * weight / (variance + error / noise.outlier_scale)).ravel()


def _design(rgb: np.ndarray, xy: np.ndarray, modes: int) -> np.ndarray:
    """Evaluate all the terms at colours [..., 3, S]: [..., B, S]."""
    colour_terms, tones, spatial = _basis(rgb, xy, modes)
    return np.concatenate([colour_terms, _products(spatial, tones)], axis=-2)


def _basis(rgb: np.ndarray, xy: np.ndarray, modes: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Evaluate the terms of colour alone; then two tones and the spatial modes, whose products are the rest.

    They are scaled so that standard normal coefficients give a plausible field.
    """
    luma = (LUMA @ rgb)[..., None, :]
    shown = luma.clip(0, 1)
    bands = np.exp(-(((luma.clip(0, 1.2) - np.linspace(0, 1.2, 5, dtype=np.float32)[:, None]) / 0.35) ** 2))
    tones = np.concatenate([1 - shown, shown], axis=-2) * np.sqrt(shown)  # dark and light
    overshoot = (luma - 1).clip(0)
    hues = rgb[..., ::2, :] - rgb[..., 1:2, :]
    colour_terms = np.concatenate([0.03 * bands, 0.3 * overshoot, _products(0.1 * hues, tones)], axis=-2)
    return colour_terms, tones, 0.05 * field_basis(xy)[..., :modes, :]


def _products(terms: np.ndarray, tones: np.ndarray) -> np.ndarray:
    """Multiply each of K terms by each of two tones: [..., 2 K, S]."""
    return (terms[..., None, :] * tones[..., None, :, :]).reshape(*tones.shape[:-2], -1, tones.shape[-1])
