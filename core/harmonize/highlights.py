"""The ends of the range: whites that a correction would grey, detail that it would clip, and milky blacks.

Colours are [..., 3, S] float32, and may exceed 1.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np

from ..colour import LUMA
from .bilateral_grid import (
    ColourMapping,
    GridConfig,
    GridFit,
    PixelSample,
    blown_share,
    grid_mapping,
    slice_samples,
)
from .correspondences import Overlap


@dataclass(frozen=True)
class HighlightConfig:
    """How far whites are lifted, and where the shoulder and the toe lie."""

    max_lift: float = 0.05  # of a blown white: a steeper end to the tone curve would bring out JPEG's blocks
    # Where the shoulder starts: usually, and under a blown reference.
    knees: tuple[float, float] = (0.8, 0.95)
    top: float = 0.995  # a channel above this counts as clipped
    max_drop: float = 0.25  # of the shoulder's ceiling, as a share of its height or of the overshoot
    unseen_drop: float = (
        0.01  # that it may fall beyond that, so that a channel just short of clipping stays so
    )
    may_clip: float = 0.005  # the share of a photo's pixels, such as lamps and glints
    least_kept: float = 0.5  # of a channel, beyond what all colours lose in it
    black_share: float = 0.01  # of a photo's pixels, that lie below its black point
    deep_black: float = 0.1  # of the median luma: a photo with a higher black point shows nothing black
    toe_length: float = 3  # in multiples of what it takes off the black point


def lift_highlights(rgb: np.ndarray, mapped: np.ndarray, config: HighlightConfig) -> np.ndarray:
    """Give blown whites in `rgb` back some of the brightness that they lost in `mapped`.

    A blown white was brighter than it shows, so darkening it with the rest would turn it grey.
    """
    darkened = rgb.max(axis=-2, keepdims=True) - mapped.max(axis=-2, keepdims=True)
    return mapped + blown_share(rgb) * darkened.clip(0, config.max_lift)


def keep_shadows(rgb: np.ndarray, mapped: np.ndarray, config: HighlightConfig) -> np.ndarray:
    """Keep each channel of `mapped` above a share of its value in `rgb`, so that none is crushed to zero."""
    darkening = (mapped.mean(axis=-1, keepdims=True) / (rgb.mean(axis=-1, keepdims=True) + 1e-6)).clip(0, 1)
    return np.maximum(mapped, config.least_kept * darkening * rgb)


@dataclass(frozen=True)
class Shoulder:
    """Compresses values from `knee` to `white`, to end at `ceiling` (Reinhard et al. 2002, eq. 4)."""

    knee: float
    white: float
    ceiling: float = 1

    @classmethod
    def of(
        cls,
        mapping: ColourMapping,
        pixels: PixelSample,
        with_reference: Sequence[Overlap],
        config: HighlightConfig,
    ) -> "Shoulder":
        """Make room for what `mapping` would clip of a photo's `pixels`.

        It gets less if the overlaps `with_reference` show that the reference is blown there too.
        """
        white = max(_brightest(pixels.rgb, mapping(pixels.rgb, pixels.xy), config), 1)
        over, blown = 1.0, 0.0
        for overlap in with_reference if white > 1 else ():
            weight = overlap.weight * (mapping(overlap.rgb[0], overlap.xy[0]) > 1)
            over, blown = over + weight.sum(), blown + (weight * overlap.clipped[1]).sum()
        return cls(float(np.interp(blown / over, (0, 1), config.knees)), white)

    def fit_grid(
        self, fit: GridFit, mapped: np.ndarray, pixels: PixelSample, config: HighlightConfig
    ) -> np.ndarray:
        """Fit a grid to the `mapped` colours, rolled off; and again with a lower ceiling if it clips."""
        grid = fit(self(fit.colours, mapped))
        lowered = self.lowered_for(grid, pixels, config)
        return fit(lowered(fit.colours, mapped)) if lowered else grid

    def lowered_for(
        self, grid: np.ndarray, pixels: PixelSample, config: HighlightConfig
    ) -> "Shoulder | None":
        """Lower the ceiling by as much as the fitted `grid` still clips, if it does.

        Guided by luma, a grid only roughly follows the shoulder of one channel, such as a sky's blue.
        """
        excess = _brightest(pixels.rgb, slice_samples(grid, pixels.rgb, pixels.xy), config) - config.top
        drop = min(excess, config.max_drop * min(1 - self.knee, self.white - 1) + config.unseen_drop)
        return Shoulder(self.knee - drop, self.white, 1 - drop) if drop > 0 else None

    def __call__(self, rgb: np.ndarray, mapped: np.ndarray) -> np.ndarray:
        """Roll off the colours that `rgb` were `mapped` to. Blown whites have no detail to keep."""
        room = self.ceiling - self.knee
        above, top = np.maximum(mapped - self.knee, 0) / room, (self.white - self.knee) / room
        rolled = np.minimum(mapped, self.knee) + room * above * (1 + above / top**2) / (1 + above)
        return rolled + blown_share(rgb) ** 2 * (np.minimum(mapped, 1) - rolled).clip(0)


def roll_off(
    grid: np.ndarray, pixels: PixelSample, config: HighlightConfig = HighlightConfig()
) -> np.ndarray:
    """Give a grid a short shoulder, if it clips a photo's `pixels`. No match tells what is truly blown."""
    white = Shoulder.of(partial(slice_samples, grid), pixels, [], config).white
    if white <= 1:
        return grid
    fit = GridFit.of(pixels.rgb, GridConfig(levels=grid.shape[1], columns=grid.shape[-1]))
    mapped = grid_mapping(grid)(fit.colours, fit.positions)
    return Shoulder(max(config.knees), white).fit_grid(fit, mapped, pixels, config)


@dataclass(frozen=True)
class Toe:
    """Lowers the luma `black` by `drop`, and brighter colours by less and less over a `length`."""

    black: float
    drop: float
    length: float

    @classmethod
    def of(
        cls,
        mapping: ColourMapping,
        pixels: PixelSample,
        reference: PixelSample,
        other_light: float,
        config: HighlightConfig,
    ) -> "Toe":
        """Take back what `mapping` lifts a photo's blacks above its own and the reference's.

        Brightening a subject in shade brightens the lens's veiling glare with it. In one light the matches
        measure that, so the toe goes only as far as the photo had an `other_light`, in 0..1.
        """
        before, wanted, after = (
            float(np.quantile(LUMA @ rgb, config.black_share))
            for rgb in (pixels.rgb, reference.rgb, mapping(pixels.rgb, pixels.xy))
        )
        is_black = np.interp(
            before / (np.median(LUMA @ pixels.rgb) + 1e-6), (config.deep_black, 2 * config.deep_black), (1, 0)
        )
        drop = float(other_light * is_black * max(after - max(before, wanted), 0))
        return cls(after, drop, config.toe_length * drop + 1e-6)

    def __call__(self, mapped: np.ndarray) -> np.ndarray:
        left = (1 - ((LUMA @ mapped)[..., None, :] - self.black) / self.length).clip(0, 1)
        return mapped - self.drop * left**2


def _brightest(rgb: np.ndarray, mapped: np.ndarray, config: HighlightConfig) -> float:
    """Find how high the channels go that were not clipped in `rgb` [3, S], but for the few that may clip."""
    return float(np.quantile((mapped * (rgb < config.top)).max(axis=0), 1 - config.may_clip))
