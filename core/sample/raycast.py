"""A ray caster for flat, textured faces under a sky. The world's y points down, like a camera's."""

from collections.abc import Sequence
from dataclasses import dataclass

import cv2
import numpy as np

SAMPLES = 2  # rays along each side of a pixel


@dataclass(frozen=True)
class Face:
    """The rectangle `corner + u * across + v * down`, for u and v in 0..1."""

    corner: np.ndarray  # [3]
    across: np.ndarray  # [3]
    down: np.ndarray  # [3]
    texture: np.ndarray  # [h, w, 3] float32 in 0..1, already lit
    taper: tuple[float, float] = (1, 1)  # the share of the width that is there, at the top and the bottom
    cutout: np.ndarray | None = None  # [h, w] uint8, 0 where the face is not there


@dataclass(frozen=True)
class Pinhole:
    world_to_camera: np.ndarray  # [4, 4]
    focal: float
    width: int
    height: int

    @classmethod
    def looking(cls, eye: np.ndarray, target: np.ndarray, focal: float, width: int, height: int) -> "Pinhole":
        forward = (target - eye) / np.linalg.norm(target - eye)
        right = np.cross((0, 1, 0), forward)
        right /= np.linalg.norm(right)
        world_to_camera = np.eye(4)
        world_to_camera[:3, :3] = right, np.cross(forward, right), forward
        world_to_camera[:3, 3] = -world_to_camera[:3, :3] @ eye
        return cls(world_to_camera, focal, width, height)

    def intrinsics(self) -> np.ndarray:
        """[3, 3], with pixel centres at +0.5."""
        return np.array([[self.focal, 0, self.width / 2], [0, self.focal, self.height / 2], [0, 0, 1]])

    def centre(self) -> np.ndarray:
        """[3], in the world."""
        return -self.world_to_camera[:3, :3].T @ self.world_to_camera[:3, 3]


@dataclass(frozen=True)
class Hits:
    rgb: np.ndarray  # [h, w, 3] uint8
    depth: np.ndarray  # [h, w] float32: z in the camera's frame; infinite in the sky and at its edge
    face: np.ndarray  # [h, w] int: the last-listed face that shows in the pixel, or -1


def cast(faces: Sequence[Face], sky: np.ndarray, camera: Pinhole) -> Hits:
    """`sky` is [h, w, 3] float32: all the way round, from the zenith to the horizon."""
    height, width = camera.height * SAMPLES, camera.width * SAMPLES
    projection = np.diag([SAMPLES, SAMPLES, 1]) @ camera.intrinsics() @ camera.world_to_camera[:3]
    rgb = _sky_colours(sky, np.linalg.inv(projection[:, :3]), width, height)
    nearness, shown = np.zeros((height, width), np.float32), np.full((height, width), -1, np.int16)
    for index, face in enumerate(faces):
        to_image = projection @ np.c_[[*face.across, 0], [*face.down, 0], [*face.corner, 1]]
        window = _window(to_image, width, height)
        if nearness[window].size == 0 or abs(np.linalg.det(to_image)) < 1e-6:
            continue
        u, v, near = _transform_pixels(np.linalg.inv(to_image), window)
        with np.errstate(divide="ignore", invalid="ignore"):
            u, v = u / near, v / near
        top, bottom = face.taper
        hit = (near > nearness[window]) & (v >= 0) & (v <= 1) & (abs(2 * u - 1) <= top + (bottom - top) * v)
        if face.cutout is not None:
            hit &= _look_up(face.cutout, u, v) > 127
        cv2.copyTo(_look_up(face.texture, u, v), hit.view(np.uint8), rgb[window])
        nearness[window][hit], shown[window][hit] = near[hit], index

    size = (camera.width, camera.height)
    blocks = shown.reshape(camera.height, SAMPLES, camera.width, SAMPLES)
    depth = 1 / np.maximum(cv2.resize(nearness, size, interpolation=cv2.INTER_AREA), 1e-9)
    depth[blocks.min(axis=(1, 3)) < 0] = np.inf
    pixels = cv2.resize(cv2.GaussianBlur(rgb, (0, 0), 0.3 * SAMPLES), size, interpolation=cv2.INTER_AREA)
    return Hits(np.rint(pixels.clip(0, 1) * 255).astype(np.uint8), depth, blocks.max(axis=(1, 3)))


def _window(to_image: np.ndarray, width: int, height: int) -> tuple[slice, slice]:
    """The rows and columns that a face may cover."""
    corners = to_image @ np.array([[0, 1, 1, 0], [0, 0, 1, 1], [1, 1, 1, 1]])
    if (corners[2] <= 0).any():
        return (slice(0, height), slice(0, width)) if (corners[2] > 0).any() else (slice(0, 0), slice(0, 0))
    xy = corners[:2] / corners[2]
    (left, top), (right, bottom) = np.clip([xy.min(1), xy.max(1) + 1], 0, (width, height)).astype(int)
    return slice(top, bottom), slice(left, right)


def _transform_pixels(matrix: np.ndarray, window: tuple[slice, slice]) -> list[np.ndarray]:
    """The three [h, w] rows of `matrix @ (x, y, 1)` at the window's pixel centres."""
    y, x = (np.arange(side.start, side.stop, dtype=np.float32) + 0.5 for side in window)
    return [a * x + (b * y[:, None] + c) for a, b, c in matrix.astype(np.float32)]


def _look_up(texture: np.ndarray, u: np.ndarray, v: np.ndarray) -> np.ndarray:
    x, y = u * texture.shape[1] - 0.5, v * texture.shape[0] - 0.5
    return cv2.remap(texture, x, y, cv2.INTER_LINEAR, borderMode=cv2.BORDER_REPLICATE)


def _sky_colours(sky: np.ndarray, pixel_to_ray: np.ndarray, width: int, height: int) -> np.ndarray:
    x, y, z = _transform_pixels(pixel_to_ray, (slice(0, height), slice(0, width)))
    return _look_up(sky, np.arctan2(x, z) / (2 * np.pi) + 0.5, np.arctan2(np.hypot(x, z), -y) / (np.pi / 2))
