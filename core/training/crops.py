"""Cutting frames from photos.

A quad is [4, 2]: the corners of a frame, clockwise from its top left, as (x, y) in 0..1 of the photo.
"""

import cv2
import numpy as np

OVERSAMPLING = 2  # frames are cut this much larger and then averaged, as a photo's small copy is
_CORNERS = np.array([[-1.0, -1.0], [1.0, -1.0], [1.0, 1.0], [-1.0, 1.0]])

SMALLEST_WINDOW = 0.35  # of a single photo's side
SMALLEST_VIEW = 0.7  # of the side of a real view, which already differs from the others
MAX_ZOOM_STOPS = 0.4
MAX_TURN = 0.2  # radians
MAX_SKEW = 0.15  # of half a side, at each corner


def overlapping_quads(count: int, random: np.random.Generator) -> np.ndarray:
    """[count, 4, 2]: what a moving camera might see of one photo, from a tripod's stillness to a long pan."""
    window, motion = random.uniform(SMALLEST_WINDOW, 1), min(1.0, random.uniform(0, 1.4))
    halves = window / 2 * 2 ** (motion * random.uniform(-MAX_ZOOM_STOPS, MAX_ZOOM_STOPS, (count, 1, 1)))
    corners = halves * (_CORNERS + motion * random.uniform(-MAX_SKEW, MAX_SKEW, (count, 4, 2)))
    turns = motion * random.uniform(-MAX_TURN, MAX_TURN, count)
    rotations = np.stack([np.cos(turns), np.sin(turns), -np.sin(turns), np.cos(turns)], 1).reshape(-1, 2, 2)
    places = (1 - motion) * random.random(2) + motion * random.random((count, 1, 2))
    return _placed(corners @ rotations, places)


def view_quads(count: int, random: np.random.Generator) -> np.ndarray:
    """[count, 4, 2]: most of each of several real views."""
    halves = random.uniform(SMALLEST_VIEW, 1, (count, 1, 2)) / 2
    return _placed(halves * _CORNERS, random.random((count, 1, 2)))


def reoriented(quads: np.ndarray, random: np.random.Generator) -> np.ndarray:
    """All quads turned and mirrored alike: photos are corrected as they are stored, upright or not."""
    turned = np.roll(quads, random.integers(4), axis=1)
    return turned[:, ::-1] if random.random() < 0.5 else turned


def cut(photo: np.ndarray, quad: np.ndarray, side: int) -> np.ndarray:
    """[h, w, 3] to [side, side, 3] of the same type."""
    large = OVERSAMPLING * side
    frame = (_CORNERS + 1) / 2 * large - 0.5  # OpenCV's pixel centres are at whole numbers
    source = quad * photo.shape[1::-1] - 0.5
    matrix = cv2.getPerspectiveTransform(frame.astype(np.float32), source.astype(np.float32))
    flags = cv2.INTER_LINEAR | cv2.WARP_INVERSE_MAP
    warped = cv2.warpPerspective(photo, matrix, (large, large), flags=flags, borderMode=cv2.BORDER_REPLICATE)
    return cv2.resize(warped, (side, side), interpolation=cv2.INTER_AREA)


def _placed(shapes: np.ndarray, places: np.ndarray) -> np.ndarray:
    """Shrink [count, 4, 2] shapes if need be, and put each at its [count, 1, 2] share of the room left."""
    shapes = shapes - shapes.min(1, keepdims=True)
    shapes = shapes / np.maximum(1, shapes.max((1, 2), keepdims=True))
    return shapes + places * (1 - shapes.max(1, keepdims=True))
