"""`chroma select-ref`: which photo the others should be made to match."""

from dataclasses import dataclass
from os import PathLike
from pathlib import Path

from ..core.collection.finding import Failure, find_photos
from ..core.collection.thumbnails import read_thumbnails
from ..core.harmonize.match import thumbnail_side
from ..core.reference.ranking import rank_references
from .settings import ReadSettings


class SelectSettings(ReadSettings):
    masks: Path | None = None


@dataclass(frozen=True)
class PhotoScores:
    name: str
    score: float | None  # None for a photo that was not a candidate
    exposure: float
    similarity: float | None
    flaw: str | None


@dataclass(frozen=True)
class SelectResult:
    reference: Path
    photos: tuple[PhotoScores, ...]  # the reference first, then from better to worse
    failures: tuple[Failure, ...]
    notes: tuple[str, ...]


def select_reference(photos: str | PathLike[str], *, settings: SelectSettings | None = None) -> SelectResult:
    """Rank the photos of a folder or COLMAP workspace, as `harmonize_photos` does when given no reference."""
    settings = settings or SelectSettings()
    workers = settings.workers()
    collection = find_photos(Path(photos), settings.exclude, settings.masks)
    side = thumbnail_side(len(collection.photos))
    previews = read_thumbnails(collection.photos, side, workers, settings.max_pixels)
    ranking = rank_references(previews.thumbnails, workers=workers)

    order = sorted(range(len(ranking.scores)), key=lambda i: (i != ranking.best, ranking.scores[i].rank()))
    ranked = ((previews.entries[i].name, ranking.scores[i]) for i in order)
    return SelectResult(
        reference=previews.entries[ranking.best].path,
        photos=tuple(PhotoScores(name, s.total, s.exposure, s.similarity, s.flaw) for name, s in ranked),
        failures=previews.failures,
        notes=(*collection.notes, *([ranking.note] if ranking.note else [])),
    )
