"""Finding where in a scene a photo was taken, by matching it with pictures of the scene."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from ...kernels.rasterize.inputs import Camera, Splats
from ..matching.features import Features, detect_features
from ..matching.matches import MIN_MATCHES, Matches, match_features
from ..photos.thumbnail import Thumbnail
from ..render.drawing import Picture, draw, draw_with_depth, with_long_side
from ..workers import Workers
from .correlating import SEARCH_SIDE, best_crop, match_patches
from .resection import resect

WORKING_SIDE = 512  # of the photo, and of the pictures that it is compared with
_CONVINCING = 40  # inliers that end the search
_BATCH = 2  # views tried before each look at the result; fixed, so that threads do not change it
_ALIGNMENTS = 3
_CROPS = 3  # that are checked, of those whose edges agree best
_LEAST_SHARE = 0.1  # of a photo's patches that must fit one camera


@dataclass(frozen=True)
class Location:
    camera: Camera  # at the thumbnail's size
    inliers: int


def locate(splats: Splats, photo: Thumbnail, views: Sequence[Camera], workers: Workers) -> Location | None:
    """Tries `views` in order, until one matches well. None if the photo seems not to show the scene."""
    by_keypoints = partial(_by_keypoints, splats, photo, detect_features(photo))
    best = None
    for start in range(0, len(views), _BATCH):
        found = _best(
            workers.map(by_keypoints, [at_working_size(view) for view in views[start : start + _BATCH]])
        )
        if found and found.inliers < _CONVINCING:
            found = _aligned(splats, photo, found.camera) or found
        elif found:  # from the photo's own place, more keypoints match
            found = _best([found, by_keypoints(found.camera)])
        best = _best([best, found])
        if best and best.inliers >= _CONVINCING:
            return best
    crops = sorted(workers.map(partial(_as_a_crop, splats, photo), views), key=lambda crop: -crop[0])
    guesses = [camera for score, camera in crops[:_CROPS] if score > 0]
    return _best([best, *workers.map(partial(_aligned, splats, photo), guesses)])


def locate_crop(splats: Splats, photo: Thumbnail, whole: Camera) -> Location | None:
    """For a photo that is a part, anywhere and at any size, of what `whole` saw."""
    return _by_keypoints(splats, photo, detect_features(photo), at_working_size(whole), keep_pose=True)


def _best(locations: Iterable[Location | None]) -> Location | None:
    return max(filter(None, locations), key=lambda location: location.inliers, default=None)


def at_working_size(camera: Camera) -> Camera:
    return with_long_side(camera, min(WORKING_SIDE, max(camera.width, camera.height)))


def _as_a_crop(splats: Splats, photo: Thumbnail, view: Camera) -> tuple[float, Camera]:
    """The photo may reach beyond the view, so that is drawn with a margin."""
    small, margin = with_long_side(view, SEARCH_SIDE), SEARCH_SIDE // 4
    width, height = small.width + 2 * margin, small.height + 2 * margin
    wider = replace(small, cx=small.cx + margin, cy=small.cy + margin, width=width, height=height)
    return best_crop(photo.unit_rgb(), draw(splats, wider).rgb, wider)


def _by_keypoints(
    splats: Splats, photo: Thumbnail, features: Features, view: Camera, keep_pose: bool = False
) -> Location | None:
    picture = draw_with_depth(splats, view)
    matches = match_features(features, detect_features(Thumbnail(picture.rgb8())))
    return None if matches is None else _resected(matches, picture, view, photo, keep_pose)


def _aligned(splats: Splats, photo: Thumbnail, guess: Camera) -> Location | None:
    """By patches. Each better camera brings more of them within reach."""
    best = Location(guess, 0)
    for _ in range(_ALIGNMENTS):
        picture = draw_with_depth(splats, best.camera)
        matches, sought = match_patches(photo.unit_rgb(), picture.rgb)
        closer = _resected(matches, picture, best.camera, photo)
        if closer is None or closer.inliers <= best.inliers:
            break
        best = closer
    return best if best.inliers > _LEAST_SHARE * sought else None


def _resected(
    matches: Matches, picture: Picture, view: Camera, photo: Thumbnail, keep_pose: bool = False
) -> Location | None:
    """`matches` lead from the photo to the picture, which `view` took."""
    columns, rows = matches.second_xy.astype(int).clip(0, (view.width - 1, view.height - 1)).T
    depth = picture.depth()[rows, columns]
    matches, depth = matches.select(depth > 0), depth[depth > 0]
    if len(matches) < MIN_MATCHES:
        return None
    rays = np.c_[(matches.second_xy - (view.cx, view.cy)) / (view.fx, view.fy), np.ones(len(matches))]
    pose = view.world_to_camera.double().numpy()
    points = (rays * depth[:, None] - pose[:3, 3]) @ pose[:3, :3]
    size = photo.rgb.shape[1], photo.rgb.shape[0]
    camera, inliers = resect(matches.first_xy.astype(np.float64), points, view, size, keep_pose=keep_pose)
    return Location(camera, int(inliers.sum())) if inliers.sum() >= MIN_MATCHES else None
