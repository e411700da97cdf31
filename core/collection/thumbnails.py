"""Small copies of a whole collection, read on all cores."""

from collections.abc import Sequence
from dataclasses import dataclass

from ..errors import InputError
from ..photos.reading import read_header
from ..photos.thumbnail import Thumbnail, read_thumbnail
from ..resources import MAX_PHOTOS_IN_FLIGHT, MemoryBudget, working_memory
from ..workers import Workers
from .finding import Entry, Failure


@dataclass(frozen=True)
class Previews:
    entries: tuple[Entry, ...]  # the photos that could be read
    thumbnails: tuple[Thumbnail, ...]  # one for each
    sizes: tuple[tuple[int, int], ...]  # the full width and height of each
    failures: tuple[Failure, ...]  # the others


def read_thumbnails(entries: Sequence[Entry], long_side: int, workers: Workers, max_pixels: int) -> Previews:
    """Raises only if no photo at all can be read."""
    budget = MemoryBudget()

    def read(entry: Entry) -> tuple[Entry, Thumbnail, tuple[int, int]] | Failure:
        try:
            header = read_header(entry.path, max_pixels)
            with budget.reserve(working_memory(header)):
                thumbnail = read_thumbnail(entry.path, long_side, entry.mask, max_pixels)
        except InputError as error:
            return Failure(entry.name, str(error))
        return entry, thumbnail, (header.width, header.height)

    results = list(workers.at_most(MAX_PHOTOS_IN_FLIGHT).map(read, entries, "Reading"))
    failures = tuple(result for result in results if isinstance(result, Failure))
    if len(failures) == len(entries):
        others = "; no other photo can be read either" if len(failures) > 1 else ""
        raise InputError(failures[0].message + others)
    readable, thumbnails, sizes = zip(*(r for r in results if not isinstance(r, Failure)), strict=True)
    return Previews(readable, thumbnails, sizes, failures)


def why_unreadable(entry: Entry, max_pixels: int) -> str | None:
    """The message that `read_thumbnails` would give for this photo, if any."""
    try:
        read_thumbnail(entry.path, 64, entry.mask, max_pixels)
    except InputError as error:
        return str(error)
    return None
