"""Finding where in a scene a photo was taken, by matching it with pictures of the scene."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from ...kernels.rasterize.inputs import Camera, Splats
from ..matching.features import Features, detect_features
from ..matching.matches import MIN_MATCHES, match_features
from ..photos.thumbnail import Thumbnail
from ..render.drawing import draw
from ..workers import Workers
from .resection import resect

WORKING_SIDE = 512  # of the photo, and of the pictures that it is compared with
_CONVINCING = 40  # inliers that end the search
_BATCH = 2  # views tried before each look at the result; fixed, so that threads do not change it
_REFINEMENTS = 2


@dataclass(frozen=True)
class Location:
    camera: Camera  # at the thumbnail's size
    inliers: int


def locate(splats: Splats, photo: Thumbnail, views: Sequence[Camera], workers: Workers) -> Location | None:
    """Tries `views` in order, until one matches well. None if the photo seems not to show the scene."""
    features = detect_features(photo)
    size = photo.rgb.shape[1], photo.rgb.shape[0]
    best = None
    for start in range(0, len(views), _BATCH):
        batch = [at_working_size(view) for view in views[start : start + _BATCH]]
        found = workers.map(lambda view: _from_view(splats, features, size, view), batch)
        best = max(filter(None, [best, *found]), key=lambda location: location.inliers, default=None)
        if best and best.inliers >= _CONVINCING:
            break
    for _ in range(_REFINEMENTS if best else 0):  # from the photo's own place, far more keypoints match
        assert best is not None
        closer = _from_view(splats, features, size, _with_margin(best.camera))
        if closer is None or closer.inliers <= 1.1 * best.inliers:
            break
        best = closer
    return best


def locate_crop(splats: Splats, photo: Thumbnail, whole: Camera) -> Location | None:
    """For a photo that is a part, anywhere and at any size, of what `whole` saw."""
    size = photo.rgb.shape[1], photo.rgb.shape[0]
    return _from_view(splats, detect_features(photo), size, at_working_size(whole), keep_pose=True)


def at_working_size(camera: Camera, side: int = WORKING_SIDE) -> Camera:
    scale = min(1.0, side / max(camera.width, camera.height))
    return camera.resized(max(1, round(camera.width * scale)), max(1, round(camera.height * scale)))


def _with_margin(camera: Camera, margin: int = 16) -> Camera:
    width, height = camera.width + 2 * margin, camera.height + 2 * margin
    return replace(camera, cx=camera.cx + margin, cy=camera.cy + margin, width=width, height=height)


def _from_view(
    splats: Splats, features: Features, size: tuple[int, int], view: Camera, keep_pose: bool = False
) -> Location | None:
    picture = draw(splats, view)
    matches = match_features(features, detect_features(Thumbnail(picture.rgb8())))
    if matches is None:
        return None
    columns, rows = np.minimum(matches.second_xy.astype(int), (view.width - 1, view.height - 1)).T
    depth = picture.depth()[rows, columns]
    matches, depth = matches.select(depth > 0), depth[depth > 0]
    if len(matches) < MIN_MATCHES:
        return None
    rays = np.c_[(matches.second_xy - (view.cx, view.cy)) / (view.fx, view.fy), np.ones(len(matches))]
    pose = view.world_to_camera.double().numpy()
    points = (rays * depth[:, None] - pose[:3, 3]) @ pose[:3, :3]
    camera, inliers = resect(matches.first_xy.astype(np.float64), points, view, size, keep_pose=keep_pose)
    return Location(camera, int(inliers.sum())) if inliers.sum() >= MIN_MATCHES else None
