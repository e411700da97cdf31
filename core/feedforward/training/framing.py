"""The spatial augmentations of the Wild3R paper's appendix A: what part of a city's square view is shown."""

from dataclasses import dataclass

import cv2
import numpy as np
from scipy.spatial.transform import Rotation

LEAST_ASPECT = 0.5  # height over width
STRETCH_CHANCE, STRETCH = 0.1, (0.9, 1.1)
ZOOM_CHANCE, ZOOM = 0.3, (0.7, 1.2)
SHIFT_CHANCE = 0.3


def draw_size(side: int, patch: int, random: np.random.Generator) -> tuple[int, int]:
    """The width and height of a step's pictures, in whole patches."""
    return side, patch * max(1, round(side * random.uniform(LEAST_ASPECT, 1) / patch))


@dataclass(frozen=True)
class Framing:
    """A square picture is resized, then cropped. Pairs are x and y."""

    resized: tuple[int, int]
    corner: tuple[int, int]
    size: tuple[int, int]

    @classmethod
    def whole(cls, side: int) -> "Framing":
        return cls((side, side), (0, 0), (side, side))

    @classmethod
    def draw(cls, size: tuple[int, int], random: np.random.Generator) -> "Framing":
        lengths = np.full(2, float(max(size)))
        if random.random() < STRETCH_CHANCE:
            lengths *= random.uniform(*STRETCH, 2)
        if random.random() < ZOOM_CHANCE:
            lengths *= random.uniform(*ZOOM)
        resized = np.round(lengths * max(1, *(size / lengths))).astype(int)
        room = resized - size
        corner = random.integers(room, endpoint=True) if random.random() < SHIFT_CHANCE else room // 2
        return cls(tuple(resized.tolist()), tuple(corner.tolist()), size)

    def colours(self, rgb: np.ndarray) -> np.ndarray:
        """[s, s, 3] uint8 to [h, w, 3] float32 in 0..1."""
        method = cv2.INTER_AREA if max(self.resized) < len(rgb) else cv2.INTER_CUBIC
        return self._cut(rgb, method) / np.float32(255)

    def samples(self, values: np.ndarray) -> np.ndarray:
        """[s, s] float32 to [h, w], mixing no values."""
        return self._cut(values, cv2.INTER_NEAREST_EXACT)

    def camera(self, focal: float) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """The camera that shows about the same with its principal point at the centre, as the network's must.

        `focal` is in sides of the square. Gives the rotation [3, 3] from the square's camera to this one, its
        focal lengths [2] in pixels, and each pixel's z in this camera over its z in that one [h, w].
        """
        scale, size = focal * np.array(self.resized), np.array(self.size)
        first = (self.corner - np.array(self.resized) / 2) / scale  # the slopes of the crop's edges
        last = first + size / scale
        x, y = (first + last) / 2
        turn = Rotation.from_euler("yx", [-np.arctan(x), np.arctan(y / np.hypot(1, x))]).as_matrix()
        across, down = (first[i] + (np.arange(size[i]) + 0.5) / scale[i] for i in range(2))
        stretch = turn[2, 0] * across + turn[2, 1] * down[:, None] + turn[2, 2]
        edges = np.array([[first[0], y, 1], [last[0], y, 1], [x, first[1], 1], [x, last[1], 1]]) @ turn.T
        left, right, top, bottom = edges[range(4), [0, 0, 1, 1]] / edges[:, 2]
        return turn, size / [right - left, bottom - top], stretch.astype(np.float32)

    def _cut(self, array: np.ndarray, method: int) -> np.ndarray:
        (left, top), (width, height) = self.corner, self.size
        return cv2.resize(array, self.resized, interpolation=method)[top : top + height, left : left + width]
