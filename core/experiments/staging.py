"""Views as a COLMAP workspace, so that a reconstruction gets exactly what the protocol allows it."""

from collections import defaultdict
from pathlib import Path

import numpy as np
import pycolmap

from ..colmap.model import encode_model
from ..fit.pinhole import Pinhole
from ..output.atomic import write_atomically
from ..photos.formats import PhotoFormat
from ..photos.photo import Photo
from ..photos.writing import encode_photo
from ..render.files import png_names
from ..scene.sparse import pinhole_model
from ..scene.views import Capture, View


def encode_view(view: View) -> bytes:
    """A PNG that is transparent where the view is not valid."""
    alpha = None if view.valid is None else np.uint8(255) * view.valid
    return encode_photo(Photo(view.rgb, alpha), PhotoFormat.PNG)


def write_workspace(root: Path, capture: Capture) -> list[str]:
    """Into a scratch folder. Returns each view's name there."""
    names = list(png_names(view.name for view in capture.views).values())
    model = pinhole_model({name: view.camera for name, view in zip(names, capture.views, strict=True)})
    tracks = defaultdict(list)
    for number, (name, view, seen) in enumerate(zip(names, capture.views, capture.seen, strict=True), 1):
        write_atomically(root / "images" / name, encode_view(view))
        keypoints = Pinhole.of(view.camera).locate(capture.points[seen].T)[0].T.astype(float) + 0.5
        model.image(number).points2D = pycolmap.Point2DList([pycolmap.Point2D(xy) for xy in keypoints])
        for row, point in enumerate(seen.tolist()):
            tracks[point].append(pycolmap.TrackElement(number, row))
    for point, track in tracks.items():
        model.add_point3D(capture.points[point].astype(float), pycolmap.Track(track))
    for name, content in encode_model(model).items():
        write_atomically(root / "sparse/0" / name, content)
    return names
