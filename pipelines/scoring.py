"""What the three kinds of evaluation that have a ground truth share: their result, LPIPS and `--out`."""

import sys
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Literal

import numpy as np
from pydantic import TypeAdapter

from ..core.collection.finding import Collection, Entry, Failure
from ..core.errors import InputError
from ..core.output.folder import Output, open_output
from ..core.output.guard import check_apart
from ..core.output.naming import records_folder
from ..core.photos.thumbnail import Thumbnail
from ..core.render.files import png_names
from ..core.scores.lpips import MAX_PIXELS, MIN_SIDE, Lpips, NoLpips
from ..core.scores.metrics import Scores, can_score, mean_scores, score
from .job import fingerprint, input_folders
from .settings import ReadSettings

if TYPE_CHECKING:
    from ..core.scene.views import View

LpipsChoice = Literal["vgg", "alex", "none"]
_POSES_AND_SPLITS = ("test.txt", "*.[tT][sS][vV]", "*/pose/*.txt", "*/intrinsics/*.txt")


@dataclass(frozen=True)
class ScoreRow:
    name: str
    scores: Scores  # the mean over `photos`
    photos: dict[str, Scores]
    seconds: float | None = None  # to make the scene, on the clock
    fitted_to: tuple[str, ...] = ()  # the photos that the scene was made from


@dataclass(frozen=True)
class ScoreResult:
    protocol: str  # these three are for people to read
    split: str
    size: str
    lpips: str | None  # its network; None if it was not computed
    rows: tuple[ScoreRow, ...]
    failures: tuple[Failure, ...]  # pictures that are in no score
    notes: tuple[str, ...]


def load_lpips(choice: LpipsChoice, device: str) -> tuple[Lpips | None, list[str]]:
    """The network, or a note that says why there is none."""
    try:
        return None if choice == "none" else Lpips(choice, device), []
    except NoLpips as reason:
        return None, [f"no LPIPS: {reason}"]


def lpips_limits(lpips: Lpips | None, rows: Sequence[ScoreRow]) -> list[str]:
    if lpips is None or all(row.scores.lpips is not None for row in rows):
        return []
    return [
        f"no LPIPS for pictures over {MAX_PIXELS:,} pixels (pass --resolution), or under {MIN_SIDE} a side"
    ]


def describe_sizes(shapes: Sequence[tuple[int, ...]]) -> str:
    """`640 x 480`, or `640 x 480 to 800 x 600`, from arrays' shapes."""
    by_area = sorted({shape[:2] for shape in shapes}, key=lambda shape: (shape[0] * shape[1], shape))
    return " to ".join(dict.fromkeys(f"{width} x {height}" for height, width in (by_area[0], by_area[-1])))


def tell(settings: ReadSettings, text: str) -> None:
    if settings.progress:
        print(text, file=sys.stderr)


class Examiner:
    """Holds the test views, scores each method's pictures of them, and keeps both if there is an `output`."""

    def __init__(self, truth: Sequence["View"], lpips: Lpips | None, output: Output | None) -> None:
        for view in truth:
            if not can_score(view.rgb.shape, view.valid):
                raise InputError(f"{view.name}: is held out, but is wholly masked or too small to score")
        self._truth, self._lpips, self._output = truth, lpips, output

    def row(
        self, name: str, pictures: Sequence[np.ndarray], seconds: float, fitted_to: Sequence[Entry]
    ) -> ScoreRow:
        """`pictures` are [h, w, 3] uint8, as a file would hold them."""
        pairs = list(zip(pictures, self._truth, strict=True))
        self._keep({"truth": self._truth, name: [replace(true, rgb=rgb, valid=None) for rgb, true in pairs]})
        photos = {
            true.name: score(_unit(rgb), _unit(true.rgb), true.valid, self._lpips) for rgb, true in pairs
        }
        names = tuple(entry.name for entry in fitted_to)
        return ScoreRow(name, mean_scores(list(photos.values())), photos, seconds, names)

    def remember(self, row: ScoreRow, remarks: Sequence[str] = ()) -> None:
        """So that the same command need not fit the row's scene again after an interruption."""
        if self._output:
            self._output.journal.note(row.name, [asdict(row), remarks, self._lpips is not None])

    def recall(self, name: str) -> tuple[ScoreRow, list[str]] | None:
        """What `remember` was given, if the row's pictures are still there."""
        output = self._output
        if output is None or name not in output.journal.entries:
            return None
        fields, remarks, had_lpips = output.journal.entries[name]
        files = png_names(view.name for view in self._truth).values()
        whole = all(output.has(output.folder / folder / file) for folder in ("truth", name) for file in files)
        if not whole or had_lpips != (self._lpips is not None):
            return None
        return TypeAdapter(ScoreRow).validate_python(fields), remarks

    def _keep(self, folders: Mapping[str, Sequence["View"]]) -> None:
        from ..core.experiments.staging import encode_view  # imports torch

        if output := self._output:
            files = png_names(view.name for view in self._truth)
            for folder, views in folders.items():
                for view in views:
                    target = output.folder / folder / files[view.name]
                    if folder != "truth" or not output.has(target):
                        output.write(target, encode_view(view))


@contextmanager
def open_pictures(
    out: Path | None,
    inputs: Sequence[Collection],
    command: str,
    settings: ReadSettings,
    *,
    others: Sequence[Path],
    overwrite: bool,
) -> Iterator[Output | None]:
    """`others` are the files that are read besides the data sets'."""
    if out is None:
        yield None
        return
    photos = [entry for collection in inputs for entry in collection.photos]
    folders = [folder for collection in inputs for folder in input_folders(collection, collection.photos)]
    files = [*others, *(file for collection in inputs for file in _dataset_files(collection))]
    records = records_folder(out, is_workspace=False)
    for place in (out, records):
        check_apart(place, folders, files)
    job = fingerprint(command, settings, [entry.name for entry in photos], files)
    with open_output(out, records, job, overwrite=overwrite) as output:
        yield output


def _dataset_files(collection: Collection) -> list[Path]:
    """Photos, masks, poses and splits."""
    root, workspace = collection.root, collection.workspace
    files = collection.sources() + [root / name for name in (workspace.model_files if workspace else ())]
    for folder in [root, root.resolve().parent] if root.resolve().name == "dense" else [root]:
        files += sorted(file for pattern in _POSES_AND_SPLITS for file in folder.glob(pattern))
    return files


def _unit(rgb: np.ndarray) -> np.ndarray:
    return Thumbnail(rgb).unit_rgb().clip(0, 1)
