"""Weak poses that may be mirrored: from afar, a flat wall looks the same from its left as from its right."""

from copy import copy

import numpy as np
import pycolmap

from .mapping import MOST_MATCHES, Mapper
from .model import camera_of, sightings

TRIES = 3  # each adjusts the whole model
MIN_ANCHORS = 4  # points


def correct_mirrored(mapper: Mapper, model: pycolmap.Reconstruction) -> pycolmap.Reconstruction:
    """Try the least sure photos from the other side, and keep what explains more of their matches."""
    for index in mapper.agreement(model).explaining_less_than(MOST_MATCHES)[:TRIES]:
        if mirrored := _mirror(model, index + 1):
            rival = mapper.extend(mirrored)
            before, after = (mapper.agreement(one).explained[index].sum() for one in (model, rival))
            if after > before and rival.num_reg_images() >= model.num_reg_images():
                model = rival
    return model


def _mirror(model: pycolmap.Reconstruction, image_id: int) -> pycolmap.Reconstruction | None:
    """A copy in which the image has the other pose that fits its points' plane, and no sightings."""
    if image_id not in model.reg_image_ids():
        return None
    model = copy(model)
    image = model.image(image_id)
    ids, xy = sightings(image)
    points = [model.point3D(point) for point in ids]
    anchors = np.array([point.track.length() > 2 for point in points])  # other photos fix them
    if anchors.sum() < MIN_ANCHORS:
        return None
    xy, xyz = xy[anchors], np.array([point.xyz for point in points])[anchors]

    seen = image.cam_from_world() * xyz
    middle = seen.mean(axis=0)
    normal = np.linalg.svd(seen - middle, full_matrices=False)[2][2]
    turn = _reflection(middle) @ _reflection(normal)
    pose = pycolmap.Rigid3d(pycolmap.Rotation3d(turn), middle - turn @ middle) * image.cam_from_world()
    found = pycolmap.refine_absolute_pose(pose, xy, xyz, np.ones(len(xy), bool), copy(camera_of(image)))
    if not found:
        return None
    model.frame(image.frame_id).rig_from_world = found["cam_from_world"]
    for row in image.get_observation_point2D_idxs():
        if image.points2D[row].has_point3D():  # it may have gone with its track
            model.delete_observation(image_id, row)
    return model


def _reflection(direction: np.ndarray) -> np.ndarray:
    """[3, 3]."""
    return np.eye(3) - 2 * np.outer(direction, direction) / (direction @ direction)
