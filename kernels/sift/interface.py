"""Detecting and describing the SIFT keypoints of one image held in numpy. This needs no torch."""

from typing import NamedTuple

import numpy as np

from .. import _cpu
from ..backends import current_path


class SiftKeypoints(NamedTuple):
    """K keypoints, by falling contrast. One with two orientations is listed twice. All are float32."""

    xy: np.ndarray  # [K, 2] pixels; the image's corner is at 0
    sigma: np.ndarray  # [K] pixels: the scale
    contrast: np.ndarray  # [K]: the difference of Gaussians there, if white is 1
    degrees: np.ndarray  # [K], clockwise from the x axis
    descriptors: np.ndarray  # [K, 128] of length 1, laid out as OpenCV's are


def detect_sift(
    grey: np.ndarray,  # [h, w] uint8
    count: int,
    min_contrast: float,
    *,
    valid: np.ndarray | None = None,  # [h, w] bool
    degrees: float | None = None,
) -> SiftKeypoints:
    """Find at most `count` keypoints at `valid` pixels. The GIL is released.

    Args:
        degrees: Replaces the keypoints' own orientations.
    """
    if grey.ndim != 2 or grey.dtype != np.uint8:
        raise ValueError(f"the image must be [h, w] uint8, not {list(grey.shape)} {grey.dtype}")
    if valid is not None and valid.shape != grey.shape:
        raise ValueError(f"a mask of {list(valid.shape)} does not fit an image of {list(grey.shape)}")
    grey = np.ascontiguousarray(grey)
    valid = None if valid is None else np.ascontiguousarray(valid, bool)
    fields, descriptors = np.empty((count, 5), np.float32), np.empty((count, 128), np.float32)
    found = _cpu.detect_sift(
        grey.ctypes.data,
        0 if valid is None else valid.ctypes.data,
        grey.shape[1],
        grey.shape[0],
        min_contrast,
        np.nan if degrees is None else degrees % 360 / 360,
        count,
        fields.ctypes.data,
        descriptors.ctypes.data,
        current_path(),
    )
    sigma, contrast, turns = fields[:found, 2:].T
    return SiftKeypoints(fields[:found, :2], sigma, contrast, 360 * turns, descriptors[:found])
