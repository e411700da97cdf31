"""`chroma evaluate PHOTOS`: how far photos disagree on what they share, with no ground truth."""

from dataclasses import dataclass
from os import PathLike
from pathlib import Path

from pydantic import NonNegativeInt

from ..core.collection.finding import Failure, find_photos
from ..core.collection.thumbnails import read_thumbnails
from ..core.errors import InputError
from ..core.harmonize.match import thumbnail_side
from ..core.matching.graph import find_overlaps
from ..core.scores.agreement import NOTICEABLE, PhotoAgreement, measure
from ..core.wording import count, first_few
from .scoring import describe_sizes
from .settings import ReadSettings


class AgreementSettings(ReadSettings):
    masks: Path | None = None
    seed: NonNegativeInt = 0


@dataclass(frozen=True)
class AgreementResult:
    protocol: str  # these three are for people to read
    split: str
    size: str
    difference: float  # ΔE at matched surfaces, the mean over pairs of photos
    flicker: float | None  # ΔE from each photo to the next; None if they are no sequence
    disagreeing: tuple[str, ...]  # the photos that differ visibly from the others, the worst first
    photos: tuple[PhotoAgreement, ...]  # all, the worst first
    failures: tuple[Failure, ...]
    notes: tuple[str, ...]


def measure_agreement(
    photos: str | PathLike[str], *, settings: AgreementSettings | None = None
) -> AgreementResult:
    """Compare the colours that a folder's or workspace's photos give the same surfaces.

    Raises InputError for unusable input, which includes photos of which no two overlap.
    """
    settings = settings or AgreementSettings()
    workers, collection = settings.workers(), find_photos(Path(photos), settings.exclude, settings.masks)
    side = thumbnail_side(len(collection.photos))
    previews = read_thumbnails(collection.photos, side, workers, settings.max_pixels)
    names, tracks, notes = [entry.name for entry in previews.entries], None, list[str]()
    if collection.workspace and collection.workspace.models:
        from ..core.colmap.tracks import read_tracks

        tracks, notes = read_tracks(collection.workspace, names, previews.sizes)

    overlaps = find_overlaps(previews.thumbnails, 0, tracks, workers, settings.seed) if names[1:] else []
    if not overlaps:
        cause = (
            previews.failures[0].message if previews.failures else f"{collection.root}: no two photos overlap"
        )
        raise InputError(f"{cause}, so there is nothing to compare")
    found = measure(names, overlaps)
    if alone := [photo.name for photo in found.photos if not photo.overlaps]:
        notes.append(f"not compared, as they overlap no other photo: {first_few(alone)}")
    return AgreementResult(
        protocol="CIE76 ΔE at matched surfaces, with no ground truth",
        split=f"{count(len(overlaps), 'overlapping pair')} among {count(len(names), 'photo')}",
        size=describe_sizes([thumbnail.rgb.shape for thumbnail in previews.thumbnails]),
        difference=found.difference,
        flicker=found.flicker,
        disagreeing=tuple(photo.name for photo in found.photos if (photo.difference or 0) > NOTICEABLE),
        photos=found.photos,
        failures=previews.failures,
        notes=(*collection.notes, *notes),
    )
