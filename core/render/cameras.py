"""The cameras of a COLMAP model, in a scene's frame."""

from pathlib import Path

import numpy as np
import pycolmap
import torch

from ...kernels.rasterize.inputs import Camera
from ..collection.walking import natural_key, portable_name
from ..colmap.model import read_model
from ..colmap.workspace import MODEL_FILES
from ..errors import InputError
from ..scene.remarks import Triple
from ..wording import count
from .drawing import Viewpoint


def find_model(path: Path) -> tuple[Path, pycolmap.Reconstruction, list[str]]:
    """A model's folder, the model and notes. `path` is that, one of its files, `sparse/` or a workspace."""
    if not path.exists():
        raise InputError(f"{path}: no such folder (--cameras)")
    if path.is_file() and path.name in MODEL_FILES:
        path = path.parent
    for places in ([path], [path / "sparse"], sorted(path.glob("sparse/*")), sorted(path.glob("[0-9]*"))):
        folders = [place for place in places if any((place / name).is_file() for name in MODEL_FILES)]
        if models := {folder: read_model(folder) for folder in folders}:
            folder = max(models, key=lambda folder: models[folder].num_reg_images())
            size = count(models[folder].num_reg_images(), "image")
            choice = f"{folder}: used, as the largest of {len(models)} models ({size})"
            return folder, models[folder], [choice] if len(models) > 1 else []
    raise InputError(f"{path}: holds no COLMAP model (cameras, images and points3D, as .bin or .txt)")


def viewpoints_of(model: pycolmap.Reconstruction, folder: Path, shift: Triple) -> dict[str, Viewpoint]:
    """By the images' names, in natural order. `folder` is for messages.

    A shifted scene lies near the origin. So do the cameras of its own `sparse/0`, which must not move again.
    """
    images = {portable_name(image.name): image for image in model.images.values() if image.has_pose}
    if not images:
        raise InputError(f"{folder}: the COLMAP model has no image with a pose")
    if len(images) < model.num_reg_images():
        raise InputError(f"{folder}: the COLMAP model has two images of the same name")
    middle = np.median([image.projection_center() for image in images.values()], axis=0)
    move = np.array(shift) if np.linalg.norm(middle - shift) < np.linalg.norm(middle) else np.zeros(3)
    return {name: _viewpoint(images[name], move, folder) for name in sorted(images, key=natural_key)}


def _viewpoint(image: pycolmap.Image, shift: np.ndarray, folder: Path) -> Viewpoint:
    lens = image.camera
    assert lens is not None  # reading a model links every image to its camera
    if lens.is_spherical():
        intrinsics = lens.width / (2 * np.pi), lens.width / (2 * np.pi), lens.width / 2, lens.height / 2
    else:
        intrinsics = lens.focal_length_x, lens.focal_length_y, lens.principal_point_x, lens.principal_point_y
    rigid = image.cam_from_world()
    length = np.linalg.norm(rigid.rotation.quat)
    numbers = np.r_[lens.params, rigid.translation, length]
    if not np.isfinite(numbers).all() or np.min([*intrinsics[:2], lens.width, lens.height, length]) <= 0:
        raise InputError(f"{folder}: the camera of {image.name} has an impossible pose, size or focal length")
    pose = np.eye(4)
    pose[:3, :3] = pycolmap.Rotation3d(rigid.rotation.quat / length).matrix()
    pose[:3, 3] = rigid.translation + pose[:3, :3] @ shift
    camera = Camera(torch.from_numpy(pose).float(), *intrinsics, lens.width, lens.height)
    is_pinhole = lens.is_perspective_pinhole() and lens.is_undistorted()
    return Viewpoint(camera, None if is_pinhole else pycolmap.Camera(lens.todict()))
