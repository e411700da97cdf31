"""Photos with their cameras, and the points that they see: what a scene is fitted to."""

from dataclasses import dataclass

import numpy as np

from ...kernels.rasterize.inputs import Camera, Splats


@dataclass(frozen=True)
class View:
    """An undistorted photo, at its camera's size."""

    name: str
    camera: Camera
    rgb: np.ndarray  # [h, w, 3] uint8
    valid: np.ndarray | None = None  # [h, w] bool, False where masked or outside the photo
    confidence: np.ndarray | None = None  # [h, w] float32 in 0..1, that its harmonized colours are right
    orientation: int = 1  # the EXIF orientation that shows it upright


@dataclass(frozen=True)
class Capture:
    views: tuple[View, ...]
    points: np.ndarray  # [P, 3] float32; may be empty
    seen: tuple[np.ndarray, ...]  # for each view, the indices of the points that it sees
    start: Splats | None = None  # Gaussians to begin with
