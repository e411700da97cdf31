"""What the photos alone say of the scene's shape: a depth for every pixel, and where the sky is."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import cv2
import numpy as np

from ..scene.layout import up_direction
from ..scene.views import Capture, View
from ..workers import Workers
from .filling import fill_in
from .floor import find_floor
from .measuring import interpolated, measure
from .pinhole import Pinhole, reduced
from .sky import find_sky
from .stereo import Eye

SIDE = 256  # of the depth maps
_FAR = 5  # in scene sizes; what stereo finds beyond may be a cloud
_ANKLES = 0.3  # of a camera's height above the floor: a lower surface is ground
_LEAST_SKY = 0.04  # of the picture, in three views out of ten
_PLAIN = 21  # pixels: the median filter that removes detail
_SKY_DISTANCE = 30  # in scene sizes: too far for parallax, yet inside viewers' far planes


@dataclass(frozen=True)
class DepthMap:
    pinhole: Pinhole
    rgb: np.ndarray  # [h, w, 3] uint8
    plain: np.ndarray  # the same without its detail
    elevations: np.ndarray  # [h, w] float32: the sine of each pixel's angle above the horizon
    valid: np.ndarray  # [h, w] bool, as are the last three
    depth: np.ndarray  # [h, w] float32; interpolated where it is not measured
    measured: np.ndarray
    sky: np.ndarray
    ground: np.ndarray  # found outdoors only

    @cached_property
    def soil(self) -> np.ndarray | None:
        """[3]: the ground's usual colour."""
        return np.median(self.rgb[self.ground], axis=0) if self.ground.any() else None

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
    views = capture.views
    up = up_direction([view.camera for view in views], [view.orientation for view in views])
    up = up.astype(np.float32)
    sky_distance = _SKY_DISTANCE * size

    measured, neighbours = measure(eyes, distance, workers)
    floor = find_floor(capture.points, centres, up, distance)
    elevations = [eye.pinhole.elevations(up) for eye in eyes]

    def sky_of(index: int) -> np.ndarray:
        eye = eyes[index]
        return find_sky(eye.rgb, eye.valid, elevations[index], measured[index] > 1 / (_FAR * size))

    skies = list(workers.map(sky_of, range(len(eyes))))
    # In a room, a white wall passes for sky in a view or two.
    outdoors = bool(np.quantile([sky.mean() for sky in skies], 0.7) > _LEAST_SKY)

    def complete(index: int) -> DepthMap:
        eye, sky = eyes[index], skies[index] & outdoors
        known = (measured[index] > 0) & ~sky
        nearness = interpolated(measured[index] * known, distance)
        ground = np.zeros_like(sky)
        if floor:
            on_floor = floor.nearness(eye.pinhole.centre, eye.pinhole.rays())
            nearness = np.where(known, nearness, np.maximum(nearness, on_floor))
            ground = (on_floor > (1 - _ANKLES) * nearness) & eye.valid & outdoors
        depth = 1 / np.maximum(nearness, 2 / sky_distance)
        plain = cv2.medianBlur(eye.rgb, _PLAIN)
        return DepthMap(eye.pinhole, eye.rgb, plain, elevations[index], eye.valid, depth, known, sky, ground)

    maps = tuple(workers.map(complete, range(len(eyes))))
    return Survey(maps, tuple(neighbours), distance, sky_distance, up, outdoors)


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


def _meeting_distance(eyes: Sequence[Eye]) -> float:
    """For a model with no points: how far ahead the cameras' axes come closest to each other."""
    centres = np.array([eye.pinhole.centre for eye in eyes], np.float64)
    axes = np.array([eye.pinhole.rotation[2] for eye in eyes], np.float64)
    across = np.eye(3) - axes[:, :, None] * axes[:, None]
    centres -= centres.mean(axis=0)
    meeting = np.linalg.lstsq(across.sum(axis=0), np.einsum("vij,vj->i", across, centres))[0]
    ahead, spread = (
        np.median(((meeting - centres) * axes).sum(axis=1)),
        np.linalg.norm(centres, axis=1).mean(),
    )
    return float(ahead if 0.5 * spread < ahead < 20 * spread else 4 * spread) or 1.0
