"""Views as a COLMAP workspace, so that a reconstruction gets exactly what the protocol allows it."""

from collections import defaultdict
from pathlib import Path

import numpy as np
import pycolmap

from ..fit.pinhole import Pinhole
from ..photos.formats import PhotoFormat
from ..photos.photo import Photo
from ..photos.writing import encode_photo
from ..render.files import png_names
from ..scene.views import Capture, View


def encode_view(view: View) -> bytes:
    """A PNG that is transparent where the view is not valid."""
    alpha = None if view.valid is None else np.uint8(255) * view.valid
    return encode_photo(Photo(view.rgb, alpha), PhotoFormat.PNG)


def write_workspace(root: Path, capture: Capture) -> list[str]:
    """Into a scratch folder. Returns each view's name there."""
    names = list(png_names(view.name for view in capture.views).values())
    model, tracks = pycolmap.Reconstruction(), defaultdict(list)
    for number, (name, view, seen) in enumerate(zip(names, capture.views, capture.seen, strict=True), 1):
        (root / "images" / name).parent.mkdir(parents=True, exist_ok=True)
        (root / "images" / name).write_bytes(encode_view(view))
        camera = view.camera
        lens = pycolmap.Camera.create_from_model_name(
            number, "PINHOLE", camera.fx, camera.width, camera.height
        )
        lens.params = [camera.fx, camera.fy, camera.cx, camera.cy]
        model.add_camera_with_trivial_rig(lens)
        pose = pycolmap.Rigid3d(camera.world_to_camera[:3].double().numpy())
        pose.rotation.normalize()
        keypoints = Pinhole.of(camera).locate(capture.points[seen])[0].astype(float) + 0.5
        model.add_image_with_trivial_frame(pycolmap.Image(name, keypoints, number, number), pose)
        for row, point in enumerate(seen.tolist()):
            tracks[point].append(pycolmap.TrackElement(number, row))
    for point, track in tracks.items():
        model.add_point3D(capture.points[point].astype(float), pycolmap.Track(track))
    (root / "sparse/0").mkdir(parents=True)
    model.write_binary(root / "sparse/0")
    return names
