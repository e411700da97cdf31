"""Posing a collection: which of its photos become views, and the model that places them."""

from collections.abc import Mapping, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from pathlib import PurePosixPath
from typing import Literal, TypedDict

import numpy as np
import pycolmap

from ..errors import InputError, first_few
from ..geometry import UP
from ..harmonize.photo_set import PhotoSet
from ..io.collection import Collection, Failure, PhotoEntry, find_masks
from ..runtime import Workers, cache_folder
from ..sfm.georeferencing import Survey, WorldFrame, describe_given, orient_recovered
from ..sfm.lens import Lens, PinholeView, cut_into_views
from ..sfm.localization import localize
from ..sfm.matching import Tracks
from ..sfm.model import Poses, model_tracks, posed_images, workspace_poses
from ..sfm.plausibility import check_poses
from ..sfm.recovery import recover_poses
from ..sfm.triangulation import triangulate_tracks
from ..sfm.turntable import Turntable, suspect_turntable
from ..sfm.wide_angle import read_lenses


@dataclass(frozen=True)
class PosedPhotos:
    """The photos that become views, and the model that poses them."""

    photos: PhotoSet  # the views, and after them a reference that has no pose and gives only its colours
    view_count: int
    model: pycolmap.Reconstruction
    source: Literal["workspace", "recovered", "network"]
    unposed: tuple[Failure, ...]  # the photos that got no pose, each with its reason
    notes: tuple[str, ...]
    frame: WorldFrame
    mattes: Mapping[str, np.ndarray] = field(default_factory=dict)  # a turntable's object: small, [h, w] bool

    @cached_property
    def lenses(self) -> dict[str, Lens]:
        """Each posed photo's lens, by name."""
        return read_lenses(self.model, self.photos.entries[: self.view_count], self.photos.thumbnails)

    @cached_property
    def pinholes(self) -> dict[str, tuple[str, PinholeView]]:
        """The pinhole views that cover the posed photos, by name, each with its photo's name."""
        return cut_into_views(self.lenses)

    def tracks(self) -> Tracks | None:
        """Collect the model's tracks, at their places in the photos. A cropped panorama is not its frame."""
        if tracks := model_tracks(self.model, self.photos.names):
            windows = np.array([lens.window for lens in self.lenses.values()], np.float32)[tracks.photo]
            xy = tracks.xy - windows[:, :2]
            return replace(tracks, xy=(xy + (xy < 0)) / windows[:, 2:])
        return None

    def view_sizes(self) -> list[tuple[int, int]]:
        """List the full width and height of each of the `pinholes`."""
        return [(view.width, view.height) for _, view in self.pinholes.values()]


class _Matching(TypedDict):
    """The keywords of every stage that matches photos."""

    workers: Workers
    seed: int
    max_pixels: int


def with_unique_name(reference: PhotoEntry, collection: Collection) -> PhotoEntry:
    """Rename a reference from outside until no photo has its name, whatever the case or the suffix."""
    if reference in collection.photos:
        return reference
    name, names = reference.name, (*(entry.name for entry in collection.photos), *collection.excluded)
    taken = {PurePosixPath(other.casefold()).with_suffix("") for other in names}
    while PurePosixPath(name.casefold()).with_suffix("") in taken:
        name = f"reference-{name}"
    return replace(reference, name=name)


def with_workspace_masks(collection: Collection) -> Collection:
    """Give the photos the masks in their workspace's `masks/`, unless they have others. A note says so."""
    if not (folder := collection.unused_masks()):
        return collection
    names = [entry.name for entry in collection.photos]
    try:
        found = find_masks(folder, names)
    except InputError as error:
        return replace(collection, notes=(*collection.notes, f"{error}; so it is not used"))
    notes = [f"{folder}: used as masks, so what is black there is not fitted"]
    if bare := [name for name in names if name not in found]:
        notes.append(f"{folder}: has no mask for {first_few(bare)}, so all their pixels count")
    photos = tuple(replace(entry, mask=found.get(entry.name)) for entry in collection.photos)
    return replace(collection, photos=photos, masks=folder, notes=(*collection.notes, *notes))


def pose_photos(
    collection: Collection,
    photos: PhotoSet,
    predicted: pycolmap.Reconstruction | None = None,
    *,
    workers: Workers,
    seed: int,
    max_pixels: int,
) -> PosedPhotos:
    """Take the poses from a workspace's model, or else from the network's `predicted`, or else recover them.

    A reference from outside becomes a view if it can be localized, unless it was excluded from the photos
    or they are of a turntable.

    Raises:
        TooFewPoses: If the poses had to be recovered, and too few photos match.
        InputError: If the workspace's poses are impossible, or masks leave nothing to fit.
    """
    check_unmasked(photos, collection)
    source: Literal["workspace", "recovered", "network"]
    own = photos.entries[: len(photos.own_names)]
    matching = _Matching(workers=workers, seed=seed, max_pixels=max_pixels)
    poses = workspace_poses(collection)
    turntable = None if predicted else suspect_turntable(own, photos.thumbnails[: len(own)], workers)
    if poses:
        source, turntable = "workspace", _complete_given(poses.model, photos, turntable, collection, matching)
        frame = describe_given(Survey.of(poses.model, own))
    elif predicted:
        source, poses, frame = "network", Poses(predicted), WorldFrame(UP)
    else:
        check_two_views(len(own), photos)
        source, (poses, turntable) = "recovered", _recover(own, turntable, collection, matching)
        transform, frame = orient_recovered(Survey.of(poses.model, own))
        poses.model.transform(pycolmap.Sim3d(transform.as_matrix()))

    model = poses.model
    may_join = photos.outside and source != "network" and not turntable
    if may_join and not _is_excluded(photos.reference_entry, collection):
        posed = [own[index] for index in posed_images(model, photos.own_names)]
        model = localize(model, posed, photos.reference_entry, **matching) or model
    views = {photos.names[index] for index in posed_images(model, photos.names)}
    notes = poses.notes + frame.notes
    result = PosedPhotos(photos.select(views), len(views), model, source, poses.left_out, notes, frame)
    return _without_room(result, turntable, collection) if turntable else result


def check_two_views(view_count: int, photos: PhotoSet) -> None:
    """Blame an unreadable photo, if without it there are too few."""
    if photos.failures and view_count < 2:
        failure = photos.failures[0]
        message = f"{failure.message}; that leaves fewer than the 2 photos a scene needs"
        raise InputError(message, settings=failure.settings)


def check_unmasked(photos: PhotoSet, collection: Collection, least: float = 0.001) -> None:
    """Refuse masks or transparency that leave fewer than two photos the `least` share of their pixels."""
    own = photos.thumbnails[: len(photos.own_names)]
    blank = sum(thumbnail.valid is not None and thumbnail.valid.mean() < least for thumbnail in own)
    if blank and len(own) - blank < 2:
        raise InputError(
            f"{collection.masks or collection.root}: masks or transparency leave nothing of {blank:,} of the "
            f"{len(own):,} photos; black is ignored, and white is fitted"
        )


def _complete_given(
    model: pycolmap.Reconstruction,
    photos: PhotoSet,
    turntable: Turntable | None,
    collection: Collection,
    matching: _Matching,
) -> Turntable | None:
    """Check given poses, and triangulate tracks if they have none. Returns a turntable that they confirm."""
    turntable = turntable if turntable and turntable.is_confirmed(model) else None
    check_two_views(len(posed_images(model, photos.own_names)), photos)
    own, thumbnails = photos.entries[: len(photos.own_names)], (turntable or photos).thumbnails
    check_poses(model, photos.own_names, thumbnails, collection.root)
    with turntable.masked_entries() if turntable else nullcontext(own) as entries:
        triangulate_tracks(model, entries, thumbnails, **matching)
    return turntable


def _recover(
    entries: Sequence[PhotoEntry], turntable: Turntable | None, collection: Collection, matching: _Matching
) -> tuple[Poses, Turntable | None]:
    """Recover poses from a suspected turntable's object, or if it is none, from the whole photos."""
    recover = partial(recover_poses, cache_dir=cache_folder("poses"), source=collection.root, **matching)
    if turntable and (poses := turntable.follow_object(recover)):
        return poses, turntable
    return recover(entries), None


def _without_room(posed: PosedPhotos, turntable: Turntable, collection: Collection) -> PosedPhotos:
    """Mask the room in a turntable's photos, and leave out any others."""
    names, photos = [entry.name for entry in turntable.entries], posed.photos
    mattes = {names[index]: matte for index, matte in turntable.mattes.items()}
    masked = dict(zip(names, turntable.thumbnails, strict=True))
    views = mattes.keys() & photos.names[: posed.view_count]
    thumbnails = tuple(map(masked.get, photos.names, photos.thumbnails))
    left_out = {failure.name: failure for failure in (*posed.unposed, *turntable.strays())}
    return replace(
        posed,
        photos=replace(photos, thumbnails=thumbnails).select(views),
        view_count=len(views),
        unposed=tuple(left_out.values()),
        notes=(
            *posed.notes,
            f"{collection.root}: shows an object turning before a still room, which is left out",
        ),
        mattes=mattes,
    )


def _is_excluded(photo: PhotoEntry, collection: Collection) -> bool:
    return any((collection.folder / name).resolve() == photo.path.resolve() for name in collection.excluded)
