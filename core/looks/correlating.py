"""Comparing a photo with a picture by the directions of their edges.

Keypoints need detail, which a scene of few views lacks from close by. Outlines and rows of windows remain.
"""

from dataclasses import replace

import cv2
import numpy as np

from ...kernels.rasterize.inputs import Camera
from ..matching.matches import Matches

SEARCH_SIDE = 128  # of the view that a photo is sought in
_ZOOMS = np.geomspace(0.3, 1.5, 25)  # the photo's longer side over the view's
_PATCH, _REACH = 12, 6  # pixels, at half size: a patch's side, and how far it is sought
_LEAST_EDGES = 0.1  # a patch's mean squared edge strength; plain sky has less
_LEAST_CORRELATION = 0.3


def best_crop(photo: np.ndarray, picture: np.ndarray, camera: Camera) -> tuple[float, Camera]:
    """A score, and `camera` cropped and zoomed so that its picture is most like the photo. Both are RGB."""
    edges, (height, width, _) = _edges(picture), photo.shape
    best = -np.inf, camera
    for zoom in _ZOOMS * SEARCH_SIDE / max(width, height):
        size = round(width * zoom), round(height * zoom)
        if min(size) < _PATCH or size[0] > camera.width or size[1] > camera.height:
            continue
        wanted = _edges(cv2.resize(photo, size, interpolation=cv2.INTER_AREA))
        _, correlation, _, (x, y) = cv2.minMaxLoc(cv2.matchTemplate(edges, wanted, cv2.TM_CCOEFF_NORMED))
        score = correlation * np.sqrt(zoom * max(width, height))  # small pictures correlate more by chance
        if score > best[0]:
            crop = replace(camera, cx=camera.cx - x, cy=camera.cy - y, width=size[0], height=size[1])
            best = score, crop.resized(width, height)
    return best


def match_patches(photo: np.ndarray, picture: np.ndarray) -> tuple[Matches, int]:
    """Where the photo's patches are in a nearly aligned picture of its size, and how many were sought."""
    ours, theirs = (_edges(cv2.pyrDown(image)) for image in (photo, picture))
    theirs = np.pad(theirs, ((_REACH, _REACH), (_REACH, _REACH), (0, 0)))
    rows, sought = [], 0
    for y in range(0, ours.shape[0] - _PATCH + 1, _PATCH):
        for x in range(0, ours.shape[1] - _PATCH + 1, _PATCH):
            patch = ours[y : y + _PATCH, x : x + _PATCH]
            if (patch**2).sum(axis=2).mean() < _LEAST_EDGES:
                continue
            sought += 1
            window = theirs[y : y + _PATCH + 2 * _REACH, x : x + _PATCH + 2 * _REACH]
            scores = cv2.matchTemplate(window, patch, cv2.TM_CCOEFF_NORMED)
            _, correlation, _, (i, j) = cv2.minMaxLoc(scores)
            if correlation > _LEAST_CORRELATION and 0 < i < 2 * _REACH and 0 < j < 2 * _REACH:
                dx, dy = i + _peak(*scores[j, i - 1 : i + 2]), j + _peak(*scores[j - 1 : j + 2, i])
                rows.append((x, y, x + dx - _REACH, y + dy - _REACH))
    xy = 2 * np.array(rows, np.float32).reshape(-1, 4) + _PATCH
    return Matches(xy[:, :2], xy[:, 2:]), sought


def _peak(before: float, top: float, after: float) -> float:
    """The offset of the summit of a parabola through three values."""
    return (after - before) / (2 * max(2 * top - before - after, 1e-6))


def _edges(rgb: np.ndarray) -> np.ndarray:
    """[h, w, 2]: vectors at twice the gradient's angle, so that dark on light equals light on dark.

    Their length levels off at 1, whatever the exposure.
    """
    grey = cv2.GaussianBlur(np.sqrt(cv2.cvtColor(rgb.clip(0, 1), cv2.COLOR_RGB2GRAY)), (0, 0), 0.7)
    x, y = cv2.Sobel(grey, -1, 1, 0), cv2.Sobel(grey, -1, 0, 1)
    energy = x**2 + y**2
    return np.dstack([x**2 - y**2, 2 * x * y]) / (energy + 0.3 * energy.mean() + 1e-6)[..., None]
