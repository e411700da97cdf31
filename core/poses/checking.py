"""Refusing cameras that no scene can be fitted to. Asking pycolmap for a panorama's focal length crashes."""

from pathlib import Path

import numpy as np
import pycolmap

from ..errors import InputError
from .model import camera_of


def check_camera(image: pycolmap.Image, photo: Path | str) -> None:
    lens = camera_of(image)
    if lens.is_spherical():
        raise InputError(f"{photo}: its camera is a panorama ({lens.model_name}); cut it into flat views")
    numbers = np.concatenate([lens.params, image.cam_from_world().matrix().ravel()])
    if (
        not np.isfinite(numbers).all()
        or min(lens.focal_length_x, lens.focal_length_y, lens.width, lens.height) <= 0
    ):
        raise InputError(f"{photo}: its camera in the COLMAP model has an impossible pose or focal length")
