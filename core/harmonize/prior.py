"""The Gaussian prior on camera responses: how far each photo may stray from no change at all.

The collection itself says how far (empirical Bayes). Parameters come in blocks, each with a standard
deviation per photo. Those are re-estimated as the solution settles, by the evidence updates of MacKay (1992,
"Bayesian interpolation"), so a steady folder ends with a tight prior, and a wild one with a loose prior.
"""

from dataclasses import dataclass

import numpy as np

from .response import BRIGHTNESS, DESATURATION, FALLOFF, FLARE, GAIN, MIX, PARAMETER_COUNT, SLOPES, TINT

_FROZEN = 1e-4  # the standard deviation of parameters that are held at zero
_INVISIBLE = 3e-3  # that of a field which moves no pixel by a level
_PIECES = np.arange(SLOPES.stop - SLOPES.start)


@dataclass(frozen=True)
class PriorConfig:
    """Standard deviations, in the units of the response's parameters, and how they are re-estimated."""

    # Where each block starts.
    exposure_std: float = 2.0
    white_balance_std: float = 0.4
    mix_std: float = 0.15
    flare_std: float = 0.0015
    slope_std: float = 0.5
    brightness_field_std: float = 0.1
    tint_field_std: float = 0.03
    # Gloss and parallax pass for fields of about these sizes, which are best left alone.
    negligible_brightness_field: float = 0.05
    negligible_tint_field: float = 0.01
    # Larger ones get this much more room, as the evidence update sees only each photo's own block.
    field_slack: float = 1.3
    # Cameras differ freely in saturation, but only this much in the rest of the matrix, however wild the
    # collection. A looser matrix explains another sky or another sun by turning red to purple.
    hue_mixing_std: float = 0.05
    anchor_contrast_std: float = 0.005  # of the reference's mean slope, which sets the shared contrast
    falloff_std: float = 0.3  # of the lens's, which all photos share
    falloff_difference_std: float = 0.02  # between two photos that overlap
    initial_weight: float = 2  # of a starting value in the collection's, where N photos weigh (N - 1)^2
    collection_weight: float = 10  # of the collection's value in a photo's, in well-determined parameters


@dataclass(frozen=True)
class _Block:
    """Parameters that share one standard deviation in each photo."""

    part: slice
    initial_std: float
    unit_precision: np.ndarray  # the precision matrix at a standard deviation of 1
    negligible: float = 0  # the size below which it is shrunk to nothing
    chromatic: bool = False  # a black-and-white photo has none of these

    @property
    def is_field(self) -> bool:
        return self.part.start >= BRIGHTNESS.start


class ResponsePrior:
    """The prior of N photos.

    Args:
        anchors: [N] bool, photos that fix the gauge: they keep their light and their contrast.
        in_colour: [N] bool, False for a black-and-white photo.
    """

    def __init__(self, anchors: np.ndarray, in_colour: np.ndarray, config: PriorConfig) -> None:
        self._anchors, self._in_colour, self._config = anchors, in_colour, config
        self._blocks = _blocks(config)
        self._stds = np.array([np.full(len(anchors), block.initial_std) for block in self._blocks])

    @property
    def allows_fields(self) -> bool:
        """Whether any photo may still have a field of light that could be seen."""
        return bool(self._stds[[block.is_field for block in self._blocks]].max() > _INVISIBLE)

    def precision(self, count: int) -> np.ndarray:
        """Build the precision matrices [N, count, count] of each photo's first `count` parameters."""
        config, precision = self._config, np.zeros((len(self._anchors), PARAMETER_COUNT, PARAMETER_COUNT))
        for block, std in zip(self._blocks, self._stds, strict=True):
            frozen = (self._anchors & block.is_field) | (~self._in_colour & block.chromatic)
            std = np.where(frozen, _FROZEN, std)
            precision[:, block.part, block.part] = block.unit_precision / std[:, None, None] ** 2
        precision[:, FALLOFF, FALLOFF] = 1 / (config.falloff_std**2 * len(precision))
        turns_hue = np.eye(6) - np.outer(DESATURATION, DESATURATION)
        precision[:, MIX, MIX] += turns_hue / config.hue_mixing_std**2
        below_shoulder = np.isin(_PIECES, _PIECES[:-2])
        mean_slope = below_shoulder / below_shoulder.sum()
        precision[self._anchors, SLOPES, SLOPES] += (
            np.outer(mean_slope, mean_slope) / config.anchor_contrast_std**2
        )
        return precision[:, :count, :count]

    def update(self, parameters: np.ndarray, posterior_precision: np.ndarray, *, fields: bool) -> None:
        """Re-estimate the standard deviations of the global blocks, and of the fields too if asked.

        `posterior_precision` [N, count, count] holds each photo's own block of the normal equations.
        """
        config, (photos, count) = self._config, posterior_precision.shape[:2]
        # MacKay's gamma: from 0 for a parameter that only the prior sets, to 1 for one that the data do.
        determined = 1 - np.einsum("nij,nji->ni", np.linalg.inv(posterior_precision), self.precision(count))
        for index, block in enumerate(self._blocks):
            if block.is_field and not fields:
                continue
            values = parameters[:, block.part]
            squared_norm = ((values @ block.unit_precision) * values).sum(axis=1)
            gamma = determined[:, block.part].sum(axis=1)
            pooled = np.average(
                [squared_norm.sum() / max(gamma.sum(), 1e-3), block.initial_std**2],
                weights=[(photos - 1) ** 2, config.initial_weight],
            )
            variance = (squared_norm + config.collection_weight * pooled) / (gamma + config.collection_weight)
            std = np.sqrt(variance)
            if block.is_field:
                std *= config.field_slack / (1 + (block.negligible / np.maximum(std, _FROZEN)) ** 8)
            self._stds[index] = np.maximum(std, _FROZEN)


def _blocks(config: PriorConfig) -> tuple[_Block, ...]:
    # One gamma for the whole curve, and a smooth wander about it.
    slope_covariance = 1 + 0.5 * np.exp(-abs(_PIECES - _PIECES[:, None]) / 3)
    brightness, tint = (np.eye(part.stop - part.start) for part in (BRIGHTNESS, TINT))
    return (
        _Block(slice(GAIN.start, GAIN.start + 1), config.exposure_std, np.eye(1)),
        _Block(slice(GAIN.start + 1, GAIN.stop), config.white_balance_std, np.eye(2), chromatic=True),
        _Block(MIX, config.mix_std, np.eye(6), chromatic=True),
        _Block(FLARE, config.flare_std, np.diag([1.0, 9, 9])),
        _Block(SLOPES, config.slope_std, np.linalg.inv(slope_covariance)),
        _Block(BRIGHTNESS, config.brightness_field_std, brightness, config.negligible_brightness_field),
        _Block(TINT, config.tint_field_std, tint, config.negligible_tint_field, chromatic=True),
    )
