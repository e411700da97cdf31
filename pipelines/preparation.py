"""From a collection of photos to what a scene is fitted to: posed views in the reference's colours."""

import hashlib
from dataclasses import dataclass, field, replace
from pathlib import PurePosixPath
from typing import Literal

import numpy as np
import pycolmap

from ..core.collection.finding import Collection, Entry, Failure
from ..core.collection.thumbnails import Previews, read_thumbnails
from ..core.colour import LUMA
from ..core.errors import InputError
from ..core.harmonize.match import thumbnail_side
from ..core.harmonize.methods import harmonize_grids
from ..core.harmonize.palette import is_in_colour, palette_of
from ..core.network.weights import read_weights
from ..core.photos.thumbnail import Thumbnail
from ..core.poses.capture import load_capture
from ..core.poses.given import workspace_poses
from ..core.poses.model import Poses, camera_of, model_tracks, posed_images
from ..core.poses.outside import register_photo
from ..core.poses.recover import recover_poses
from ..core.reference.ranking import rank_references
from ..core.report.findings import Findings, Lens, Stopwatch, ranked
from ..core.resources import cache_folder
from ..core.scene.views import Capture
from ..core.wording import first_few
from ..core.workers import Workers
from ..kernels.slicing.arrays import apply_grid


@dataclass(frozen=True)
class Prepared:
    capture: Capture
    shift: np.ndarray  # [3] float64: the capture's coordinates are the model's minus this
    sizes: tuple[tuple[int, int], ...]  # the full width and height of each view's photo
    poses: Literal["workspace", "recovered", "network"]
    reference: Entry
    reference_view: int | None  # None if it gives only its colours
    icc_profile: bytes | None  # the reference's
    left_out: dict[str, str]  # the name of each photo that is no view, to the reason
    failures: tuple[Failure, ...]  # those of them that could not be read
    notes: tuple[str, ...]
    findings: Findings = field(default_factory=Findings)  # for the report

    def digest(self) -> str:
        """Tells two runs of one job apart if they came to other views, another frame or another reference."""
        choice = repr(([view.name for view in self.capture.views], self.reference.name))
        return hashlib.sha256(choice.encode() + self.capture.points.tobytes()).hexdigest()


@dataclass(frozen=True)
class _Photo:
    entry: Entry
    thumbnail: Thumbnail
    size: tuple[int, int]


def prepare_views(
    collection: Collection,
    reference: Entry | None,
    long_side: int,
    *,
    workers: Workers,
    seed: int,
    max_pixels: int,
    estimated: Poses | None = None,
) -> Prepared:
    """Without a `reference`, the best posed photo is chosen. `estimated` poses are the network's."""
    watch = Stopwatch()
    given = estimated or workspace_poses(collection)
    outsider = reference if reference and reference not in collection.photos else None
    side = thumbnail_side(len(collection.photos))
    named = []
    if outsider:
        reference = replace(outsider, name=free_name(outsider.name, collection))
        named = _photos(read_thumbnails([reference], side, Workers(), max_pixels))
    previews = read_thumbnails(collection.photos, side, workers, max_pixels)
    if reference and not outsider:
        named = [photo for photo in _photos(previews) if photo.entry == reference]
        if not named:
            raise InputError(next(f.message for f in previews.failures if f.name == reference.name))
    _check_two_are_usable(previews, given)
    watch.lap("Reading")

    poses = given or recover_poses(
        previews.entries, cache_folder("poses"), workers=workers, seed=seed, max_pixels=max_pixels
    )
    model, notes = poses.model, [*poses.notes]
    posed = posed_images(model, [entry.name for entry in previews.entries])
    views = [photo for index, photo in enumerate(_photos(previews)) if index in posed]
    if reference and outsider and not _is_excluded(outsider, collection):
        entries = [view.entry for view in views]
        if joined := register_photo(
            model, entries, reference, workers=workers, seed=seed, max_pixels=max_pixels
        ):
            model, views = joined, views + named
    watch.lap("Poses")

    photos = views + [photo for photo in named if photo.entry not in [view.entry for view in views]]
    names, thumbnails = [photo.entry.name for photo in photos], [photo.thumbnail for photo in photos]
    if reference:
        index, scores = names.index(reference.name), []
    else:
        ranking = rank_references(thumbnails, workers=workers)
        index, scores = ranking.best, ranked(ranking, names)
        notes += [ranking.note] if ranking.note else []
        watch.lap("Choosing the reference")
    tracks = model_tracks(model, names)
    solution = harmonize_grids(thumbnails, index, read_weights(), tracks=tracks, workers=workers, seed=seed)
    if guessed := [name for name, is_guessed in zip(names, solution.guessed, strict=True) if is_guessed]:
        notes.append(f"colours were guessed, as no match links them to the reference: {first_few(guessed)}")
    watch.lap("Harmonizing")

    grids = solution.grids if is_in_colour(palette_of(thumbnails[index])) else _to_grey(solution.grids)
    grid_of = dict(zip(names, grids, strict=True))
    capture, shift = load_capture(
        model,
        [view.entry for view in views],
        long_side,
        workers=workers,
        recolour=lambda name, rgb: rgb if name == names[index] else apply_grid(grid_of[name], rgb),
        confidence=None
        if solution.confidence is None
        else dict(zip(names, solution.confidence, strict=True)),
        max_pixels=max_pixels,
    )
    watch.lap("Loading views")
    lenses = [_lens(image) for image in posed_images(model, names[: len(views)]).values()]
    paths = {entry.name: entry.path for entry in collection.photos}
    return Prepared(
        capture=capture,
        shift=shift,
        sizes=tuple(view.size for view in views),
        poses="network" if estimated else "workspace" if given else "recovered",
        reference=photos[index].entry,
        reference_view=index if index < len(views) else None,
        icc_profile=thumbnails[index].icc_profile,
        left_out={
            failure.name: failure.message.removeprefix(f"{paths[failure.name]}: ")
            for failure in (*poses.left_out, *previews.failures)
        },
        failures=previews.failures,
        notes=tuple(notes),
        findings=Findings(ranking=scores, lenses=lenses, seconds=watch.seconds),
    )


def _to_grey(grids: np.ndarray) -> np.ndarray:
    """[N, 12, D, H, W]: the same corrections, then the luma in every channel."""
    luma = np.einsum("c,nc...->n...", LUMA, grids.reshape(len(grids), 3, 4, *grids.shape[2:]))
    return np.tile(luma, (1, 3, 1, 1, 1)).astype(np.float32)


def _lens(image: pycolmap.Image) -> Lens:
    lens = camera_of(image)
    return Lens(model=lens.model_name, width=lens.width, height=lens.height, params=lens.params.tolist())


def _photos(previews: Previews) -> list[_Photo]:
    return list(map(_Photo, previews.entries, previews.thumbnails, previews.sizes))


def _check_two_are_usable(previews: Previews, given: Poses | None) -> None:
    names = [entry.name for entry in previews.entries]
    if previews.failures and len(posed_images(given.model, names) if given else names) < 2:
        raise InputError(f"{previews.failures[0].message}; that leaves fewer than the 2 photos a scene needs")


def free_name(name: str, collection: Collection) -> str:
    """A name for an outside reference that is no photo's, even in another case or with another suffix."""
    names = (*(entry.name for entry in collection.photos), *collection.excluded)
    taken = {PurePosixPath(other.casefold()).with_suffix("") for other in names}
    while PurePosixPath(name.casefold()).with_suffix("") in taken:
        name = f"reference-{name}"
    return name


def _is_excluded(photo: Entry, collection: Collection) -> bool:
    return any((collection.folder / name).resolve() == photo.path.resolve() for name in collection.excluded)
