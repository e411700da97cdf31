"""Checking each photo's correction at its matches.

A photo's colours are compared with those that the photos it overlaps have once they are corrected. Only the
subject counts, as another sky is no fault. N counts the photos, and S samples.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from ..colour import LUMINANCE, srgb_to_linear
from .bilateral_grid import slice_samples
from .correspondences import Overlap


@dataclass(frozen=True)
class VerificationConfig:
    """Which matches a correction is checked at, and when it fails."""

    samples: int = 96  # of each overlap
    reference_weight: float = 4  # against any other neighbour
    worse_ratio: float = 1.1  # of the errors after and before, from which a photo agrees less than it did
    negligible: float = 0.004  # an error, in 0..1, that nobody sees
    tolerated_cast: float = 0.02  # likewise in chromaticity, where a brightened photo's noise counts too


@dataclass(frozen=True)
class Witnesses:
    """Samples of one photo, with the colours that the others give them."""

    rgb: np.ndarray  # [3, S], as the photo has them
    xy: np.ndarray  # [2, S]
    wanted: np.ndarray  # [3, S]
    weight: np.ndarray  # [S]

    @classmethod
    def of(
        cls, overlaps: Sequence[Overlap], grids: np.ndarray, reference: int, config: VerificationConfig
    ) -> "Witnesses":
        """Gather them from overlaps whose first photo is the same, and every photo's `grids`."""
        few = slice(config.samples)
        columns = [
            (
                o.rgb[0, :, few],
                o.xy[0, :, few],
                slice_samples(grids[o.pair[1]], o.rgb[1, :, few], o.xy[1, :, few]).clip(0, 1),
                (o.weight * o.subject + 1e-9)[few] * (config.reference_weight if reference in o.pair else 1),
            )
            for o in overlaps
        ]
        return cls(*map(np.hstack, zip(*columns, strict=True)))

    def is_harmed_by(self, grid: np.ndarray, config: VerificationConfig) -> bool:
        """Tell whether the photo agrees less with the others through `grid` than as it is.

        Hue is checked on its own too, since a mended exposure would outweigh any cast.
        """
        colours = np.stack([self.rgb, self._corrected(grid), self.wanted])

        def is_worse(values: np.ndarray, tolerance: float) -> bool:
            before, after = np.average(abs(values[:2] - values[2]).mean(axis=1), axis=1, weights=self.weight)
            return bool(after > config.worse_ratio * before + tolerance)

        chromaticity = (colours + 0.05) / (colours + 0.05).sum(axis=1, keepdims=True)
        return is_worse(colours, config.negligible) or is_worse(chromaticity, config.tolerated_cast)

    def stops(self, grid: np.ndarray) -> np.ndarray:
        """Measure how the photo differs from the others, before and after `grid`.

        Returns:
            [2, 3]: log2 of the luminance, of red over blue, and of green over those two.
        """
        colours = np.stack([self.rgb, self._corrected(grid), self.wanted])
        levels = np.average(np.sqrt(srgb_to_linear(colours)), axis=2, weights=self.weight) ** 2 + 1e-3
        red, green, blue = np.log2(levels).T
        stops = np.column_stack([np.log2(levels @ LUMINANCE), red - blue, green - (red + blue) / 2])
        return stops[:2] - stops[2]

    def _corrected(self, grid: np.ndarray) -> np.ndarray:
        return slice_samples(grid, self.rgb, self.xy).clip(0, 1)
