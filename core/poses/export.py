"""From the mapper's working model to one that stands alone: real names, full sizes, an upright frame."""

from collections.abc import Sequence

import numpy as np
import pycolmap

from .frame import upright_frame
from .model import centres, points_of, sightings
from .shots import Shot


def export_model(working: pycolmap.Reconstruction, shots: Sequence[Shot]) -> pycolmap.Reconstruction:
    """Only the placed photos, and only their keypoints that see a point."""
    model = pycolmap.Reconstruction()
    tracks: dict[int, list[pycolmap.TrackElement]] = {}
    images = [working.image(image_id) for image_id in sorted(working.reg_image_ids())]
    for image in images:
        shot = shots[image.image_id - 1]
        if not model.exists_camera(image.camera_id):
            model.add_camera_with_trivial_rig(full_size(working.camera(image.camera_id), shot))
        points, xy = sightings(image)
        named = pycolmap.Image(shot.entry.name, xy / shot.scale, image.camera_id, image.image_id)
        model.add_image_with_trivial_frame(named, image.cam_from_world())
        for row, point in enumerate(points.tolist()):
            tracks.setdefault(point, []).append(pycolmap.TrackElement(image.image_id, row))
    for point, track in tracks.items():
        model.add_point3D(working.point3D(point).xyz, pycolmap.Track(track))

    rotations = np.stack([image.cam_from_world().rotation.matrix().T for image in images])
    ups = np.stack([shots[image.image_id - 1].up for image in images])
    model.transform(upright_frame(rotations, ups, centres(images), points_of(model)[1]))
    model.update_point_3d_errors()
    return model


def full_size(camera: pycolmap.Camera, shot: Shot) -> pycolmap.Camera:
    """A SIMPLE_RADIAL camera in working pixels, in those of the stored photo."""
    focal, x, y, distortion = camera.params
    width, height = shot.size
    params = [focal / shot.scale, x / shot.scale, y / shot.scale, distortion]
    return pycolmap.Camera(
        camera_id=camera.camera_id, model=camera.model, width=width, height=height, params=params
    )
