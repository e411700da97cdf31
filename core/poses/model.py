"""A COLMAP model of some photos, and the arrays that it holds."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np
import pycolmap

from ..collection.finding import Failure
from ..collection.walking import portable_name
from ..colmap.tracks import image_tracks
from ..matching.tracks import Tracks


@dataclass(frozen=True)
class Poses:
    model: pycolmap.Reconstruction
    left_out: tuple[Failure, ...] = ()  # the photos that have no pose, each with its reason
    notes: tuple[str, ...] = ()  # what else the user should know, a line each


def posed_images(model: pycolmap.Reconstruction, names: Sequence[str]) -> dict[int, pycolmap.Image]:
    """The model's image for each index into `names` that has one."""
    by_name = {portable_name(image.name): image for image in model.images.values() if image.has_pose}
    found = {index: by_name.get(portable_name(name)) for index, name in enumerate(names)}
    return {index: image for index, image in found.items() if image is not None}


def camera_of(image: pycolmap.Image) -> pycolmap.Camera:
    assert image.camera is not None  # a model links every image to its camera
    return image.camera


def centres(images: Iterable[pycolmap.Image]) -> np.ndarray:
    """[V, 3] float64."""
    return np.array([image.projection_center() for image in images]).reshape(-1, 3)


def points_of(model: pycolmap.Reconstruction) -> tuple[np.ndarray, np.ndarray]:
    """The finite points' ids, [P] uint64 in rising order, and their positions, [P, 3] float64."""
    ids = sorted(model.point3D_ids())
    xyz = np.array([model.point3D(point).xyz for point in ids]).reshape(-1, 3)
    finite = np.isfinite(xyz).all(axis=1)
    return np.array(ids, np.uint64)[finite], xyz[finite]


def sightings(image: pycolmap.Image) -> tuple[np.ndarray, np.ndarray]:
    """The ids of the points that an image sees, [M] uint64, and where, [M, 2] in its camera's pixels."""
    seen = image.get_observation_points2D()
    ids = np.array([sighting.point3D_id for sighting in seen], np.uint64)
    return ids, np.array([sighting.xy for sighting in seen]).reshape(-1, 2)


def model_tracks(model: pycolmap.Reconstruction, names: Sequence[str]) -> Tracks | None:
    """The model's correspondences among the photos called `names`, so that nothing is matched twice."""
    return image_tracks(posed_images(model, names))
