"""The stages that lead from a collection of photos to a fit's input, and from its result to a `Scene`.

    photos = read_photos(collection.photos, reference, ...)
    posed = pose_photos(collection, photos, ...)            given, predicted or recovered (`posing`)
    views = load_views(posed, harmonization, ...)           undistorted, in the reference's colours, as sRGB
    scene = scene_of_fit(views, result)

`predict_collection` is the feed-forward method. Its scene is a result in itself, or the start of a fit.
"""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
import pycolmap
import torch

from ..errors import InputError
from ..geometry import UP, estimate_up
from ..harmonize.estimate import Harmonization, choose_reference
from ..harmonize.photo_set import PhotoSet, read_photos
from ..io.collection import Collection, PhotoEntry
from ..io.geotags import GeoPosition
from ..models.anysplat.weights import AnySplatCheckpoint, check_inference_memory
from ..runtime import Workers
from ..sfm.model import camera_of, posed_images, workspace_poses
from ..sfm.plausibility import check_poses
from .feedforward import READ_SIDES, predict_scene
from .ply import Backdrop
from .posing import PosedPhotos, check_two_views, check_unmasked
from .scene import Scene
from .trainer import FitResult
from .views import Capture, load_capture, pinhole_cameras


@dataclass(frozen=True)
class Prediction:
    """The feed-forward network's scene of a collection."""

    scene: Scene
    photos: PhotoSet  # all of them are views, even a reference from outside
    points: dict[str, np.ndarray]  # by view: [P, 3] on the surfaces that it shows


@dataclass(frozen=True)
class TrainingViews:
    """A fit's input, and what is needed to turn its result into a scene."""

    capture: Capture
    shift: np.ndarray  # [3] float64: the capture's coordinates are the model's minus this
    photos: PhotoSet  # as in `PosedPhotos`, with the reference chosen
    sizes: Sequence[tuple[int, int]]  # the full width and height of each view
    origin: GeoPosition | None  # of the model's frame, if that is georeferenced

    @property
    def reference_view(self) -> int | None:
        """The reference's index among the views, or None if it gives only its colours."""
        index = self.photos.reference
        return index if index in self.capture.photo_indices() else None

    def digest(self) -> str:
        """Tell two runs of one job apart if they came to other views, another frame, reference or start."""
        names, is_continued = [view.name for view in self.capture.views], self.capture.previous is not None
        choice = repr((names, self.photos.reference_entry.name, is_continued))
        return hashlib.sha256(choice.encode() + self.capture.points.tobytes()).hexdigest()


def load_views(
    posed: PosedPhotos,
    harmonization: Harmonization | None,
    prediction: Prediction | None,
    long_side: int,
    *,
    workers: Workers,
    max_pixels: int,
) -> TrainingViews:
    """Read the views at the fit's size, in the reference's colours.

    Args:
        posed: With its reference chosen.
        harmonization: None if the photos agree as they are.
        prediction: Gives the fit's start.
    """
    harmonization = harmonization and harmonization.grey_if_reference_is()
    capture, shift = load_capture(
        posed.model,
        posed.photos.entries[: posed.view_count],
        long_side,
        workers=workers,
        pinholes=posed.pinholes,
        mattes=posed.mattes,
        recolour=harmonization.recolour if harmonization else None,
        confidence=harmonization.confidence_by_name() if harmonization else None,
        icc_profile=posed.photos.reference_thumbnail.icc_profile if harmonization else "own",
        cut_outs=True,
        max_pixels=max_pixels,
    )
    capture = replace(capture, colours_agree=harmonization is None, up=posed.frame.up)
    if prediction:
        splats, offset = prediction.scene.splats, torch.from_numpy(prediction.scene.shift - shift).float()
        capture = replace(capture, initial_splats=replace(splats, means=splats.means + offset))
    if prediction and posed.source == "network":  # its depth maps stand in for sparse points
        points = [prediction.points[view.name] for view in capture.views]
        ends = np.cumsum([len(own) for own in points])
        seen = tuple(np.split(np.arange(ends[-1]), ends[:-1]))
        capture = replace(capture, points=np.concatenate(points), seen=seen)
    return TrainingViews(capture, shift, posed.photos, posed.view_sizes(), posed.frame.origin)


def scene_of_fit(views: TrainingViews, result: FitResult) -> Scene:
    """Make the scene of a fit, with its cameras at the views' full sizes."""
    cameras = zip(views.capture.views, result.cameras, views.sizes, strict=True)
    return Scene(
        splats=result.splats,
        features=result.features,
        looks=result.looks,
        cameras={view.name: camera.resized(*size) for view, camera, size in cameras},
        reference=views.photos.reference_entry.name,
        shift=tuple(views.shift.tolist()),
        backdrop=Backdrop(result.backdrop, result.dome),
        up=result.up,
        origin=views.origin,
    )


def predict_collection(
    collection: Collection,
    reference: PhotoEntry | None,
    weights: AnySplatCheckpoint,
    *,
    device: str,
    workers: Workers,
    max_pixels: int,
) -> Prediction:
    """Run the feed-forward network on all the photos, with the reference first.

    The scene is aligned to a workspace's cameras if two or more are known, and otherwise stood upright.
    """
    is_outside = reference is not None and reference not in collection.photos
    check_inference_memory(weights, len(collection.photos) + is_outside, device)
    given, side = workspace_poses(collection), READ_SIDES * weights.config.side
    if given:
        _check_no_panorama(given.model, collection.photos)
    photos = read_photos(collection.photos, reference, workers=workers, max_pixels=max_pixels, long_side=side)
    check_two_views(len(photos.entries), photos)
    check_unmasked(photos, collection)
    if given:
        check_poses(given.model, photos.own_names, photos.thumbnails, collection.root)
    photos = choose_reference(photos, workers)

    order = sorted(range(len(photos.entries)), key=lambda index: index != photos.reference)
    names, thumbnails = [photos.names[i] for i in order], [photos.thumbnails[i].in_srgb() for i in order]
    known, shift = pinhole_cameras(given.model, names) if given else ({}, np.zeros(3))
    predicted = predict_scene(
        weights.load(device), thumbnails, [photos.sizes[i] for i in order], workers=workers
    )
    if not len(predicted.splats):
        raise InputError(f"{weights.path}: the network made no visible Gaussian of these photos")
    orientations, is_aligned = [thumbnail.orientation for thumbnail in thumbnails], len(known) >= 2
    predicted = predicted.aligned(known) if is_aligned else predicted.upright(orientations)
    scene = Scene(
        splats=predicted.splats,
        features=torch.zeros(len(predicted.splats), 0),
        looks=torch.zeros(len(names), 4, 3),
        cameras=dict(zip(names, predicted.cameras, strict=True)),
        reference=names[0],
        shift=(float(shift[0]), float(shift[1]), float(shift[2])),
        up=estimate_up(predicted.cameras, orientations) if is_aligned else UP,
        background=predicted.background,
    )
    return Prediction(scene, photos, dict(zip(names, predicted.points, strict=True)))


def _check_no_panorama(model: pycolmap.Reconstruction, entries: Sequence[PhotoEntry]) -> None:
    for index, image in posed_images(model, [entry.name for entry in entries]).items():
        if (camera := camera_of(image)).is_spherical():
            raise InputError(
                f"{entries[index].path}: its camera is a panorama ({camera.model_name}), which the network "
                "cannot take; fit the scene to the photos instead",
                settings=["method"],
            )
