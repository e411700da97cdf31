"""The ground under the cameras. Lawns and paving match badly, and would otherwise hang below the walls."""

from dataclasses import dataclass

import numpy as np
from scipy.linalg import null_space

_MAX_TILT = 0.06  # radians between the ground's normal and the cameras' idea of up
_EYE_HEIGHT = 0.02  # the least that a camera is above the ground, in viewing distances
_STRAYS = 0.005  # the share of points that may lie below it


@dataclass(frozen=True)
class Floor:
    """The plane of points whose dot product with `normal` is `height`."""

    normal: np.ndarray  # [3]
    height: float

    def nearness(self, centre: np.ndarray, rays: np.ndarray) -> np.ndarray:
        """1 / depth at which each of [..., 3] rays meets it; negative for those that rise."""
        return rays @ self.normal / np.float32(self.height - centre @ self.normal)


def find_floor(points: np.ndarray, centres: np.ndarray, up: np.ndarray, distance: float) -> Floor | None:
    """The highest level plane below the [P, 3] points and the [V, 3] cameras, so it can hide neither."""
    if not len(points):
        return None
    points = points[:: len(points) // 2000 + 1]
    tilts = np.stack(np.meshgrid(*[np.linspace(-_MAX_TILT, _MAX_TILT, 13)] * 2), axis=2).reshape(-1, 2)
    normals = up + tilts @ null_space(up[None]).T
    heights = np.minimum(
        np.quantile(points @ normals.T, _STRAYS, axis=0),
        (centres @ normals.T).min(axis=0) - _EYE_HEIGHT * distance,
    )
    middle = (np.median(points, axis=0) + centres.mean(axis=0)) / 2
    best = np.argmin(normals @ middle - heights)
    return Floor(normals[best].astype(np.float32), float(heights[best]))
