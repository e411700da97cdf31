"""Views of a made-up scene, from single photos.

Crops of one photo match each other far too well. Real views have parallax, objects seen from another side,
gloss, passers-by, and sometimes nothing in common. Pictures are [h, w, 3] uint8.
"""

from collections.abc import Callable

import cv2
import numpy as np

from . import crops

ORBIT_SHARE = 0.4  # of scenes: the same things in view, in shapes that hardly match
GROUND_SHARE = 0.6  # of orbits: only the floor and an object stay, while the room goes by
WALK_SHARE = 0.12  # of scenes: most views show other things altogether
STRANGER_SHARE = 0.75  # of a walk's views
OBJECT_SHARE = 0.5  # of scenes
CROWD_SHARE = 0.2  # of scenes: each view has a patch of something else
MAX_BEND = 0.06  # of the side: the spread of a smooth displacement, which stands for parallax
MAX_SHEEN = 0.05  # the spread of a smooth gain that belongs to the view, and is not to be corrected


def staged_views(
    any_photo: Callable[[], np.ndarray], count: int, side: int, random: np.random.Generator
) -> np.ndarray:
    """[count, side, side, 3]. `any_photo` draws a photo at random."""
    kind = random.random()
    orbit, walk = kind < ORBIT_SHARE, kind > 1 - WALK_SHARE
    grounded = orbit and random.random() < GROUND_SHARE
    backdrop = any_photo()
    quads = _orbit_quads(count, random) if orbit else crops.overlapping_quads(count, random)
    if grounded:
        quads = quads * 0.5 + random.uniform(0, 0.5, (count, 1, 2))
    bend = MAX_BEND * random.random() ** (0.5 if orbit else 2)
    views = []
    for quad in crops.reoriented(quads, random):
        photo = any_photo() if walk and random.random() < STRANGER_SHARE else backdrop
        views.append(_bent(photo, quad, bend, side, random))

    if grounded:
        views = _on_ground(views, any_photo(), bend, random)
    if (grounded or random.random() < OBJECT_SHARE) and not walk:
        thing = _with_outline(any_photo(), random.uniform(0.15, 0.4), random)
        quads = _orbit_quads(count, random) if orbit else crops.view_quads(count, random)
        views = [
            _over(view, _bent(thing, quad, bend, side, random))
            for view, quad in zip(views, quads, strict=True)
        ]
    if random.random() < CROWD_SHARE:
        for index, view in enumerate(views):
            patch = _with_outline(cv2.resize(any_photo(), (side, side)), random.uniform(0.05, 0.25), random)
            views[index] = _over(view, np.roll(patch, random.integers(side, size=2), (0, 1)))
    sheen = MAX_SHEEN * random.random() ** (1 if orbit else 3)
    return np.stack([_with_sheen(view, sheen, random) for view in views])


def _on_ground(
    views: list[np.ndarray], photo: np.ndarray, bend: float, random: np.random.Generator
) -> list[np.ndarray]:
    """Part of `photo` as a floor, seen from all round it, below a horizon that rises and tilts."""
    side, centre, size = len(views[0]), random.uniform(0.3, 0.7, 2), random.uniform(0.15, 0.5)
    seen = size * np.array([[-1.0, -0.8], [1.0, -0.8], [0.4, 0.5], [-0.4, 0.5]])
    y, x = (np.indices((side, side)) + 0.5) / side
    horizon, swing = random.uniform(0.1, 0.6), random.uniform(0.3, np.pi)
    result = []
    for view in views:
        turn = random.uniform(-swing, swing)
        quad = centre + seen @ np.array([[np.cos(turn), np.sin(turn)], [-np.sin(turn), np.cos(turn)]])
        below = y > horizon + random.normal(0, 0.12) + random.normal(0, 0.2) * (x - 0.5)
        result.append(np.where(below[..., None], _bent(photo, quad, bend, side, random), view))
    return result


def _with_sheen(view: np.ndarray, spread: float, random: np.random.Generator) -> np.ndarray:
    gains = 1 + spread * (random.normal(size=(4, 4, 1)) + 0.2 * random.normal(size=(4, 4, 3)))
    return cv2.multiply(view, cv2.resize(gains.astype(np.float32), view.shape[:2]), dtype=cv2.CV_8U)


def _orbit_quads(count: int, random: np.random.Generator) -> np.ndarray:
    """Most of the photo each time, but turned far, and maybe mirrored or reflected at its edges."""
    corners = crops.view_quads(count, random) - 0.5
    turns = random.uniform(0, 1) * random.normal(size=count)
    rotations = np.stack([np.cos(turns), np.sin(turns), -np.sin(turns), np.cos(turns)], 1).reshape(-1, 2, 2)
    mirrors = np.stack([random.choice([-1, 1], count), np.ones(count)], 1)[:, None]
    return 0.5 + corners @ rotations * mirrors + random.uniform(0, 0.15) * random.normal(size=(count, 1, 2))


def _bent(
    photo: np.ndarray, quad: np.ndarray, bend: float, side: int, random: np.random.Generator
) -> np.ndarray:
    """The quad of a photo with any number of channels, smoothly displaced."""
    large, nodes = crops.OVERSAMPLING * side, 12
    square = np.array([[0, 0], [1, 0], [1, 1], [0, 1]], np.float32)
    displacement = cv2.resize(random.normal(size=(5, 5, 2)), (nodes, nodes), interpolation=cv2.INTER_CUBIC)
    xy = (np.indices((nodes, nodes)).T + 0.5) / nodes + bend * displacement
    source = (quad * photo.shape[1::-1] - 0.5).astype(np.float32)
    mapped = cv2.perspectiveTransform(xy, cv2.getPerspectiveTransform(square, source)).astype(np.float32)
    # Resizing repeats the outer nodes for half a cell, so that margin is cut off.
    margin = large // (2 * nodes - 2) + 1
    dense = cv2.resize(mapped, (large + 2 * margin,) * 2)[margin:-margin, margin:-margin]
    warped = cv2.remap(photo, dense, None, cv2.INTER_LINEAR, borderMode=cv2.BORDER_REFLECT)
    return cv2.resize(warped, (side, side), interpolation=cv2.INTER_AREA)


def _with_outline(photo: np.ndarray, radius: float, random: np.random.Generator) -> np.ndarray:
    """[h, w, 4]: opaque in a ragged blob about the middle."""
    angles = np.linspace(0, 2 * np.pi, 12, endpoint=False)
    points = 0.5 + radius * random.uniform(0.6, 1.3, (12, 1)) * np.column_stack(
        [np.cos(angles), np.sin(angles)]
    )
    alpha = np.zeros(photo.shape[:2], np.uint8)
    cv2.fillPoly(alpha, [(points * photo.shape[1::-1]).astype(np.int32)], (255,))
    return np.dstack([photo, alpha])


def _over(view: np.ndarray, layer: np.ndarray) -> np.ndarray:
    alpha = layer[..., 3:] / np.float32(255)
    return (view * (1 - alpha) + layer[..., :3] * alpha + 0.5).astype(np.uint8)
