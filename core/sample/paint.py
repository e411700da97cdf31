"""Brushes. A canvas is [h, w, 3] float32 RGB in 0..1, and lengths are fractions of its height."""

import cv2
import numpy as np

WALLS = (
    np.array(
        [
            [226, 164, 62], [204, 88, 66], [232, 214, 180], [92, 142, 176], [222, 132, 108],
            [126, 164, 132], [236, 196, 112], [168, 74, 84], [206, 208, 204], [214, 118, 54],
        ]
    )
    / 255
)  # fmt: skip


def noise(
    rng: np.random.Generator, width: int, height: int, cell: float, falloff: float = 0.55, stretch: float = 1
) -> np.ndarray:
    """[height, width] fractal noise of unit variance, whose largest blobs are `cell` tall."""
    total = np.zeros((height, width), np.float32)
    for octave in range(5):
        rows = min(2**octave / cell, height)
        shape = (int(rows) + 2, int(rows * width / height / stretch) + 2)
        blobs = rng.standard_normal(shape, np.float32)
        total += falloff**octave * cv2.resize(blobs, (width, height), interpolation=cv2.INTER_CUBIC)
    return total / total.std()


def fill(canvas: np.ndarray, corners: list[tuple[float, float]], colour: np.ndarray | tuple) -> None:
    points = np.rint(np.array(corners) * len(canvas)).astype(np.int32)
    cv2.fillPoly(canvas, [points], [float(channel) for channel in colour])


def box(canvas: np.ndarray, x: float, y: float, w: float, h: float, colour: np.ndarray | tuple) -> None:
    fill(canvas, [(x, y), (x + w, y), (x + w, y + h), (x, y + h)], colour)
