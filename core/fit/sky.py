"""Finding the sky in a photo."""

import cv2
import numpy as np

_EDGE = 3.5  # grey levels per pixel; clouds are softer, and a roof against the sky is harder
_LEAST_AREA = 0.002  # of the picture
_NIGHT, _GLOW, _SPIRE_CONTRAST = 25, 240, 20  # grey levels
_OUTSHONE = 0.9  # the share of the rest of the picture that a warm sky is brighter than
_HORIZON_ERROR = 0.08  # radians
_BLEED = np.ones((5, 5), np.uint8)  # windows carry a roof's depth and texture this far into the sky


def find_sky(rgb: np.ndarray, valid: np.ndarray, elevations: np.ndarray, near: np.ndarray) -> np.ndarray:
    """[h, w] bool: smooth areas above the horizon, in a sky's colours, with nothing solid over them.

    `near` marks the pixels that are known not to be far away.
    """
    colours = rgb.astype(np.float32)
    slopes = np.hypot(*(cv2.Sobel(colours, -1, *order, scale=1 / 8) for order in ((1, 0), (0, 1))))
    slopes = slopes.max(axis=2)
    smooth = ((slopes < _EDGE) & (elevations > 0) & valid).astype(np.uint8)
    count, labels = cv2.connectedComponents(cv2.erode(smooth, np.ones((3, 3), np.uint8)), connectivity=4)
    areas = np.maximum(np.bincount(labels.ravel(), minlength=count), 1)

    def means(values: np.ndarray) -> np.ndarray:
        return np.bincount(labels.ravel(), values.ravel(), count) / areas

    textured = (cv2.medianBlur(slopes, 5) > 3 * _EDGE).astype(np.uint8)
    solid = cv2.erode(textured | (near > smooth), _BLEED) > 0
    red, green, blue = (means(channel) for channel in np.moveaxis(colours, 2, 0))
    is_blue = (blue > 1.15 * red) & (blue > green)
    coolness = min(1, colours[..., 2].mean() / max(colours[..., 0].mean(), 1))  # low in a warm picture
    is_white = (green > np.median(colours[..., 1])) & ((blue > 0.9 * red) | (red > _GLOW))
    # A beige wall has a warm sky's colour too, but does not outshine what it would light.
    outshines = smooth.all() or green > np.quantile(colours[..., 1][smooth == 0], _OUTSHONE)
    is_cloud = is_white | (outshines & (blue > 0.9 * coolness * red))
    is_open = (means(_beneath(solid, elevations)) < 0.5) & (areas > _LEAST_AREA * labels.size)
    is_open[0] = False
    is_sky = is_open & (is_blue | is_cloud)
    if not is_sky.any():
        is_sky = is_open & (green < _NIGHT)
    if not is_sky.any():
        return np.zeros_like(valid)

    # Clouds cut the smooth areas up. Flooding from both sides finds the one edge that is harder: the skyline.
    markers = np.where(is_sky[labels], 1, 2 * (solid | (elevations < -_HORIZON_ERROR))).astype(np.int32)
    flooded = cv2.watershed(np.pad(rgb, ((1, 1), (1, 1), (0, 0)), "edge"), np.pad(markers, 1))
    spires = cv2.medianBlur(rgb[..., 2].copy(), 7) > colours[..., 2] + _SPIRE_CONTRAST
    return (flooded[1:-1, 1:-1] == 1) & valid & ~spires


def _beneath(mask: np.ndarray, elevations: np.ndarray) -> np.ndarray:
    """[h, w] bool: the pixels with some of the mask above them, whichever way up the photo is stored."""
    turns = max(range(4), key=lambda turns: np.subtract(*np.rot90(elevations, turns)[[0, -1]].mean(axis=1)))
    return np.rot90(np.logical_or.accumulate(np.rot90(mask, turns), axis=0), -turns)
