"""`evaluate` on pictures that exist: against the truth, or against each other. `experiments` fits scenes.

Nothing here imports torch, unless LPIPS is computed.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from os import PathLike
from pathlib import Path

from ..core.errors import InputError, count, first_few, tell
from ..core.harmonize.agreement import NOTICEABLE, PhotoAgreement, measure_colour_agreement
from ..core.harmonize.correspondences import find_overlaps
from ..core.harmonize.photo_set import read_photos
from ..core.io.collection import Collection, Failure, PhotoEntry, open_collection
from ..core.io.hub import ModelUnavailableError
from ..core.runtime import MemoryBudget
from ..core.training.metrics import (
    MAX_PSNR,
    LpipsMetric,
    PairScores,
    ScoreRow,
    mean_scores,
    pair_by_name,
    score_files,
)
from .job import open_input
from .settings.harmonizing import AgreementSettings, CompareSettings, HarmonizingSettings
from .settings.reconstruction import ProtocolSettings


@dataclass(frozen=True)
class ScoreResult:
    """A table of scores against a ground truth."""

    protocol: str  # these three are for people to read
    split: str
    size: str
    lpips: str | None  # its network; None if it was not computed
    rows: tuple[ScoreRow, ...]
    failures: tuple[Failure, ...]  # pictures that are in no score
    notes: tuple[str, ...]


@dataclass(frozen=True)
class AgreementResult:
    """How far photos disagree on the colours of what they share."""

    protocol: str  # these three are for people to read
    split: str
    size: str
    difference: float  # ΔE at matched surfaces, the mean over pairs of photos
    flicker: float | None  # ΔE from each photo to the next; None if they are no sequence
    disagreeing: tuple[str, ...]  # the photos that differ visibly from the others, the worst first
    photos: tuple[PhotoAgreement, ...]  # all, the worst first
    failures: tuple[Failure, ...]
    notes: tuple[str, ...]


def compare_pictures(
    pictures: str | PathLike[str], truth: str | PathLike[str], *, settings: CompareSettings | None = None
) -> ScoreResult:
    """Score each picture against the truth of its name: PSNR, SSIM and LPIPS, plain and colour-corrected.

    Raises InputError if the folders do not pair up. A pair that cannot be scored is listed in the result.
    """
    settings = settings or CompareSettings()
    workers = settings.workers()
    with (
        open_collection(Path(pictures), settings.exclude, None, None, workers) as ours,
        open_collection(Path(truth), settings.exclude, settings.masks, None, workers) as true,
    ):
        pairs, unpaired = pair_by_name(ours, true)
        tell(notes := [*unpaired, *_folder_notes(ours, true)])
        lpips, no_lpips = load_lpips(settings)
        scored, failures = _score_pairs(pairs, lpips, settings)

    photos = {name: pair.scores for name, pair in scored.items()}
    rows = (ScoreRow("mean", mean_scores(list(photos.values())), photos),)
    notes += [*_pair_notes(scored), *no_lpips, *lpips_notes(lpips, rows)]
    return ScoreResult(
        protocol=f"{ours.root} against {true.root}, paired by name"
        + (", masked" if any(e.mask for e in true.photos) else ""),
        split=f"{len(photos):,} of the truth's {count(len(true.photos) + len(true.excluded), 'picture')}",
        size=describe_sizes([pair.shape for pair in scored.values()]),
        lpips=settings.lpips if lpips else None,
        rows=rows,
        failures=tuple(failures),
        notes=tuple(notes),
    )


def measure_agreement(
    photos: str | PathLike[str], *, settings: AgreementSettings | None = None
) -> AgreementResult:
    """Compare the colours that a folder's or workspace's photos give the same surfaces.

    Raises InputError for unusable input, which includes photos of which no two overlap.
    """
    settings = settings or AgreementSettings()
    workers = settings.workers()
    with open_input(photos, None, settings, masks=settings.masks) as (collection, _):
        read = read_photos(collection.photos, None, workers=workers, max_pixels=settings.max_pixels)
    names, tracks, notes = read.names, None, list[str]()
    if collection.workspace and collection.workspace.models:
        from ..core.sfm.model import read_tracks  # imports pycolmap

        tracks, notes = read_tracks(collection.workspace, names, read.sizes)

    overlaps = find_overlaps(read.thumbnails, 0, tracks, workers, settings.seed) if names[1:] else []
    if not overlaps:
        cause = read.failures[0].message if read.failures else f"{collection.root}: no two photos overlap"
        at_fault = read.failures[0].settings if read.failures else ()
        raise InputError(f"{cause}, so there is nothing to compare", settings=at_fault)
    agreement = measure_colour_agreement(names, overlaps)

    if alone := [photo.name for photo in agreement.photos if not photo.overlaps]:
        notes.append(f"not compared, as they overlap no other photo: {first_few(alone)}")
    return AgreementResult(
        protocol="CIE76 ΔE at matched surfaces, with no ground truth",
        split=f"{count(len(overlaps), 'overlapping pair')} among {count(len(names), 'photo')}",
        size=describe_sizes([thumbnail.rgb.shape for thumbnail in read.thumbnails]),
        difference=agreement.difference,
        flicker=agreement.flicker,
        disagreeing=tuple(photo.name for photo in agreement.photos if (photo.difference or 0) > NOTICEABLE),
        photos=agreement.photos,
        failures=read.failures,
        notes=(*collection.notes, *notes),
    )


def load_lpips(
    settings: CompareSettings | HarmonizingSettings | ProtocolSettings,
) -> tuple[LpipsMetric | None, list[str]]:
    """Load LPIPS if it is wanted. If its network cannot be had, a note says so and the scores go without."""
    try:
        return None if settings.lpips == "none" else LpipsMetric(settings.device, settings.workers()), []
    except ModelUnavailableError as error:
        return None, [f"no LPIPS: VGG-16's weights could not be had ({error}); go online once to get them"]


def lpips_notes(lpips: LpipsMetric | None, rows: Sequence[ScoreRow]) -> list[str]:
    """Explain a row that has no LPIPS although the network is there."""
    if lpips is None or all(row.scores.lpips is not None for row in rows):
        return []
    most, least = lpips.limits.max_pixels, lpips.limits.min_side
    return [f"no LPIPS for pictures over {most:,} pixels (pass --resolution), or under {least} a side"]


def describe_sizes(shapes: Sequence[tuple[int, ...]]) -> str:
    """Give the range of arrays' shapes, as `640 x 480` or `640 x 480 to 800 x 600`."""
    by_area = sorted({shape[:2] for shape in shapes}, key=lambda shape: (shape[0] * shape[1], shape))
    return " to ".join(dict.fromkeys(f"{width} x {height}" for height, width in (by_area[0], by_area[-1])))


def _score_pairs(
    pairs: Sequence[tuple[PhotoEntry, PhotoEntry]], lpips: LpipsMetric | None, settings: CompareSettings
) -> tuple[dict[str, PairScores], list[Failure]]:
    """Score the pairs in parallel. A bad one fails alone, unless no other is left."""
    budget, long_side, max_pixels = MemoryBudget(), settings.resolution, settings.max_pixels

    def attempt(pair: tuple[PhotoEntry, PhotoEntry]) -> PairScores | Failure:
        try:
            return score_files(*pair, lpips, long_side=long_side, max_pixels=max_pixels, budget=budget)
        except InputError as error:
            return Failure.of(pair[0].name, error)

    outcomes = list(settings.workers().map(attempt, pairs, "Scoring"))
    failures = [outcome for outcome in outcomes if isinstance(outcome, Failure)]
    scored = {pair[0].name: o for pair, o in zip(pairs, outcomes, strict=True) if isinstance(o, PairScores)}
    if not scored:
        others = "; no other pair can be scored either" if failures[1:] else ""
        raise InputError(failures[0].message + others, settings=failures[0].settings)
    return scored, failures


def _folder_notes(ours: Collection, true: Collection) -> list[str]:
    """Join the two folders' notes. A glob need only match in one of them."""
    both = [*ours.notes, *true.notes]
    return [note for note in dict.fromkeys(both) if "excludes none" not in note or both.count(note) > 1]


def _pair_notes(scored: dict[str, PairScores]) -> list[str]:
    notes = []
    if resized := sorted(name for name, pair in scored.items() if pair.resized):
        notes.append(f"the larger of each pair was reduced to the other's size: {first_few(resized)}")
    if equal := [name for name, pair in scored.items() if pair.scores.psnr >= MAX_PSNR]:
        notes.append(
            f"equal to the truth, which counts as {MAX_PSNR:.0f} dB in the mean: {first_few(equal)}; "
            "--exclude leaves a reference out"
        )
    return notes
