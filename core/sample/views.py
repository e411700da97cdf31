"""Overlapping views of a picture, as a hand-held camera panning across it would take them."""

from dataclasses import dataclass

import cv2
import numpy as np

MAX_TILT = 0.04  # how far each corner of a view may move inwards, as a share of its size


@dataclass(frozen=True)
class View:
    rgb: np.ndarray  # [h, w, 3], of the scene's type
    view_to_scene: np.ndarray  # [3, 3] homography between pixel indices


def cut_views(
    scene: np.ndarray, count: int = 6, width: int = 480, height: int = 360, seed: int = 0
) -> list[View]:
    """Views from left to right of `scene` [H, W, 3], each tilted a little and wholly inside it."""
    rng = np.random.default_rng(seed)
    scene_height, scene_width = scene.shape[:2]
    corners = np.array([[0, 0], [1, 0], [1, 1], [0, 1]])
    size = np.array([width, height])
    window = size * min((scene_height - 1) / height, (scene_width - 1) / width)
    views = []
    for left in np.linspace(0, scene_width - 1 - window[0], count):
        inwards = (1 - 2 * corners) * rng.uniform(0, MAX_TILT, (4, 2))
        in_scene = (corners + inwards) * window + (left, 0)
        view_to_scene = cv2.getPerspectiveTransform(
            (corners * (size - 1)).astype(np.float32), in_scene.astype(np.float32)
        )
        flags = cv2.INTER_LINEAR | cv2.WARP_INVERSE_MAP
        views.append(
            View(cv2.warpPerspective(scene, view_to_scene, (width, height), flags=flags), view_to_scene)
        )
    return views
