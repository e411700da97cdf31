"""What the photos alone say of the scene's shape: a depth for every pixel, and where the sky is."""

from collections.abc import Sequence
from dataclasses import dataclass

import cv2
import numpy as np
from scipy.spatial import KDTree

from ..scene.layout import up_direction
from ..scene.views import Capture, View
from ..workers import Workers
from .floor import find_floor
from .pinhole import Pinhole, reduced
from .sky import find_sky
from .stereo import Eye, choose_neighbours, confirmed, fill_in, sweep, transferred

SIDE = 256  # of the depth maps
ROUNDS = 2
COMPARED = 4  # neighbours that a view's sweep looks at
_AMPLE = 0.6  # the share of a view's pixels that, once measured, spares it another round
_LEAST_SKY = 0.03  # of the picture, in three views out of ten
_FEW = 8  # points that say nothing of a surface
_SKY_DISTANCE = 30  # in scene sizes: too far for parallax, yet inside viewers' far planes


@dataclass(frozen=True)
class DepthMap:
    pinhole: Pinhole
    rgb: np.ndarray  # [h, w, 3] uint8
    valid: np.ndarray  # [h, w] bool, as are the last two
    depth: np.ndarray  # [h, w] float32; interpolated where it is not measured
    measured: np.ndarray
    sky: np.ndarray

    def points(self) -> np.ndarray:
        """[h, w, 3]"""
        return self.pinhole.centre + self.pinhole.rays() * self.depth[..., None]

    def smooth_sky(self) -> np.ndarray:
        """[h, w, 3] float32 in 0..255: the sky's broad colours, continued behind everything else."""
        open_sky = cv2.erode(self.sky.astype(np.uint8), np.ones((5, 5), np.uint8))
        known = open_sky if open_sky.any() else self.sky
        return cv2.GaussianBlur(fill_in(self.rgb.astype(np.float32), known.astype(np.float32)), (0, 0), 3)


@dataclass(frozen=True)
class Survey:
    maps: tuple[DepthMap, ...]  # one per view
    neighbours: tuple[list[int], ...]  # for each view, others that show the same, the best first
    distance: float  # the usual depth
    sky_distance: float
    up: np.ndarray  # [3]
    outdoors: bool  # if not, no view has any sky


def survey(capture: Capture, workers: Workers) -> Survey:
    eyes = [_eye(view, capture.points, seen) for view, seen in zip(capture.views, capture.seen, strict=True)]
    anchors = np.concatenate([eye.anchors[eye.anchors > 0] for eye in eyes])
    distance = 1 / float(np.median(anchors)) if len(anchors) else _meeting_distance(eyes)
    centres = np.array([eye.pinhole.centre for eye in eyes])
    size = distance + float(np.linalg.norm(centres - centres.mean(axis=0), axis=1).max())
    up = up_direction([view.camera for view in capture.views]).astype(np.float32)
    sky_distance = _SKY_DISTANCE * size

    measured, neighbours = _measure(eyes, distance, workers)
    floor = find_floor(capture.points, centres, up, distance)

    def sky_of(index: int) -> np.ndarray:
        eye = eyes[index]
        return find_sky(eye.rgb, eye.valid, eye.pinhole.elevations(up), measured[index] > 0)

    skies = list(workers.map(sky_of, range(len(eyes))))
    # In a room, a white wall passes for sky in a view or two.
    print("SKY", np.quantile([sky.mean() for sky in skies], [.3,.5,.7,.9]).round(3))
    outdoors = bool(np.quantile([sky.mean() for sky in skies], 0.7) > _LEAST_SKY)

    def complete(index: int) -> DepthMap:
        eye, sky = eyes[index], skies[index] & outdoors
        known = (measured[index] > 0) & ~sky
        nearness = _interpolated(measured[index] * known, distance)
        if floor:
            on_floor = floor.nearness(eye.pinhole.centre, eye.pinhole.rays())
            nearness = np.where(known, nearness, np.maximum(nearness, on_floor))
        return DepthMap(eye.pinhole, eye.rgb, eye.valid, 1 / np.maximum(nearness, 2 / sky_distance), known, sky)

    maps = tuple(workers.map(complete, range(len(eyes))))
    return Survey(maps, tuple(neighbours), distance, sky_distance, up, outdoors)


def _measure(eyes: Sequence[Eye], distance: float, workers: Workers) -> tuple[list[np.ndarray], list[list[int]]]:
    """Each view's [h, w] nearness, zero where unknown. A view that finds little tries again with hints."""
    anchors = [_without_strays(eye.anchors) for eye in eyes]
    neighbours: list[list[int]] = [[] for _ in eyes]
    swept = [np.zeros_like(known) for known in anchors]
    measured = anchors

    def search(index: int) -> None:
        hints = measured[index]
        for other in neighbours[index][:COMPARED]:
            hints = np.where(hints > 0, hints, transferred(eyes[other], measured[other], eyes[index]))
        guess, reach = _first_guess(hints, distance)
        neighbours[index] = choose_neighbours(eyes[index], guess, eyes)
        swept[index] = sweep(eyes[index], guess, reach, [eyes[other] for other in neighbours[index][:COMPARED]])

    def confirm(index: int) -> np.ndarray:
        others = [(eyes[other], swept[other]) for other in neighbours[index]]
        nearness = confirmed(eyes[index], swept[index], others)
        return np.where(nearness > 0, nearness, anchors[index])

    for _ in range(ROUNDS):
        list(workers.map(search, [index for index, found in enumerate(measured) if (found > 0).mean() < _AMPLE]))
        measured = list(workers.map(confirm, range(len(eyes))))
    return measured, neighbours


def _eye(view: View, points: np.ndarray, seen: np.ndarray) -> Eye:
    pinhole = Pinhole.of(reduced(view.camera, SIDE))
    size = pinhole.shape[::-1]
    valid = np.ones(pinhole.shape, bool)
    if view.valid is not None:
        valid = cv2.resize(view.valid.astype(np.float32), size, interpolation=cv2.INTER_AREA) > 0.99
    anchors = np.zeros(pinhole.shape, np.float32)
    _, pixels, depths = pinhole.project(points[seen])
    anchors.flat[pixels] = 1 / depths
    return Eye(pinhole, cv2.resize(view.rgb, size, interpolation=cv2.INTER_AREA), valid, anchors, seen)


def _first_guess(known: np.ndarray, distance: float) -> tuple[np.ndarray, float]:
    """A smooth [h, w] nearness through the known ones, and how far from it the truth may lie."""
    if np.count_nonzero(known) < _FEW:
        return np.full_like(known, 1 / distance), 1.5 / distance
    low, middle, high = np.quantile(known[known > 0], [0.02, 0.5, 0.98])
    return cv2.GaussianBlur(_interpolated(known, distance), (0, 0), 3), float(max(high - low, 0.5 * middle))


def _interpolated(known: np.ndarray, distance: float) -> np.ndarray:
    """[h, w] nearness for every pixel. Beyond the known ones it follows their main plane."""
    weights = (known > 0).astype(np.float32)
    if weights.sum() < _FEW:
        return np.where(known > 0, known, np.float32(1 / distance))
    rows, columns = np.indices(known.shape, np.float32)
    pixels = np.dstack([rows, columns, np.ones_like(rows)])
    stride = int(weights.sum()) // 2000 + 1
    design, values = pixels[known > 0][::stride], known[known > 0][::stride]
    middle = np.median(values)
    trust = np.ones_like(values)
    for _ in range(6):
        plane = np.linalg.lstsq(design * trust[:, None], values * trust)[0]
        trust = (1 + ((design @ plane - values) / (0.03 * middle)) ** 2) ** -0.5
    flat = np.clip(pixels @ plane, 0.5 * np.quantile(values, 0.02), 1.5 * np.quantile(values, 0.98))
    return flat * fill_in(known / flat, weights)


def _without_strays(anchors: np.ndarray, neighbours: int = 6) -> np.ndarray:
    """A point at a depth that none of those around it shares is a false match."""
    where = np.argwhere(anchors)
    if len(where) <= neighbours:
        return anchors
    values = anchors[anchors > 0]
    around = values[KDTree(where).query(where, neighbours + 1)[1][:, 1:]]
    kept = anchors.copy()
    kept[anchors > 0] *= (abs(around / values[:, None] - 1) < 0.15).sum(axis=1) >= 2
    return kept


def _meeting_distance(eyes: Sequence[Eye]) -> float:
    """For a model with no points: how far ahead the cameras' axes come closest to each other."""
    centres = np.array([eye.pinhole.centre for eye in eyes], np.float64)
    axes = np.array([eye.pinhole.rotation[2] for eye in eyes], np.float64)
    across = np.eye(3) - axes[:, :, None] * axes[:, None]
    centres -= centres.mean(axis=0)
    meeting = np.linalg.lstsq(across.sum(axis=0), np.einsum("vij,vj->i", across, centres))[0]
    ahead, spread = np.median(((meeting - centres) * axes).sum(axis=1)), np.linalg.norm(centres, axis=1).mean()
    return float(ahead if 0.5 * spread < ahead < 20 * spread else 4 * spread) or 1.0
