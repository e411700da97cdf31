"""How far each photo may stray from no change at all. The collection itself says how far.

Parameters come in kinds, each with a scale per photo. The scales are re-estimated as the solution settles
(MacKay's evidence updates), so a steady folder ends with a tight prior, and a wild one with a loose prior.
"""

from dataclasses import dataclass

import numpy as np

from .response import BRIGHTNESS, COUNT, DESATURATION, FLARE, GAIN, MIX, SLOPES, TINT

STARTING_SCALE_WORTH = 2  # its weight in the collection's scale, where N photos weigh (N - 1)^2
COLLECTION_WORTH = 4  # a photo's scale counts the collection's as this many measured parameters
# Cameras differ freely in saturation, but only this much in the rest of the matrix, however wild the
# collection. A looser matrix explains another sky or another sun by turning red to purple.
HUE_MIXING_SCALE = 0.05


@dataclass(frozen=True)
class _Kind:
    part: slice
    scale: float  # the standard deviation to start from
    shape: np.ndarray  # the precision matrix at a scale of 1
    # Only for fields. Gloss and parallax pass for uneven light of about this size, which is best left alone.
    negligible: float = 0
    chromatic: bool = False  # a black-and-white photo has none of these


_PIECES = np.arange(SLOPES.stop - SLOPES.start)
_KINDS = (
    _Kind(slice(GAIN.start, GAIN.start + 1), 2.0, np.eye(1)),
    _Kind(slice(GAIN.start + 1, GAIN.stop), 0.4, np.eye(2), chromatic=True),
    _Kind(MIX, 0.15, np.eye(6), chromatic=True),
    _Kind(FLARE, 0.01, np.diag([1.0, 9, 9])),
    # One gamma for the whole curve, and a smooth wander about it.
    _Kind(SLOPES, 0.3, np.linalg.inv(1 + 0.5 * np.exp(-abs(_PIECES - _PIECES[:, None]) / 3))),
    _Kind(BRIGHTNESS, 0.1, np.eye(BRIGHTNESS.stop - BRIGHTNESS.start), negligible=0.035),
    _Kind(TINT, 0.02, np.eye(TINT.stop - TINT.start), negligible=0.006, chromatic=True),
)
_FROZEN = 1e-4


class Prior:
    """`anchors` [N] bool marks one photo per group. It keeps its light, and sets the group's contrast."""

    def __init__(self, anchors: np.ndarray, in_colour: np.ndarray) -> None:
        self._anchors, self._in_colour = anchors, in_colour
        self._scales = np.array([np.full(len(anchors), kind.scale) for kind in _KINDS])

    def precision(self, count: int) -> np.ndarray:
        """[N, count, count], for each photo's first `count` parameters."""
        precision = np.zeros((len(self._anchors), COUNT, COUNT))
        for kind, scale in zip(_KINDS, self._scales, strict=True):
            frozen = (self._anchors & (kind.negligible > 0)) | (~self._in_colour & kind.chromatic)
            scale = np.where(frozen, _FROZEN, scale)
            precision[:, kind.part, kind.part] = kind.shape / scale[:, None, None] ** 2
        precision[:, MIX, MIX] += (np.eye(6) - np.outer(DESATURATION, DESATURATION)) / HUE_MIXING_SCALE**2
        below_shoulder = np.isin(_PIECES, _PIECES[:-2])
        mean_slope = below_shoulder / below_shoulder.sum()
        precision[self._anchors, SLOPES, SLOPES] += np.outer(mean_slope, mean_slope) / 0.005**2
        return precision[:, :count, :count]

    def learn(self, parameters: np.ndarray, posterior_precision: np.ndarray, *, fields: bool) -> None:
        """Re-estimate the global kinds' scales, and the fields' too if asked.

        `posterior_precision` [N, count, count] holds each photo's own block of the normal equations.
        """
        photos, count = posterior_precision.shape[:2]
        measured = 1 - np.einsum("nij,nji->ni", np.linalg.inv(posterior_precision), self.precision(count))
        for index, kind in enumerate(_KINDS):
            if kind.negligible and not fields:
                continue
            values = parameters[:, kind.part]
            size, evidence = ((values @ kind.shape) * values).sum(axis=1), measured[:, kind.part].sum(axis=1)
            pooled = np.average(
                [size.sum() / max(evidence.sum(), 1e-3), kind.scale**2],
                weights=[(photos - 1) ** 2, STARTING_SCALE_WORTH],
            )
            variance = (size + COLLECTION_WORTH * pooled) / (evidence + COLLECTION_WORTH)
            significance = variance / (variance + kind.negligible**2)
            self._scales[index] = np.maximum(np.sqrt(variance) * significance**2, _FROZEN)
