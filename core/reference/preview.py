"""What the ranking looks at: every photo upright, in 8 bits and at one size."""

import cv2
import numpy as np

from ..photos.orientation import upright
from ..photos.thumbnail import Thumbnail

LONG_SIDE = 384


def make_preview(thumbnail: Thumbnail) -> Thumbnail:
    """Ignored pixels take the mean colour of the others, so that no step can see what they held."""
    rgb = thumbnail.rgb
    valid = np.ones(rgb.shape[:2], bool) if thumbnail.valid is None else thumbnail.valid
    scale = LONG_SIDE / max(valid.shape)
    if scale < 1:
        size = [max(1, round(length * scale)) for length in valid.shape[::-1]]
        rgb = cv2.resize(rgb, size, interpolation=cv2.INTER_AREA)
        valid = cv2.resize(valid.astype(np.float32), size, interpolation=cv2.INTER_AREA) > 0.999
    rgb = cv2.convertScaleAbs(rgb, alpha=255 / np.iinfo(rgb.dtype).max)
    if not valid.all():
        rgb[~valid] = cv2.mean(rgb, valid.astype(np.uint8))[:3]
    return Thumbnail(upright(rgb, thumbnail.orientation), upright(valid, thumbnail.orientation))
