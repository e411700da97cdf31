"""The textures of the town square. Each is a canvas, and sizes are in metres."""

import cv2
import numpy as np

from .paint import WALLS, box, fill, noise

TEXELS = 20  # to a metre
TRIM = (0.92, 0.90, 0.84)


def plaster(rng: np.random.Generator, width: float, height: float, colour: np.ndarray | tuple) -> np.ndarray:
    columns, rows = max(4, round(width * TEXELS)), max(4, round(height * TEXELS))
    stains = noise(rng, columns, rows, cell=1.2 / height, falloff=0.85)
    return ((1 + 0.05 * stains[..., None]) * colour).astype(np.float32)


def masonry(
    rng: np.random.Generator, width: float, height: float, colour: np.ndarray | tuple, course: float
) -> np.ndarray:
    """Rows, `course` tall, of stones or tiles that all differ."""
    canvas = plaster(rng, width, height, colour)
    step = round(course * TEXELS)
    for top in range(0, len(canvas), step):
        joints = np.cumsum(rng.integers(step, 2 * step + 1, canvas.shape[1] // step + 1))
        stone = np.searchsorted(joints, np.arange(canvas.shape[1]))
        tint = rng.normal(1, 0.09, (len(joints), 1)) + rng.normal(0, 0.015, (len(joints), 3))
        canvas[top : top + step] *= tint[stone]
        canvas[top : top + step, joints[joints < canvas.shape[1]]] *= 0.8
        canvas[top] *= 0.8
    return canvas


def facade(rng: np.random.Generator, width: float, height: float, colour: np.ndarray) -> np.ndarray:
    """A shop under rows of windows."""
    canvas = plaster(rng, width, height, colour)

    def patch(x: float, y: float, w: float, h: float, paint: np.ndarray | tuple) -> None:
        box(canvas, x / height, y / height, w / height, h / height, paint)

    bays, floors = max(1, round(width / 1.7)), max(1, round((height - 2.8) / 2.1))
    bay, storey, shutters = width / bays, (height - 2.8) / floors, 0.55 * _any_colour(rng)
    for floor, column in np.ndindex(floors, bays):
        x, y = bay * (column + 0.5) - 0.33, storey * (floor + 0.3)
        if rng.random() < 0.5:
            patch(x - 0.38, y, 1.42, 1.1, shutters)
        patch(x - 0.08, y - 0.08, 0.82, 1.26, TRIM)
        patch(x, y, 0.66, 1.1, np.array((0.11, 0.15, 0.21)) * rng.uniform(0.6, 2.4))
        patch(x, y, 0.66 * rng.uniform(0.2, 1), 1.1 * rng.uniform(0, 0.6), 0.5 * _any_colour(rng) + 0.3)
        for _ in range(rng.choice([0, 9])):
            patch(x + rng.uniform(-0.15, 0.7), y + rng.uniform(0.9, 1.25), 0.1, 0.1, _any_colour(rng) ** 2)
    patch(0, height - 2.7, width, 0.5, shutters)
    for x in np.arange(0.5, width - 0.6, 0.3):
        patch(x, height - rng.uniform(2.5, 2.65), rng.uniform(0, 0.2), rng.uniform(0.1, 0.25), TRIM)
    for column in range(bays):
        patch(bay * (column + 0.15), height - 2, 0.7 * bay, rng.choice([1.4, 2]), (0.16, 0.13, 0.12))
        for x, y in rng.uniform((0.2, 0.8), (0.7, 1.8), (5, 2)):
            across, down = rng.uniform(0.1, 0.25, 2)
            patch(bay * (column + x), height - y, across, down, _any_colour(rng))
    return canvas


def clock(rng: np.random.Generator, side: float, colour: np.ndarray | tuple) -> np.ndarray:
    canvas = masonry(rng, side, side, colour, course=0.4)
    centre = np.array([len(canvas) / 2] * 2)
    for radius, paint in ((0.40, (0.16, 0.22, 0.36)), (0.33, TRIM)):
        cv2.circle(canvas, centre.astype(int).tolist(), round(radius * len(canvas)), paint, cv2.FILLED)
    for hand in ((0.2, -0.2), (-0.17, -0.1)):
        tip = centre + np.array(hand) * len(canvas)
        cv2.line(canvas, centre.astype(int).tolist(), tip.astype(int).tolist(), (0.1, 0.1, 0.14), 2)
    return canvas


def foliage(rng: np.random.Generator, width: float, height: float) -> np.ndarray:
    canvas = plaster(rng, width, height, (0.30, 0.46, 0.19))
    return canvas * (1 + 0.25 * noise(rng, canvas.shape[1], len(canvas), cell=0.3 / height))[..., None]


def sky(rng: np.random.Generator) -> np.ndarray:
    down = np.linspace(0, 1, 256)[:, None, None] ** 4
    clear = (1 - down) * (0.24, 0.46, 0.80) + down * (0.72, 0.82, 0.90)
    cloud = np.clip(0.5 * noise(rng, 1024, 256, cell=0.1, stretch=2.5) - 0.1, 0, 0.9)[..., None]
    return ((1 - cloud) * clear + cloud * (0.96, 0.95, 0.93)).astype(np.float32)


def person(rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
    """A figure three times as tall as it is wide, and the [h, w] uint8 outline to cut it out by."""
    canvas = np.zeros((120, 40, 3), np.float32)
    coat, trousers, stride = _any_colour(rng) ** 2.5 + 0.02, 0.3 * _any_colour(rng), rng.uniform(0, 0.05)
    for hip, foot in ((0.08, 0.08 - stride), (0.175, 0.175 + stride)):
        fill(canvas, [(hip, 0.5), (hip + 0.08, 0.5), (foot + 0.07, 1), (foot + 0.01, 1)], trousers)
    fill(canvas, [(0.06, 0.17), (0.27, 0.17), (0.32, 0.52), (0.01, 0.52)], 0.75 * coat)
    fill(canvas, [(0.09, 0.15), (0.24, 0.15), (0.27, 0.58), (0.06, 0.58)], coat)
    cv2.circle(canvas, (20, 9), 8, (0.2, 0.13, 0.08), cv2.FILLED)
    cv2.circle(canvas, (20, 12), 7, (np.array((0.9, 0.7, 0.56)) * rng.uniform(0.45, 1)).tolist(), cv2.FILLED)
    return canvas, np.where(canvas.any(axis=2), 255, 0).astype(np.uint8)


def _any_colour(rng: np.random.Generator) -> np.ndarray:
    return WALLS[rng.integers(len(WALLS))]
