"""From a photo to the scene's Gaussians in its look."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch

from ...kernels.rasterize.inputs import Camera, Splats
from ..collection.pairing import same_shape
from ..fit.pinhole import Pinhole
from ..photos.thumbnail import Thumbnail
from ..render.drawing import Viewpoint, with_long_side
from ..render.path import spread_order
from ..scene.layout import Layout
from ..scene.store import Scene
from ..workers import Workers
from .locating import at_working_size, locate, locate_crop
from .sky import find_sky, without_old_clouds
from .solving import solve_look
from .statistics import with_statistics_of
from .terms import terms_of

_MOST_HINTS, _MOST_VIEWS = 6, 24  # that are searched; each takes a render and a match
_OVERVIEW_VIEWS, _OVERVIEW_SIDE = 6, 384  # that show the scene's sky, and its overall colours


@dataclass(frozen=True)
class Relit:
    splats: Splats
    camera: Camera | None  # the photo's; None if only its statistics were used


def transfer_look(
    scene: Scene,
    photo: Thumbnail,
    views: Sequence[Camera],
    *,
    hints: Sequence[Camera] = (),
    taken_by: Viewpoint | None = None,
    workers: Workers,
) -> Relit:
    """`views`, at least one, show the scene. The photo is sought from `hints` first, unless it was `taken_by`
    a known camera. Then it may still be resized, or a crop."""
    splats = scene.splats
    layout = Layout.of(splats, views, scene.up)

    def varied(cameras: Sequence[Camera], count: int) -> list[Camera]:
        cameras = cameras[:: len(cameras) // 500 + 1]
        return [cameras[index] for index in spread_order(cameras, layout.distance)[:count]] if cameras else []

    height, width, _ = photo.rgb.shape
    camera: Camera | None
    if taken_by and same_shape((width, height), (taken_by.camera.width, taken_by.camera.height)):
        photo, camera = _undistorted(photo, taken_by), at_working_size(taken_by.camera)
    else:
        location = locate_crop(splats, photo, taken_by.camera) if taken_by else None
        location = location or locate(
            splats, photo, varied(hints, _MOST_HINTS) + varied(views, _MOST_VIEWS), workers
        )
        camera = location.camera if location else None

    overview = [with_long_side(view, _OVERVIEW_SIDE) for view in varied(views, _OVERVIEW_VIEWS)]
    if camera:
        sky = find_sky(splats, layout, overview)
        plain, features = without_old_clouds(splats, scene.features.to(splats.means), sky, photo, camera)
        terms = terms_of(plain, features, scene.looks.double().numpy(), layout, sky)
        if (coefficients := solve_look(terms, photo, camera)) is not None:
            return Relit(terms.applied(coefficients), camera)
    return Relit(with_statistics_of(splats, photo, overview), None)


def _undistorted(photo: Thumbnail, viewpoint: Viewpoint) -> Thumbnail:
    if viewpoint.lens is None:
        return photo
    from ..poses.undistortion import Undistortion  # imports pycolmap

    height, width, _ = photo.rgb.shape
    lens, camera = viewpoint.lens, viewpoint.camera.resized(width, height)
    if lens.is_spherical():  # it has no focal length, and pycolmap crashes if it is asked for one
        rays = Pinhole.of(replace(camera, world_to_camera=torch.eye(4))).rays()
        source = lens.img_from_cam(rays.reshape(-1, 3)) * (width / lens.width, height / lens.height) - 0.5
        source_xy = source.reshape(height, width, 2).astype(np.float32)
        intrinsics = camera.fx, camera.fy, camera.cx, camera.cy
        undistortion = Undistortion(intrinsics, source_xy, np.ones((height, width), bool))
    else:
        undistortion = Undistortion.of(lens, width, height)
    rgb, valid = undistortion.apply(photo.rgb, photo.valid)
    return replace(photo, rgb=rgb, valid=valid)
