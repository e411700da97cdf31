"""From a photo to the scene's Gaussians in its look."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from ...kernels.rasterize.inputs import Camera, Splats
from ..collection.pairing import same_shape
from ..photos.thumbnail import Thumbnail
from ..render.drawing import Viewpoint
from ..render.path import spread_order
from ..scene.layout import poses_of, subject_points, viewing_distance
from ..scene.looks import with_look
from ..scene.store import Scene
from ..workers import Workers
from .locating import at_working_size, locate, locate_crop
from .solving import solve_look
from .statistics import look_by_statistics
from .terms import terms_of

_MOST_HINTS, _MOST_VIEWS = 6, 24  # that are searched; each takes a render and a match
_STATISTICS_VIEWS, _STATISTICS_SIDE = 6, 256


@dataclass(frozen=True)
class Relit:
    splats: Splats
    camera: Camera | None  # the photo's, at the thumbnail's size; None if only its statistics were used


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
    distance = viewing_distance(subject_points(splats), poses_of(views)[1])

    def varied(cameras: Sequence[Camera], count: int) -> list[Camera]:
        cameras = cameras[:: len(cameras) // 500 + 1]
        return [cameras[index] for index in spread_order(cameras, distance)[:count]] if cameras else []

    height, width, _ = photo.rgb.shape
    camera: Camera | None
    if taken_by and same_shape((width, height), (taken_by.camera.width, taken_by.camera.height)):
        photo, camera = _undistorted(photo, taken_by), taken_by.camera.resized(width, height)
    else:
        location = locate_crop(splats, photo, taken_by.camera) if taken_by else None
        location = location or locate(
            splats, photo, varied(hints, _MOST_HINTS) + varied(views, _MOST_VIEWS), workers
        )
        camera = location.camera if location else None

    if camera:
        terms = terms_of(splats, scene.features.to(splats.means), scene.looks.double().numpy(), views, camera)
        if (coefficients := solve_look(splats, terms, photo, camera)) is not None:
            return Relit(terms.applied(splats, coefficients), camera)
    small = [at_working_size(view, _STATISTICS_SIDE) for view in varied(views, _STATISTICS_VIEWS)]
    look = look_by_statistics(splats, photo, small)
    return Relit(splats if look is None else with_look(splats, splats.means[:, :0], look), None)


def _undistorted(photo: Thumbnail, viewpoint: Viewpoint) -> Thumbnail:
    if viewpoint.lens is None:
        return photo
    from ..poses.undistortion import Undistortion  # imports pycolmap

    height, width, _ = photo.rgb.shape
    rgb, valid = Undistortion.of(viewpoint.lens, width, height).apply(photo.rgb, photo.valid)
    return replace(photo, rgb=rgb, valid=valid)
