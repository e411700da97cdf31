"""Turning a colour mapping into the bilateral grid that imitates it best on one photo."""

from collections.abc import Callable

import numpy as np

from .light import lattice
from .response import LUMA

DEPTH, HEIGHT, WIDTH = 17, 9, 9
IDENTITY = np.eye(3, 4, dtype=np.float32)
PHOTO_COLOURS = 448

# Colours [3, S] and positions [P, 2, 1] to colours [P, 3, S].
Mapping = Callable[[np.ndarray, np.ndarray], np.ndarray]


def identity_grid() -> np.ndarray:
    return np.tile(IDENTITY.reshape(12, 1, 1, 1), (1, DEPTH, HEIGHT, WIDTH))


def bake_grid(mapping: Mapping, colours: np.ndarray) -> np.ndarray:
    """[12, DEPTH, HEIGHT, WIDTH]. `colours` [3, S] are the photo's own, which matter most."""
    palette = np.concatenate([colours, _SPARE_COLOURS], axis=1)
    weights = np.concatenate([np.ones(colours.shape[1]), np.full(_SPARE_COLOURS.shape[1], 0.02)])
    changes = mapping(palette, lattice(WIDTH, HEIGHT).T[..., None]) - palette  # [HEIGHT * WIDTH, 3, S]
    design = design_matrix(palette)
    fit = np.linalg.solve((design * weights) @ design.T + 1e-6 * np.eye(len(design)), design * weights)
    return identity_grid() + as_grid(changes @ fit.T)


def design_matrix(rgb: np.ndarray) -> np.ndarray:
    """[DEPTH * 3, S]. Each depth has an offset and a slope for two colour differences."""
    luma = LUMA @ rgb
    hats = np.maximum(1 - abs(luma * (DEPTH - 1) - np.arange(DEPTH)[:, None]), 0)
    terms = _TERMS[:, :3] @ rgb + _TERMS[:, 3:]
    return (hats[:, None] * terms).reshape(DEPTH * 3, -1)


def as_grid(coefficients: np.ndarray) -> np.ndarray:
    """[HEIGHT * WIDTH, 3, DEPTH * 3] coefficients of `design_matrix` as a grid."""
    affine = coefficients.reshape(HEIGHT, WIDTH, 3, DEPTH, 3) @ _TERMS
    return affine.transpose(2, 4, 3, 0, 1).reshape(12, DEPTH, HEIGHT, WIDTH).astype(np.float32)


def _spare_colours() -> np.ndarray:
    """[3, S] greys and muted hues of every brightness, for what a thumbnail averages away."""
    greys = np.linspace(0, 1, 2 * DEPTH - 1)[:, None, None]
    hues = np.concatenate([np.zeros((1, 3)), np.eye(3) - LUMA[:, None], LUMA[:, None] - np.eye(3)])
    return (greys + hues * np.minimum(0.5 * greys + 0.03, 0.2)).clip(0, 1).reshape(-1, 3).T.astype(np.float32)


_TERMS = np.array([[0, 0, 0, 1], [1, -1, 0, 0], [0, -1, 1, 0]], np.float32)  # 1, R - G, B - G
_SPARE_COLOURS = _spare_colours()
