"""Poses from bare photos."""

from collections.abc import Sequence
from pathlib import Path

import pycolmap

from ..collection.finding import Entry, Failure
from ..errors import InputError
from ..photos.formats import DEFAULT_MAX_PIXELS
from ..workers import Workers
from .cache import cache_file, read_poses, write_poses
from .export import export_model
from .lenses import share_cameras
from .mapping import Mapper, quiet_colmap
from .model import Poses
from .reasons import explain_left_out, explain_too_few
from .search import EFFORTS, Search
from .shots import Shot, ShotReader

FIRM_SIGHTINGS = 100  # of points; a photo with fewer is matched harder, as one without a pose is
CLEAR_GAIN = 1.05  # in merit; more cameras always explain a few more matches


def recover_poses(
    entries: Sequence[Entry],
    cache_dir: Path,
    *,
    workers: Workers,
    seed: int = 0,
    max_pixels: int = DEFAULT_MAX_PIXELS,
) -> Poses:
    """A model at the photos' stored sizes: upright (-y is up), centred, its cameras about 1 away.

    Raises an InputError that says what would help if too few photos get a pose.
    """
    file = cache_file(cache_dir, entries, (seed, max_pixels), workers)
    with quiet_colmap():
        if cached := read_poses(file, entries):
            return cached
        poses = _recover(entries, ShotReader(max_pixels), workers, seed % 2**31)
    write_poses(file, poses, entries)
    return read_poses(file, entries) or poses  # to the last bit what a later run will get


def _recover(entries: Sequence[Entry], reader: ShotReader, workers: Workers, seed: int) -> Poses:
    def read(entry: Entry) -> Shot | Failure:
        try:
            return reader.read(entry)
        except InputError as error:
            return Failure(entry.name, str(error))

    results = list(workers.map(read, entries, "Finding keypoints"))
    unread = [result for result in results if isinstance(result, Failure)]
    search = Search([result for result in results if isinstance(result, Shot)], reader, workers, seed)
    model = _solve(search, workers, seed) if len(search.shots) >= 2 else None
    placed = _placed(model)
    if model is None or not _enough(len(placed), len(search.shots)):
        raise InputError(explain_too_few(entries, search.shots, search.links, placed, unread))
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

    # One size does not prove one camera: it may have zoomed, or a web site resized them all.
    apart = [camera if shots[index].lens.identity else index for index, camera in enumerate(cameras)]
    if apart != cameras and not (model and mapper.convincing(model)):
        rival = _improve(Mapper(search.shots, apart, search.links, workers, seed), model)
        if rival and (not model or mapper.merit(rival) > CLEAR_GAIN * mapper.merit(model)):
            return rival
    return model


def _improve(mapper: Mapper, model: pycolmap.Reconstruction | None) -> pycolmap.Reconstruction | None:
    """The model extended or, if that does not convince, one built anew."""
    extended = model and mapper.extend(model)
    if extended and mapper.convincing(extended):
        return extended
    found = [one for one in (extended, mapper.build()) if one and one.num_reg_images() >= 2]
    return max(found, key=mapper.merit, default=None)


def _placed(model: pycolmap.Reconstruction | None, sightings: int = 0) -> set[int]:
    """The shots that have a pose, and see at least so many points."""
    images = map(model.image, model.reg_image_ids()) if model else ()
    return {image.image_id - 1 for image in images if image.num_points3D >= sightings}


def _enough(placed: int, photos: int) -> bool:
    """A pair makes a scene of a handful of photos; among many it is a fluke, and not what was asked for."""
    return placed >= (2 if photos <= 5 else 3)
