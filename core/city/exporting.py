"""A scene as tourists would have photographed it: a COLMAP workspace, with the truth beside it."""

import json
from collections.abc import Iterator

import numpy as np
import pycolmap

from ..colmap.model import encode_model
from .dataset import CityScene, encode_depth, encode_mask, encode_picture
from .tracks import Sight, find_tracks


class Workspace:
    def __init__(self, scene: CityScene, seed: int) -> None:
        self.scene = scene
        self.names = [f"{view:03}.png" for view in range(scene.views)]
        self.lights = (np.random.default_rng(seed).permutation(scene.views) % scene.lights).tolist()
        self.photos = [scene.with_transients(view, light) for view, light in enumerate(self.lights)]
        self.sights = [Sight.of(scene, view) for view in range(scene.views)]
        self.tracks = find_tracks(self.sights, self.photos)
        self.reference = int(self.tracks.seen.sum(0).argmax())

    def files(self) -> Iterator[tuple[str, bytes]]:
        """Relative paths and their content. The masks lie where `reconstruct` does not look for them."""
        for view, (name, sight) in enumerate(zip(self.names, self.sights, strict=True)):
            yield f"images/{name}", encode_picture(self.photos[view])
            yield f"truth/clean/{name}", encode_picture(self.scene.clean(view, self.lights[self.reference]))
            yield f"truth/masks/{name}.png", encode_mask(sight.covered)
            yield f"truth/depths/{view:03}.npy", encode_depth(sight.depth)
        for name, content in encode_model(self._model()).items():
            yield f"sparse/0/{name}", content
        truth = {
            "format": "chroma3d-city-truth",
            "version": 1,
            "reference": self.names[self.reference],
            "lights": dict(zip(self.names, self.lights, strict=True)),
        }
        yield "truth/truth.json", json.dumps(truth, indent=1).encode() + b"\n"

    def _model(self) -> pycolmap.Reconstruction:
        model, size, tracks = pycolmap.Reconstruction(), self.scene.size, self.tracks
        for view, sight in enumerate(self.sights):
            lens = [sight.focal, sight.focal, size / 2, size / 2]
            model.add_camera_with_trivial_rig(
                pycolmap.Camera(model="PINHOLE", width=size, height=size, params=lens, camera_id=view + 1)
            )
            keypoints = sight.project(tracks.points[tracks.seen[:, view]])[0]
            image = pycolmap.Image(self.names[view], keypoints, camera_id=view + 1, image_id=view + 1)
            model.add_image_with_trivial_frame(image, pycolmap.Rigid3d(sight.world_to_camera))
        keypoint_of = tracks.seen.cumsum(0) - 1
        for point, colour, seen, indices in zip(
            tracks.points, tracks.colours, tracks.seen, keypoint_of, strict=True
        ):
            elements = [pycolmap.TrackElement(view + 1, indices[view]) for view in np.flatnonzero(seen)]
            model.add_point3D(point, pycolmap.Track(elements), colour)
        model.update_point_3d_errors()
        return model
