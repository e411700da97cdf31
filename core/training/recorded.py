"""Geometry that a depth camera recorded, as WildRGB-D stores it beside `rgb/`."""

import warnings
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import cv2
import numpy as np
import torch
from pydantic import BaseModel, Field, FiniteFloat, PositiveInt, ValidationError

from ..errors import InputError
from ..photos.reading import read_photo
from ..photos.samples import to_8_bits
from .geometry import Views
from .scenes import Scene

POSES, METADATA = "cam_poses.txt", "metadata"
DEPTH_UNITS = 1000  # in a metre
RIGID_TOLERANCE = 1e-2


class _Metadata(BaseModel):
    K: list[FiniteFloat] = Field(min_length=9, max_length=9)  # column by column
    w: PositiveInt
    h: PositiveInt


@dataclass(frozen=True)
class RecordedGeometry:
    scene: Scene
    side: int
    count: int

    @classmethod
    def of(cls, scene: Scene, side: int) -> "RecordedGeometry":
        geometry = cls(scene, side, len(_read_poses(scene)))
        geometry.views([0])  # so that a scene without its depth maps is refused at once
        return geometry

    def __len__(self) -> int:
        return self.count

    def views(self, indices: Sequence[int]) -> Views:
        poses, square = _read_poses(self.scene), (self.side, self.side)
        names, world_to_camera = zip(*(poses[index] for index in indices), strict=True)
        photos = [read_photo(self.scene.folder / name).rgb for name in names]
        small = [to_8_bits(cv2.resize(photo, square, interpolation=cv2.INTER_AREA)) for photo in photos]
        depths = [
            _read_depth((self.scene.root / "depth" / name).with_suffix(".png"), square) for name in names
        ]
        intrinsics = _read_intrinsics(self.scene.root / METADATA) * self.side
        return Views(
            rgb=torch.from_numpy(np.stack(small)),
            depth=torch.from_numpy(np.stack(depths)),
            world_to_camera=torch.from_numpy(np.stack(world_to_camera)).float(),
            intrinsics=torch.from_numpy(intrinsics).float().repeat(len(names), 1),
        )


def is_recorded(scene: Scene) -> bool:
    return (scene.root / POSES).is_file() and (scene.root / "depth").is_dir()


def _read_poses(scene: Scene) -> list[tuple[str, np.ndarray]]:
    """Each photo that has a pose, in their order, with its [4, 4] `world_to_camera`."""
    path = scene.root / POSES
    expected = "each line should hold a frame's number and the 16 numbers of its camera-to-world matrix"
    try:
        with warnings.catch_warnings(action="ignore"):  # of an empty file, which is refused below
            rows = np.loadtxt(path, ndmin=2, encoding="utf-8-sig")
    except (OSError, ValueError) as error:
        raise InputError(f"{path}: {expected} ({error})") from error
    if rows.shape[1] != 17:
        raise InputError(f"{path}: {expected}")
    matrices = rows[:, 1:].reshape(-1, 4, 4)
    rotations = matrices[:, :3, :3]
    errors = np.abs(rotations @ rotations.swapaxes(1, 2) - np.eye(3)).sum((1, 2))
    errors += np.abs(matrices[:, 3] - (0, 0, 0, 1)).sum(1)
    rigid = np.isfinite(rows).all(1) & (errors < RIGID_TOLERANCE)  # a tracker that got lost writes NaN
    pose_of = dict(zip(rows[rigid, 0], np.linalg.inv(matrices[rigid]), strict=True))
    numbers = {name: int(stem) for name in scene.photos if (stem := Path(name).stem).isdecimal()}
    poses = [(name, pose_of[number]) for name, number in numbers.items() if number in pose_of]
    if len(poses) < 2:
        raise InputError(f"{path}: has a rigid pose for fewer than 2 of the photos in {scene.folder}")
    return poses


def _read_intrinsics(path: Path) -> np.ndarray:
    """fx, fy, cx and cy, as shares of the photo's sides."""
    try:
        metadata = _Metadata.model_validate_json(path.read_text("utf-8-sig", errors="replace"))
    except OSError as error:
        raise InputError(f"{path}: {error.strerror}") from error
    except ValidationError as error:
        raise InputError(f"{path}: should be JSON with w, h and the 9 numbers of K") from error
    fx, _, below_cx, _, fy, below_cy, cx, cy, _ = metadata.K
    if min(fx, fy) <= 0 or below_cx or below_cy:
        raise InputError(f"{path}: K should be a camera matrix, column by column")
    # The makers' loader puts pixel centres at whole numbers.
    return np.array([fx, fy, cx + 0.5, cy + 0.5]) / np.tile([metadata.w, metadata.h], 2)


def _read_depth(path: Path, size: tuple[int, int]) -> np.ndarray:
    """Sampled, since an average across an edge or a hole is no surface's depth."""
    levels = read_photo(path).rgb[..., 0]
    if levels.dtype != np.uint16:
        raise InputError(f"{path}: a depth map should have 16 bits, in millimetres")
    return cv2.resize(levels, size, interpolation=cv2.INTER_NEAREST_EXACT).astype(np.float32) / DEPTH_UNITS
