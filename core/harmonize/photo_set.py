"""A collection's photos as thumbnails, with their reference: what every estimate starts from.

This imports neither SciPy nor torch, so that those can load while the photos are read.
"""

from collections.abc import Container, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np

from ..errors import InputError
from ..io.collection import Failure, PhotoEntry, read_thumbnails
from ..io.image import Thumbnail
from ..runtime import Workers

if TYPE_CHECKING:
    from .reference import ReferenceRanking, ReferenceScore


@dataclass(frozen=True)
class PhotoSet:
    """The photos that could be read, as thumbnails. A reference from outside the collection comes last."""

    entries: tuple[PhotoEntry, ...]
    thumbnails: tuple[Thumbnail, ...]
    sizes: tuple[tuple[int, int], ...]  # the full width and height of each
    failures: tuple[Failure, ...] = ()  # the photos that could not be read
    reference: int | None = None  # its index; None until it is chosen
    outside: bool = False  # whether the reference is none of the collection's photos
    ranking: "ReferenceRanking | None" = None  # None unless `choose_reference` chose it

    @property
    def names(self) -> list[str]:
        return [entry.name for entry in self.entries]

    @property
    def own_names(self) -> list[str]:
        """The names of the collection's own photos, which an outside reference may share."""
        return self.names[: len(self.entries) - self.outside]

    @property
    def reference_entry(self) -> PhotoEntry:
        assert self.reference is not None
        return self.entries[self.reference]

    @property
    def reference_thumbnail(self) -> Thumbnail:
        assert self.reference is not None
        return self.thumbnails[self.reference]

    @property
    def notes(self) -> list[str]:
        """What the user should know about the choice of the reference."""
        return [self.ranking.note] if self.ranking and self.ranking.note else []

    def scores(self) -> list[tuple[str, "ReferenceScore"]]:
        """List names and scores: the reference, then from better to worse. Empty if the user named it."""
        if self.ranking is None:
            return []
        return [(self.entries[index].name, score) for index, score in self.ranking.best_first()]

    def select(self, names: Container[str]) -> "PhotoSet":
        """Keep the named photos in order, and after them the reference if it is not one. Rank afterwards."""
        kept = [index for index, name in enumerate(self.names) if name in names]
        if self.reference is not None and self.reference not in kept:
            kept.append(self.reference)
        return PhotoSet(
            entries=tuple(self.entries[index] for index in kept),
            thumbnails=tuple(self.thumbnails[index] for index in kept),
            sizes=tuple(self.sizes[index] for index in kept),
            failures=self.failures,
            reference=None if self.reference is None else kept.index(self.reference),
            outside=self.outside,
        )


def thumbnail_side(photo_count: int) -> int:
    """Choose the long side to estimate at. It falls as photos are added, to keep them in about a gigabyte."""
    return 800 if photo_count <= 32 else int(np.clip(np.sqrt(3.5e8 / photo_count), 320, 640))


def read_photos(
    entries: Sequence[PhotoEntry],
    reference: PhotoEntry | None,
    *,
    workers: Workers,
    max_pixels: int,
    long_side: int | None = None,
) -> PhotoSet:
    """Read thumbnails of the photos, and of the reference if it is none of them.

    Raises:
        InputError: if the reference cannot be read, or no photo can. Other failures are only listed.
    """
    long_side = long_side or thumbnail_side(len(entries))
    outside = None
    if reference and reference not in entries:  # first, so that a bad one is refused at once
        outside = read_thumbnails([reference], long_side, Workers(), max_pixels)
    own = read_thumbnails(entries, long_side, workers, max_pixels)
    if outside:
        return PhotoSet(
            own.entries + outside.entries,
            own.thumbnails + outside.thumbnails,
            own.sizes + outside.sizes,
            own.failures,
            reference=len(own.entries),
            outside=True,
        )
    if reference and reference not in own.entries:
        failure = next(failure for failure in own.failures if failure.name == reference.name)
        raise InputError(failure.message, settings=failure.settings)
    index = own.entries.index(reference) if reference else None
    return PhotoSet(own.entries, own.thumbnails, own.sizes, own.failures, index)
