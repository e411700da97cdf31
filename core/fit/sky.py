"""Finding the sky in a photo."""

import cv2
import numpy as np

_EDGE = 3.5  # grey levels per pixel; clouds are softer, and a roof against the sky is harder


def find_sky(
    rgb: np.ndarray, valid: np.ndarray, elevation: np.ndarray, measured: np.ndarray
) -> np.ndarray:
    """[h, w] bool: smooth areas above the horizon, in a sky's colours, with nothing solid over them.

    `measured` marks the pixels whose depth is known.
    """
    colours = rgb.astype(np.float32)
    slopes = np.hypot(*(cv2.Sobel(colours, -1, *order, scale=1 / 8) for order in ((1, 0), (0, 1)))).max(axis=2)
    smooth = ((slopes < _EDGE) & (elevation > 0) & valid).astype(np.uint8)
    count, labels = cv2.connectedComponents(cv2.erode(smooth, np.ones((3, 3), np.uint8)), connectivity=4)

    def means(values: np.ndarray) -> np.ndarray:
        return np.bincount(labels.ravel(), values.ravel(), count) / areas

    areas = np.maximum(np.bincount(labels.ravel(), minlength=count), 1)
    # The rim of the picture, where going up leaves it.
    outside = cv2.copyMakeBorder((~valid).astype(np.uint8), 1, 1, 1, 1, cv2.BORDER_CONSTANT, value=1)
    rim = cv2.dilate(outside, np.ones((5, 5), np.uint8))[1:-1, 1:-1] > 0
    open_above = means(rim & (elevation > np.median(elevation))) > 0
    red, green, blue = (means(channel) for channel in np.moveaxis(colours, 2, 0))
    bright = green > np.quantile(colours[..., 1], 0.5)
    coloured_like_sky = (blue > 1.15 * red) & (blue > green) | bright & (blue > 0.9 * red) | (green < 25)
    is_sky = open_above & coloured_like_sky & (means(measured) < 0.15) & (areas > 0.002 * labels.size)
    is_sky[0] = False
    if not is_sky.any():
        return np.zeros_like(valid)

    # Clouds cut the smooth areas up. Flooding from both sides finds the one edge that is harder: the skyline.
    solid = cv2.erode(measured.astype(np.uint8), np.ones((7, 7), np.uint8)) > smooth
    solid |= (elevation < 0) | (cv2.medianBlur(slopes, 5) > 3 * _EDGE)
    markers = np.pad(np.where(is_sky[labels], 1, 2 * solid).astype(np.int32), 1)
    flooded = cv2.watershed(np.pad(rgb, ((1, 1), (1, 1), (0, 0)), "edge"), markers)
    return (flooded[1:-1, 1:-1] == 1) & valid
