"""The correspondences that a workspace's largest model already holds."""

from collections.abc import Mapping, Sequence

import numpy as np
import pycolmap

from ..collection.pairing import same_shape
from ..collection.walking import portable_name
from ..matching.tracks import Tracks
from ..wording import count, first_few
from .model import read_model
from .workspace import Workspace


def read_tracks(
    workspace: Workspace, names: Sequence[str], sizes: Sequence[tuple[int, int]]
) -> tuple[Tracks | None, list[str]]:
    """Tracks over the photos called `names`, of these widths and heights, and notes for the user."""
    index_of = {portable_name(name): index for index, name in enumerate(names)}
    models = {folder: read_model(workspace.root / folder) for folder in workspace.models}
    if not models:
        return None, []
    known = {folder: _known_images(model, index_of) for folder, model in models.items()}
    folder = max(known, key=lambda folder: len(known[folder]))
    where, images, notes = workspace.root / folder, known[folder], []
    if len(models) > 1:
        notes.append(f"{where}: used, as the largest of {len(models)} models ({count(len(images), 'photo')})")
    all_names = sorted(image.name for image in models[folder].images.values())
    if absent := [name for name in all_names if not _exists(workspace, name, index_of)]:
        notes.append(f"{where}: names photos that are not in images/ ({first_few(absent)})")
    if (workspace.root / folder / "images.txt").exists() and any(" " in name for name in all_names):
        notes.append(
            f"{where}: names hold spaces, which COLMAP misreads in a text model; prefer a binary one"
        )
    misfits = [i for i, im in images.items() if not same_shape(sizes[i], _camera_size(im))]
    if misfits:
        listed = first_few([names[index] for index in misfits])
        notes.append(f"{where}: ignored for photos of another shape than their camera ({listed})")
    return image_tracks({index: image for index, image in images.items() if index not in misfits}), notes


def _known_images(model: pycolmap.Reconstruction, index_of: Mapping[str, int]) -> dict[int, pycolmap.Image]:
    by_name = {portable_name(image.name): image for image in model.images.values()}
    return {index: by_name[name] for name, index in index_of.items() if name in by_name}


def _exists(workspace: Workspace, name: str, index_of: Mapping[str, int]) -> bool:
    return portable_name(name) in index_of or (workspace.root / "images" / name).exists()


def _camera_size(image: pycolmap.Image) -> tuple[int, int]:
    assert image.camera is not None  # reading a model links every image to its camera
    return image.camera.width, image.camera.height


def image_tracks(images: Mapping[int, pycolmap.Image]) -> Tracks | None:
    """The points that these images see, by photo index; None if they see none."""
    photos, points, positions = [], [], []
    for index, image in images.items():
        seen = image.get_observation_points2D()
        photos.append(np.full(len(seen), index))
        points.append(np.array([observation.point3D_id for observation in seen], np.uint64))
        xy = np.array([observation.xy for observation in seen]).reshape(-1, 2)
        positions.append(xy / _camera_size(image))
    if not any(map(len, photos)):
        return None
    _, point = np.unique(np.concatenate(points), return_inverse=True)
    xy = np.concatenate(positions).astype(np.float32)
    inside = ((xy >= 0) & (xy <= 1)).all(axis=1)
    return Tracks(photo=np.concatenate(photos)[inside], point=point[inside], xy=xy[inside])
