"""Finding Gaussians that float where the photos show empty space."""

from collections.abc import Sequence

import cv2
import numpy as np

from .survey import DepthMap

NEAR = 0.3  # of the way from a camera to its surface
_ON_SURFACE = 0.05  # relative difference of depth


def find_floaters(
    means: np.ndarray, maps: Sequence[DepthMap], transients: Sequence[np.ndarray]
) -> np.ndarray:
    """[G] bool: those that only transients show, and those that are right before a camera or in its sky
    in more views than have measured a surface there."""
    against, shown = np.zeros(len(means), np.int32), np.zeros(len(means), bool)
    for found, ignored in zip(maps, transients, strict=True):
        seen, pixels, depths = found.pinhole.project(means)
        open_sky = cv2.erode(found.sky.astype(np.uint8), np.ones((3, 3), np.uint8)).flat[pixels] > 0
        ratio = depths / found.depth.flat[pixels]
        against[seen] += open_sky | (ratio < NEAR)
        against[seen] -= found.measured.flat[pixels] & (abs(ratio - 1) < _ON_SURFACE)
        shown[seen] |= (found.valid & ~ignored).flat[pixels]
    return (against > 0) | ~shown
