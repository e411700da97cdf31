"""`evaluate PICTURES TRUTH`, in both programs: score two folders' pictures, paired by name."""

from os import PathLike
from pathlib import Path

from pydantic import Field

from ..core.collection.finding import Entry, Failure, find_photos
from ..core.errors import InputError
from ..core.photos.reading import read_header
from ..core.resources import MemoryBudget
from ..core.scores.metrics import MAX_PSNR, Scores, mean_scores, score
from ..core.scores.pairs import pair_up, read_pair
from ..core.wording import count, first_few
from .scoring import LpipsChoice, ScoreResult, ScoreRow, describe_sizes, load_lpips, lpips_limits
from .settings import ReadSettings

_BYTES_PER_PIXEL = 120


class CompareSettings(ReadSettings):
    resolution: int | None = Field(default=None, ge=32)  # the longer side to reduce both to
    lpips: LpipsChoice = "vgg"
    masks: Path | None = None  # for the truth


def compare_pictures(
    pictures: str | PathLike[str], truth: str | PathLike[str], *, settings: CompareSettings | None = None
) -> ScoreResult:
    """PSNR, SSIM and LPIPS, plain and colour-corrected, of each picture against the truth of its name.

    Raises InputError if the folders do not pair up. A pair that cannot be scored is listed in the result.
    """
    settings = settings or CompareSettings()
    ours = find_photos(Path(pictures), settings.exclude)
    true = find_photos(Path(truth), settings.exclude, settings.masks)
    pairs, notes = pair_up(ours, true)
    both = [*ours.notes, *true.notes]  # a glob need only match in one of the two
    notes += [
        note for note in dict.fromkeys(both) if not note.startswith("--exclude") or both.count(note) > 1
    ]
    lpips, why_not = load_lpips(settings.lpips, settings.device)
    budget, shapes, resized = MemoryBudget(), [], set()

    def compare(entries: tuple[Entry, Entry]) -> Scores | Failure:
        name = entries[0].name
        try:
            headers = [read_header(entry.path, settings.max_pixels) for entry in entries]
            with budget.reserve(_BYTES_PER_PIXEL * max(header.width * header.height for header in headers)):
                pair = read_pair(*entries, settings.resolution, settings.max_pixels)
                shapes.append(pair.truth.shape)
                if pair.resized:
                    resized.add(name)
                return score(pair.picture, pair.truth, pair.valid, lpips)
        except InputError as error:
            return Failure(name, str(error))

    outcomes = list(settings.workers().map(compare, pairs, "Scoring"))
    failures = tuple(outcome for outcome in outcomes if isinstance(outcome, Failure))
    photos = {pair[0].name: o for pair, o in zip(pairs, outcomes, strict=True) if isinstance(o, Scores)}
    if not photos:
        raise InputError(
            failures[0].message + ("; no other pair can be scored either" if failures[1:] else "")
        )
    if resized:
        notes.append(f"the larger of each pair was reduced to the other's size: {first_few(sorted(resized))}")
    if equal := [name for name, scores in photos.items() if scores.psnr >= MAX_PSNR]:
        notes.append(
            f"equal to the truth, which counts as {MAX_PSNR:.0f} dB in the mean: {first_few(equal)}; "
            "--exclude leaves a reference out"
        )
    rows = (ScoreRow("mean", mean_scores(list(photos.values())), photos),)
    return ScoreResult(
        protocol=f"{ours.root} against {true.root}, paired by name" + (", masked" if settings.masks else ""),
        split=f"{len(photos):,} of the truth's {count(len(true.photos) + len(true.excluded), 'picture')}",
        size=describe_sizes(shapes),
        lpips=settings.lpips if lpips else None,
        rows=rows,
        failures=failures,
        notes=(*notes, *why_not, *lpips_limits(lpips, rows)),
    )
