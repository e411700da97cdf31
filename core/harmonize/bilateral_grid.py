"""Bilateral grids of affine colour transforms: evaluating one, and fitting one to any colour mapping.

A grid is [12, D, H, W] float32: a 3 x 4 matrix at each of D levels of luma and H x W positions, the outermost
on the photo's corners. A pixel's matrix is interpolated trilinearly, which is called slicing (Chen et al.
2007; Gharbi et al. 2017, https://arxiv.org/abs/1707.02880). The kernels slice whole photos; this module works
on samples. S counts colours, and V positions.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache

import numpy as np

from ..colour import LUMA, hat_weights
from ..io.image import Thumbnail
from .response import lattice
from .sky import NO_SKY

# From colours [3, S] and positions in 0..1 to colours. Positions are each colour's own, [2, S]; or [V, 2, 1],
# which gives every colour at every position: [V, 3, S].
ColourMapping = Callable[[np.ndarray, np.ndarray], np.ndarray]

_TERMS = np.array([[0, 0, 0, 1], [1, -1, 0, 0], [0, -1, 1, 0]], np.float32)  # 1, R - G and B - G
_BLOWN_FROM, _BLOWN_AT = 0.9, 0.99  # of a colour's lowest channel: from fully trusted to fully blown


@dataclass(frozen=True)
class GridConfig:
    """The size of a fitted grid, and what it is fitted on."""

    levels: int = 17  # D
    columns: int = 9  # H and W
    palette_size: int = 448  # colours that stand for all of a photo's
    colour_steps: int = 32  # up to its brightest value, within which those are fitted as one
    filler_weight: float = 0.02  # of a colour that the palette lacks, against one that it has


@dataclass(frozen=True)
class PixelSample:
    """Unmasked pixels that stand for all of a photo's."""

    rgb: np.ndarray  # [3, S] float32 in 0..1: the palette
    xy: np.ndarray  # [2, S] float32, in 0..1 of the width and height
    sky: np.ndarray  # [S] float32, its probability

    @classmethod
    def of(
        cls, thumbnail: Thumbnail, config: GridConfig = GridConfig(), sky: np.ndarray = NO_SKY
    ) -> "PixelSample":
        """Draw the pixels at random, the same ones every time."""
        (height, width), valid = thumbnail.rgb.shape[:2], thumbnail.valid
        choices = np.flatnonzero(valid) if valid is not None and valid.any() else height * width
        y, x = np.divmod(np.random.default_rng(0).choice(choices, config.palette_size), width)
        rgb = thumbnail.rgb[y, x].T * np.float32(1 / np.iinfo(thumbnail.rgb.dtype).max)
        xy = np.array([(x + 0.5) / width, (y + 0.5) / height], np.float32)
        return cls(rgb, xy, sky[y * sky.shape[0] // height, x * sky.shape[1] // width] / np.float32(255))


@dataclass(frozen=True)
class GridFit:
    """Fits grids to what becomes of some colours at each vertex, by weighted least squares."""

    colours: np.ndarray  # [3, S]
    positions: np.ndarray  # [V, 2, 1]
    solver: np.ndarray  # [S, 3 D], from the colours' changes to each level's terms
    config: GridConfig

    @classmethod
    def of(cls, palette: np.ndarray, config: GridConfig) -> "GridFit":
        """Prepare for a photo's `palette` [3, S], and for the colours that it may have missed."""
        (own, counts), filler = _merge_alike(palette, config.colour_steps), _filler_colours(config.levels)
        colours = np.concatenate([own, filler], axis=1)
        weights = np.concatenate([counts, np.full(filler.shape[1], config.filler_weight)])
        # Each level has an offset, and a slope for each of two colour differences.
        terms = _TERMS[:, :3] @ colours + _TERMS[:, 3:]
        design = (hat_weights(LUMA @ colours, config.levels).T[:, None] * terms).reshape(
            config.levels * 3, -1
        )
        solver = np.linalg.inv((design * weights) @ design.T + 1e-6 * np.eye(len(design))) @ (
            design * weights
        )
        return cls(colours, lattice(config.columns).T[..., None], solver.T.astype(np.float32), config)

    def __call__(self, mapped: np.ndarray) -> np.ndarray:
        """Fit `mapped` [V, 3, S]. Blown whites stay neutral, and a grey ramp never gets darker."""
        levels, columns = self.config.levels, self.config.columns
        # White balance would tint a blown white, which has lost its true hue.
        mapped = mapped + blown_share(self.colours) * (mapped.max(axis=-2, keepdims=True) - mapped)
        # Output is clamped anyway, and following a curve far past the clamp would cost accuracy before it.
        wanted = (mapped.clip(-0.05, 1.05) - self.colours).reshape(-1, len(self.solver))
        affine = (wanted @ self.solver).reshape(columns, columns, 3, levels, 3) @ _TERMS
        change = affine.transpose(2, 4, 3, 0, 1).reshape(12, levels, columns, columns).astype(np.float32)
        return _make_monotonic(identity_grid(self.config) + change)


def fit_grid(mapping: ColourMapping, palette: np.ndarray, config: GridConfig) -> np.ndarray:
    """Fit the grid that imitates `mapping` best on a photo's `palette` [3, S]."""
    fit = GridFit.of(palette, config)
    return fit(mapping(fit.colours, fit.positions))


def identity_grid(config: GridConfig) -> np.ndarray:
    """Return the grid that changes nothing."""
    identity = np.eye(3, 4, dtype=np.float32).reshape(12, 1, 1, 1)
    return np.tile(identity, (1, config.levels, config.columns, config.columns))


def grid_mapping(grid: np.ndarray) -> ColourMapping:
    """Return the function that slices a grid of any size."""
    levels, height, width = grid.shape[1:]

    def mapping(rgb: np.ndarray, xy: np.ndarray) -> np.ndarray:
        bilinear = hat_weights(xy[:, 1, 0], height)[:, :, None] * hat_weights(xy[:, 0, 0], width)[:, None]
        columns = bilinear.reshape(len(xy), -1) @ grid.reshape(12 * levels, -1).T
        terms = np.vstack([rgb, np.ones_like(rgb[:1])])[:, None] * hat_weights(LUMA @ rgb, levels).T
        return (columns.reshape(-1, 4 * levels) @ terms.reshape(4 * levels, -1)).reshape(len(xy), 3, -1)

    return mapping


def slice_samples(grid: np.ndarray, rgb: np.ndarray, xy: np.ndarray) -> np.ndarray:
    """Map colours [3, S] through a grid, each at its own position [2, S]."""
    levels, height, width = grid.shape[1:]
    bilinear = hat_weights(xy[1], height)[:, :, None] * hat_weights(xy[0], width)[:, None]
    columns = (bilinear.reshape(-1, height * width) @ grid.reshape(12 * levels, -1).T).reshape(-1, 12, levels)
    matrices = (columns @ hat_weights(LUMA @ rgb, levels)[..., None]).reshape(-1, 3, 4).transpose(1, 2, 0)
    return (matrices[:, :3] * rgb).sum(axis=1) + matrices[:, 3]


def grey_grids(grids: np.ndarray) -> np.ndarray:
    """Follow grids [N, 12, D, H, W] with a conversion to grey: the luma in every channel."""
    luma = np.einsum("c,nc...->n...", LUMA, grids.reshape(len(grids), 3, 4, *grids.shape[2:]))
    return np.tile(luma, (1, 3, 1, 1, 1)).astype(np.float32)


def grey_colours(rgb: np.ndarray) -> np.ndarray:
    """Put the luma of colours [..., 3, S] in every channel."""
    return (LUMA @ rgb)[..., None, :].repeat(3, axis=-2)


def is_in_colour(palette: np.ndarray) -> bool:
    """Tell a colour photo's palette from a black-and-white one's."""
    return bool(np.ptp(palette, axis=0).mean() > 0.01 * palette.mean())


def blown_share(rgb: np.ndarray) -> np.ndarray:
    """Rate how far each colour [..., 3, S] is a blown white: [..., 1, S] in 0..1."""
    return ((rgb.min(axis=-2, keepdims=True) - _BLOWN_FROM) / (_BLOWN_AT - _BLOWN_FROM)).clip(0, 1) ** 2


def _merge_alike(palette: np.ndarray, steps: int) -> tuple[np.ndarray, np.ndarray]:
    """Average the colours [3, S] that share a cell of a lattice, and count those of each cell."""
    cells = (palette * (steps / max(palette.max(), 1e-3))).astype(int)
    _, cell, counts = np.unique((steps + 1) ** np.arange(3) @ cells, return_inverse=True, return_counts=True)
    return np.array([np.bincount(cell, channel) / counts for channel in palette], np.float32), counts


def _make_monotonic(grid: np.ndarray) -> np.ndarray:
    """Shift the offsets so that a grey ramp never gets darker, as a residual field or the fit can make it."""
    matrices = grid.reshape(3, 4, *grid.shape[1:]).copy()
    levels = np.linspace(0, 1, grid.shape[1], dtype=np.float32)[:, None, None]
    for _ in range(6):  # a clamped channel does not follow its offset, so one pass can fall short
        ramp = (matrices[:, :3].sum(axis=1) * levels + matrices[:, 3]).clip(0, 1)
        luma = np.tensordot(LUMA, ramp, 1)  # [D, H, W]
        above, below = np.maximum.accumulate(luma), np.minimum.accumulate(luma[::-1])[::-1]
        matrices[:, 3] += (above + below) / 2 - luma
    return matrices.reshape(grid.shape)


@cache
def _filler_colours(levels: int) -> np.ndarray:
    """List greys and muted hues of every brightness [3, S], for what a sample of a thumbnail misses."""
    greys = np.linspace(0, 1, 2 * levels - 1)[:, None, None]
    hues = np.concatenate([np.zeros((1, 3)), np.eye(3) - LUMA[:, None], LUMA[:, None] - np.eye(3)])
    return (greys + hues * np.minimum(0.5 * greys + 0.03, 0.2)).clip(0, 1).reshape(-1, 3).T.astype(np.float32)
