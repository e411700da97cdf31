"""Smooth fields over a photo: the few shapes that uneven light and vignetting are made of."""

from functools import cache

import numpy as np

BRIGHTNESS_MODES = 32
TINT_MODES = 5
TABLE_SIDE = 96


def modes_at(xy: np.ndarray) -> np.ndarray:
    """[..., BRIGHTNESS_MODES, S] float32: each shape at [..., 2, S] positions in 0..1, broadest first.

    Standard normal coefficients give a field with a mean of 0 and a root mean square near 1.
    """
    cell = (xy * (TABLE_SIDE - 1) + 0.5).astype(np.intp)
    return np.ascontiguousarray(_table()[cell[..., 1, :] * TABLE_SIDE + cell[..., 0, :]].swapaxes(-1, -2))


def lattice(width: int, height: int) -> np.ndarray:
    """[2, height * width] float32 positions from corner to corner, row by row."""
    return np.reshape(np.meshgrid(np.linspace(0, 1, width), np.linspace(0, 1, height)), (2, -1)).astype(
        np.float32
    )


@cache
def _table() -> np.ndarray:
    """[TABLE_SIDE ** 2, BRIGHTNESS_MODES]: the leading eigenfunctions of a Gaussian process."""
    nodes = lattice(12, 12)

    def covariance(xy: np.ndarray) -> np.ndarray:
        distance = (xy[0, :, None] - nodes[0]) ** 2 + (xy[1, :, None] - nodes[1]) ** 2
        kernel = np.exp(-distance / (2 * 0.6**2)) + 0.3 * np.exp(-distance / (2 * 0.2**2))
        return kernel - kernel.mean(axis=1, keepdims=True)

    on_nodes = covariance(nodes).astype(np.float64)
    mean = on_nodes.mean(axis=0)
    values, vectors = np.linalg.eigh(on_nodes - mean)
    values, vectors = values[::-1][:BRIGHTNESS_MODES], vectors[:, ::-1][:, :BRIGHTNESS_MODES]
    table = (covariance(lattice(TABLE_SIDE, TABLE_SIDE)) - mean) @ vectors / np.sqrt(values)
    return (table / np.sqrt(values.sum() / nodes.shape[1])).astype(np.float32)
