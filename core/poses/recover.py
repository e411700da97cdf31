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
from .mapping import Mapper, merit, quiet_colmap
from .model import Poses
from .reasons import explain_left_out, explain_too_few
from .search import EFFORTS, Search
from .shots import Shot, ShotReader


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
    model = Mapper(search.shots, cameras, search.links, workers, seed).build()
    for effort in EFFORTS:
        if len(_placed(model)) == len(shots):
            break
        if not search.try_harder(effort, _placed(model)):
            continue
        mapper = Mapper(search.shots, cameras, search.links, workers, seed)
        found = [mapper.extend(model)] if model else []
        if not found or found[0].num_reg_images() < 0.8 * len(shots):
            found += filter(None, [mapper.build()])
        model = max(found, key=merit, default=None)
    return model


def _placed(model: pycolmap.Reconstruction | None) -> set[int]:
    return {image_id - 1 for image_id in model.reg_image_ids()} if model else set()


def _enough(placed: int, photos: int) -> bool:
    """A pair makes a scene of a handful of photos; among many it is a fluke, and not what was asked for."""
    return placed >= (2 if photos <= 5 else 3)
