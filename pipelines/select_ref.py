"""`chroma select-ref`: which photo the others should be made to match."""

from dataclasses import dataclass
from os import PathLike
from pathlib import Path

from ..core.harmonize.estimate import choose_reference
from ..core.harmonize.photo_set import read_photos
from ..core.io.collection import Failure
from .job import open_input
from .settings.harmonizing import SelectSettings


@dataclass(frozen=True)
class PhotoScores:
    """How good a reference one photo would be. Higher is better."""

    name: str
    score: float | None  # None for a photo that was not a candidate
    exposure: float
    similarity: float | None  # to the other photos; None off the shortlist, or without DINOv2
    flaw: str | None


@dataclass(frozen=True)
class SelectResult:
    """What `select_reference` chose, and why."""

    reference: Path  # of a video: the one frame that is left in the cache
    photos: tuple[PhotoScores, ...]  # the reference first, then from better to worse
    failures: tuple[Failure, ...]
    notes: tuple[str, ...]


def select_reference(photos: str | PathLike[str], *, settings: SelectSettings | None = None) -> SelectResult:
    """Rank the photos of a folder, workspace or video, as `harmonize_photos` does when given no reference."""
    settings = settings or SelectSettings()
    workers, kept_frames = settings.workers(), list[Path]()
    with open_input(
        photos, None, settings, masks=settings.masks, frames=settings.frames, keep_frames=kept_frames
    ) as (collection, _):
        read = read_photos(collection.photos, None, workers=workers, max_pixels=settings.max_pixels)
        ranked = choose_reference(read, workers)
        kept_frames.append(ranked.reference_entry.path)
    return SelectResult(
        reference=ranked.reference_entry.path,
        photos=tuple(
            PhotoScores(name, score.total, score.exposure, score.similarity, score.flaw and score.flaw.value)
            for name, score in ranked.scores()
        ),
        failures=ranked.failures,
        notes=(*collection.notes, *ranked.notes),
    )
