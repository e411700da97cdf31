"""Poses from bare photos."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import pycolmap

from ..collection.finding import Entry, Failure
from ..errors import Chroma3dError, InputError
from ..photos.formats import DEFAULT_MAX_PIXELS
from ..workers import Workers
from .cache import cache_file, read_poses, write_poses
from .export import export_model
from .lenses import part_cameras, share_cameras
from .links import match_counts
from .mapping import Mapper, quiet_colmap
from .mirroring import correct_mirrored
from .model import Poses
from .reasons import explain_left_out, explain_too_few
from .search import EFFORTS, Search
from .shots import DETECTORS, Shot, ShotReader

FIRM_SIGHTINGS = 100  # of points; a photo with fewer is matched harder, as one without a pose is
CLEAR_GAIN, CLEARLY_FINER = 1.05, 0.85  # factors on the merit and on the reprojection error


class TooFewPoses(InputError):
    """Its message says what would help."""


def recover_poses(
    entries: Sequence[Entry],
    cache_dir: Path,
    *,
    workers: Workers,
    seed: int = 0,
    max_pixels: int = DEFAULT_MAX_PIXELS,
) -> Poses:
    """A model at the photos' stored sizes: upright (-y is up), centred, its cameras about 1 away.

    Raises TooFewPoses if they make no scene.
    """
    file = cache_file(cache_dir, entries, (seed, max_pixels), workers)
    with quiet_colmap():
        if cached := read_poses(file, entries):
            return cached
        poses = _recover(entries, ShotReader(max_pixels), workers, seed % 2**31)
    try:
        write_poses(file, poses, entries)
    except Chroma3dError as error:
        return replace(poses, notes=(f"{error}; the poses are not cached",))
    return read_poses(file, entries) or poses  # to the last bit what a later run will get


def _recover(entries: Sequence[Entry], reader: ShotReader, workers: Workers, seed: int) -> Poses:
    def read(entry: Entry) -> Shot | Failure:
        try:
            return reader.read(entry)
        except InputError as error:
            return Failure(entry.name, str(error))

    results = list(workers.at_most(DETECTORS).map(read, entries, "Finding keypoints"))
    unread = [result for result in results if isinstance(result, Failure)]
    search = Search([result for result in results if isinstance(result, Shot)], reader, workers, seed)
    model = _solve(search, workers, seed) if len(search.shots) >= 2 else None
    placed = _placed(model)
    if model is None or not _enough(len(placed), len(search.shots)):
        raise TooFewPoses(explain_too_few(entries, search.shots, search.links, placed, unread))
    reasons = {out.name: out for out in (*unread, *explain_left_out(search.shots, search.links, placed))}
    left_out = tuple(reasons[entry.name] for entry in entries if entry.name in reasons)
    return Poses(export_model(model, search.shots), left_out)


def _solve(search: Search, workers: Workers, seed: int) -> pycolmap.Reconstruction | None:
    shots = search.shots
    cameras = share_cameras([s.entry.name for s in shots], [s.size for s in shots], [s.lens for s in shots])
    search.match_likely()
    mapper = Mapper(search.shots, cameras, search.links, workers, seed)
    model = mapper.build()
    for effort in EFFORTS:
        firm = _placed(model, FIRM_SIGHTINGS)
        if len(firm) < len(shots) and search.try_harder(effort, firm):
            mapper = Mapper(search.shots, cameras, search.links, workers, seed)
            model = _improve(mapper, model)

    apart = part_cameras(cameras, [shot.lens for shot in shots], match_counts(len(shots), search.links))
    if apart != cameras:
        other = Mapper(search.shots, apart, search.links, workers, seed)
        rival = _improve(other, model)
        if rival and (not model or _clearly_better(mapper, rival, model)):
            mapper, model = other, rival
    return model and correct_mirrored(mapper, model)


def _improve(mapper: Mapper, model: pycolmap.Reconstruction | None) -> pycolmap.Reconstruction | None:
    """The model extended or, if that does not convince, one built anew."""
    extended = model and mapper.extend(model)
    if extended and mapper.convincing(extended):
        return extended
    found = [one for one in (extended, mapper.build()) if one and one.num_reg_images() >= 2]
    return max(found, key=mapper.merit, default=None)


def _clearly_better(mapper: Mapper, rival: pycolmap.Reconstruction, model: pycolmap.Reconstruction) -> bool:
    """More cameras always fit a little better. A wrong lens costs either matches or precision."""
    gain = mapper.merit(rival) / max(mapper.merit(model), 1e-9)
    return gain > CLEAR_GAIN or (gain > 1 / CLEAR_GAIN and _error(rival) < CLEARLY_FINER * _error(model))


def _error(model: pycolmap.Reconstruction) -> float:
    model.update_point_3d_errors()
    return model.compute_mean_reprojection_error()


def _placed(model: pycolmap.Reconstruction | None, sightings: int = 0) -> set[int]:
    """The shots that have a pose, and see at least so many points."""
    images = map(model.image, model.reg_image_ids()) if model else ()
    return {image.image_id - 1 for image in images if image.num_points3D >= sightings}


def _enough(placed: int, photos: int) -> bool:
    """A pair makes a scene of a handful of photos; among many it is a fluke, and not what was asked for."""
    return placed >= (2 if photos <= 5 else 3)
