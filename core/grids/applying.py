"""One photo through one grid."""

from dataclasses import replace

import numpy as np

from ...kernels.slicing.arrays import apply_grid
from ..photos.photo import Photo


def correct_photo(photo: Photo, grid: np.ndarray, icc_profile: bytes | None, device: str) -> Photo:
    """`grid` is [12, D, H, W]. The result is in the reference's colour space: `icc_profile`."""
    if device == "cuda":
        from ...kernels.slicing.autograd import apply_grid_on_cuda

        rgb = apply_grid_on_cuda(grid, photo.rgb)
    else:
        rgb = apply_grid(grid, photo.rgb)
    return replace(photo, rgb=rgb).with_icc_profile(icc_profile)
