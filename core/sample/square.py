"""A seeded town square in three dimensions, and photos of it whose cameras and depths are exact.

Lengths are in metres. The ground is y = 0 and up is -y; a fountain stands at the origin, the houses
curve round behind it, towards +z, and the photographers stand at -z.
"""

from dataclasses import dataclass
from functools import cache
from itertools import pairwise

import cv2
import numpy as np

from . import surfaces
from .paint import WALLS
from .raycast import Face, Pinhole, cast

UP = np.array([0.0, -1.0, 0.0])
TO_SUN = np.array([-0.5, -0.66, -0.56])
RADIUS, GROUND_SIDE = 11.0, 44.0
STONE, TILES, SLATE = (0.80, 0.74, 0.62), (0.70, 0.34, 0.22), (0.36, 0.42, 0.48)


@dataclass(frozen=True)
class Shot:
    camera: Pinhole
    rgb: np.ndarray  # [h, w, 3] uint8
    depth: np.ndarray  # [h, w] float32: z in the camera's frame, infinite in the sky
    people: np.ndarray  # [h, w] bool


def shoot_square(
    count: int = 8, width: int = 320, height: int = 240, *, people: int = 0, seed: int = 0
) -> list[Shot]:
    """Photos from left to right, each with `people` passers-by of its own.

    The seed draws the square. It and `count` fix the cameras, whatever the size and the crowd.
    """
    rng = np.random.default_rng([seed, count])
    reach = min(1.0, 0.16 * (count - 1))
    cameras = [
        square_camera(along, width, height, rng.uniform(-1, 1, 3))
        for along in np.linspace(-reach, reach, count)
    ]
    return [photograph(camera, people=people, seed=seed) for camera in cameras]


def square_camera(along: float, width: int, height: int, wander: np.ndarray | tuple = (0, 0, 0)) -> Pinhole:
    """A camera on the photographers' arc, which runs from -1 to 1. `wander` [3], in -1..1, leaves it."""
    eye = -(10 + 1.2 * wander[0]) * _outwards(-0.6 * along) + (2.6 + 0.7 * wander[1]) * UP
    target = np.array([1.5 * wander[2], -4.2, 6])
    return Pinhole.looking(eye, target, 0.85 * max(width, height), width, height)


def photograph(camera: Pinhole, *, people: int = 0, seed: int = 0) -> Shot:
    faces, sky = _build_square(seed)
    rng = np.random.default_rng([seed, *np.abs(camera.centre() * 1000).astype(int)])
    hits = cast([*faces, *(_passer_by(rng, camera) for _ in range(people))], sky, camera)
    return Shot(camera, hits.rgb, hits.depth, hits.face >= len(faces))


@cache
def _build_square(seed: int) -> tuple[tuple[Face, ...], np.ndarray]:
    rng = np.random.default_rng(seed)
    faces = _clock_tower(rng) + _fountain(rng)
    for side in (-1, 1):
        angle = 0.15
        while angle < 1.7:
            width = rng.uniform(3.2, 4.8)
            faces += _house(rng, side * (angle + width / RADIUS / 2), width)
            angle += width / RADIUS
        faces += _tree(rng, rng.uniform(6.5, 7.5) * _outwards(side * rng.uniform(0.6, 0.9)))
    return (*faces, _ground(rng, faces)), surfaces.sky(rng)


def _outwards(angle: float) -> np.ndarray:
    return np.array([np.sin(angle), 0, np.cos(angle)])


def _lit(
    corner: np.ndarray,
    across: np.ndarray,
    down: np.ndarray,
    texture: np.ndarray,
    taper: tuple[float, float] = (1, 1),
) -> Face:
    normal = np.cross(down, across)
    light = 0.72 + 0.38 * max(0.0, normal @ TO_SUN / np.linalg.norm(normal))
    return Face(corner, across, down, texture * np.float32(light), taper)


def _house(rng: np.random.Generator, angle: float, width: float) -> list[Face]:
    back, right = _outwards(angle), _outwards(angle + np.pi / 2)
    height, rise, length = rng.uniform(5, 8), rng.uniform(1.6, 2.6), 5.0
    colour = WALLS[rng.integers(len(WALLS))]
    eaves = (RADIUS + rng.uniform(-0.7, 0.3)) * back - width / 2 * right + height * UP
    across, deep, down = width * right, length * back, -height * UP
    roof = surfaces.masonry(rng, 5, 3, TILES if rng.random() < 0.75 else SLATE, course=0.25)
    faces = [
        _lit(eaves, across, down, surfaces.facade(rng, width, height, colour)),
        _lit(eaves + deep, -deep, down, surfaces.plaster(rng, length, height, colour)),
        _lit(eaves + across, deep, down, surfaces.plaster(rng, length, height, colour)),
    ]
    if rng.random() < 0.5:  # the gable faces the square
        ridge, gable = (
            eaves + across / 2 + rise * UP - 0.3 * back,
            surfaces.masonry(rng, width, rise, colour, 0.3),
        )
        return [
            *faces,
            _lit(eaves + rise * UP, across, -rise * UP, gable, (0, 1)),
            _lit(ridge + deep, -deep, 1.1 * (-across / 2 - rise * UP), roof),
            _lit(ridge, deep, 1.1 * (across / 2 - rise * UP), roof),
        ]
    gable = surfaces.plaster(rng, length, rise, colour)
    return [
        *faces,
        _lit(eaves + deep / 2 + rise * UP, across, 1.1 * (-deep / 2 - rise * UP), roof),
        _lit(eaves + deep + rise * UP, -deep, -rise * UP, gable, (0, 1)),
        _lit(eaves + across + rise * UP, deep, -rise * UP, gable, (0, 1)),
    ]


def _drum(
    centre: np.ndarray, sides: int, bottom: tuple[float, float], top: tuple[float, float], texture: np.ndarray
) -> list[Face]:
    """A band round a vertical axis, between two (radius, height) pairs. Each side has its own texels."""
    widest, faces = max(bottom[0], top[0]), []
    for side, part in enumerate(np.array_split(texture, sides, axis=1)):
        angle = 2 * np.pi * side / sides
        out, across = -_outwards(angle), 2 * widest * np.tan(np.pi / sides) * _outwards(angle + np.pi / 2)
        upper, lower = (centre + radius * out + height * UP for radius, height in (top, bottom))
        faces.append(
            _lit(upper - across / 2, across, lower - upper, part, (top[0] / widest, bottom[0] / widest))
        )
    return faces


def _clock_tower(rng: np.random.Generator) -> list[Face]:
    centre = RADIUS * _outwards(0)
    return [
        *_drum(centre, 4, (1.6, 0), (1.6, 7.5), np.tile(surfaces.facade(rng, 3.2, 7.5, WALLS[2]), (1, 4, 1))),
        *_drum(centre, 4, (1.6, 7.5), (1.6, 10.7), np.tile(surfaces.clock(rng, 3.2, STONE), (1, 4, 1))),
        *_drum(centre, 4, (1.9, 10.6), (0, 13.4), surfaces.masonry(rng, 15, 3.4, (0.33, 0.58, 0.52), 0.3)),
    ]


def _fountain(rng: np.random.Generator) -> list[Face]:
    outline = [(1.7, 0), (1.7, 0.6), (1.45, 0.6), (0.3, 0.5), (0.2, 1.4), (0.85, 1.75), (0.15, 1.8), (0, 2.9)]
    faces = []
    for band, (bottom, top) in enumerate(pairwise(outline)):
        size = (6.6 * max(bottom[0], top[0]), float(np.hypot(*np.subtract(top, bottom))))
        water = band in (2, 5)
        texture = (
            surfaces.plaster(rng, *size, (0.25, 0.56, 0.68))
            if water
            else surfaces.masonry(rng, *size, STONE, 0.2)
        )
        faces += _drum(np.zeros(3), 8, bottom, top, texture)
    return faces


def _tree(rng: np.random.Generator, foot: np.ndarray) -> list[Face]:
    faces = _drum(foot, 4, (0.14, 0), (0.1, 1.6), surfaces.plaster(rng, 1, 1.6, (0.34, 0.24, 0.16)))
    outline = [(0.1, 1.4), (1.0, 1.9), (1.25, 2.8), (0.85, 3.8), (0, 4.4)]
    for bottom, top in pairwise(outline):
        faces += _drum(foot, 7, bottom, top, surfaces.foliage(rng, 7, 1))
    return faces


def _ground(rng: np.random.Generator, standing: list[Face]) -> Face:
    paving = surfaces.masonry(rng, GROUND_SIDE, GROUND_SIDE, (0.70, 0.65, 0.58), course=0.45)
    shadow = np.zeros(paving.shape[:2], np.float32)
    for face in standing:
        top, bottom = face.taper
        u, v = np.array([1 - top, 1 + top, 1 + bottom, 1 - bottom]) / 2, np.array([0, 0, 1, 1])
        corners = face.corner + u[:, None] * face.across + v[:, None] * face.down
        x, _, z = (corners - corners[:, 1:2] / TO_SUN[1] * TO_SUN).T / GROUND_SIDE
        cv2.fillConvexPoly(shadow, (np.c_[0.5 + x, 0.5 - z] * len(shadow)).astype(np.int32), [1])
    paving *= 1 - cv2.GaussianBlur(shadow, (0, 0), 2)[..., None] * np.array([0.38, 0.34, 0.26], np.float32)
    across, down = GROUND_SIDE * np.array([[1, 0, 0], [0, 0, -1]])
    return _lit(-(across + down) / 2, across, down, cv2.GaussianBlur(paving, (0, 0), 0.7))


def _passer_by(rng: np.random.Generator, camera: Pinhole) -> Face:
    right = camera.world_to_camera[0, :3]
    distance, height = rng.uniform(5, 11), rng.uniform(1.7, 2.1)
    foot = camera.centre() * (1, 0, 1) + distance * (np.cross(right, -UP) + rng.uniform(-0.5, 0.5) * right)
    foot *= max(1, 2.2 / np.linalg.norm(foot))  # out of the fountain
    texture, outline = surfaces.person(rng)
    return Face(foot + height * UP, height / 3 * right, -height * UP, texture, cutout=outline)
