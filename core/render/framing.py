"""Views for a PLY that comes with none: round a thing, or to and fro before a wall."""

from dataclasses import replace

import numpy as np
import torch

from ...kernels.rasterize.inputs import Camera
from ..scene.layout import poses_of, upright_turns, viewing_distance

_UP = np.array([0.0, -1.0, 0.0])  # COLMAP's frames are about so, and viewers assume it
_TO_Z_UP = np.array([[1.0, 0, 0], [0, 0, 1], [0, -1, 0]])
_WIDTH, _HEIGHT, _FOCAL = 640, 480, 560.0
_STAND_BACK = 2.5  # radii
_ORBIT = np.radians(np.arange(0, 360, 20))
_SWAY = np.radians(np.arange(0, 360, 45))
_ORBIT_ELEVATION, _SWAY_ANGLE = np.radians(20), np.radians(15)
_FLAT = 0.45  # a subject's thinnest extent over its next, below which it is a wall or a landscape


def framing_views(points: np.ndarray, *, z_up: bool = False) -> list[Camera]:
    """Cameras that look at the [P, 3] points, from where their photos were probably taken.

    COLMAP puts the origin among the cameras. If it lies to one side of the subject, so did they.
    """
    if z_up:
        from ..scene.moving import Move  # imports SciPy, which is slow

        return [*map(Move(rotation=_TO_Z_UP).camera, framing_views(points @ _TO_Z_UP))]
    centre = np.median(points, axis=0)
    distances = np.linalg.norm(points - centre, axis=1)
    radius = float(np.quantile(distances, 0.8)) or 1.0
    core = (points - centre)[distances <= radius]
    variances, axes = np.linalg.eigh(core.T @ core)
    flat = variances[0] < _FLAT**2 * variances[1]
    normal = axes[:, 0]
    is_ground = flat and abs(normal @ _UP) > np.sqrt(0.5)
    up = normal * np.sign(normal @ _UP) if is_ground else _UP

    beside = np.linalg.norm(np.cross(centre, up)) / radius
    if 0.75 < beside < 20:
        eyes = _sway(-centre, up)
    elif flat and not is_ground:
        eyes = _sway(_STAND_BACK * radius * normal * (-1 if normal[2] > 0 else 1), up)
    else:
        eyes = _STAND_BACK * radius * _orbit(up)
    return [_looking(centre + eye, centre, up) for eye in eyes]


def views_about(home: Camera, points: np.ndarray, up: np.ndarray | None) -> list[Camera]:
    """`home`, and then cameras that sway about it and look at its share of the [P, 3] points."""
    rotations, (eye,) = poses_of([home])
    _, down, forward = upright_turns(rotations, up)[0] @ rotations[0]
    target = eye + viewing_distance(points, eye[None]) * forward
    up = -down if up is None or abs(_unit(up) @ forward) > 0.95 else _unit(up)
    upright = abs(down @ rotations[0, 1]) > 0.5
    width, height = (home.width, home.height) if upright else (home.height, home.width)
    lens = Camera(home.world_to_camera, home.fx, home.fx, width / 2, height / 2, width, height)
    poses = [_looking(target + offset, target, up).world_to_camera for offset in _sway(eye - target, up)[1:]]
    return [home, *(replace(lens, world_to_camera=pose) for pose in poses)]


def _orbit(up: np.ndarray) -> np.ndarray:
    """[N, 3] unit vectors, starting on the side of -z."""
    right = _unit(np.cross([0, 0, 1], up))
    level = np.cos(_ORBIT)[:, None] * np.cross(right, up) + np.sin(_ORBIT)[:, None] * right
    return np.cos(_ORBIT_ELEVATION) * level + np.sin(_ORBIT_ELEVATION) * up


def _sway(home: np.ndarray, up: np.ndarray) -> np.ndarray:
    """[N, 3]: a low ellipse that starts at `home` and rises above it."""
    reach = np.linalg.norm(home) * np.tan(_SWAY_ANGLE)
    right = _unit(np.cross(up, home))
    return home + reach * (np.sin(_SWAY)[:, None] * right + 0.15 * (1 - np.cos(_SWAY))[:, None] * up)


def _looking(eye: np.ndarray, target: np.ndarray, up: np.ndarray) -> Camera:
    forward = _unit(target - eye)
    right = _unit(np.cross(forward, up))
    pose = np.eye(4)
    pose[:3, :3] = right, np.cross(forward, right), forward
    pose[:3, 3] = -pose[:3, :3] @ eye
    return Camera(torch.from_numpy(pose).float(), _FOCAL, _FOCAL, _WIDTH / 2, _HEIGHT / 2, _WIDTH, _HEIGHT)


def _unit(vector: np.ndarray) -> np.ndarray:
    return vector / np.linalg.norm(vector)
