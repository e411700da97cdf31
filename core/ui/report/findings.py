"""What a run found out, stored as `findings.json` so that a report can be made later without the work.

Results get shared, so no stored text may tell where the user keeps their files. Messages for the console name
files as the user spelt them; `strip_paths` turns those into names relative to the input.
"""

import json
import os
import re
import time
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Literal

import numpy as np
from pydantic import BaseModel, FiniteFloat, PositiveInt

from ...io.collection import Collection, Failure
from ...io.manifests import AnyText, read_versioned

if TYPE_CHECKING:
    from ...harmonize.match import MatchSolution
    from ...harmonize.photo_set import PhotoSet
    from ...sfm.lens import Lens

FINDINGS = "findings.json"
OUTSIDER = ""  # stands for a reference that is none of the photos, as it may have the name of one

Stops = tuple[FiniteFloat, FiniteFloat, FiniteFloat]  # of exposure, warmth and tint

_WORD_START, _WORD_END = r"""(?<![^\s'"`(\[=])""", r"""(?![^\s'"`)\]:;,])"""
_OUTSIDE_PATH = re.compile(_WORD_START + r"(?:[A-Za-z]:|\.\.)?[\\/](?=\S)")  # its start: /, C:\ or ../
_FOLDERS = re.compile(r"(?:[^\s\\/]*[\\/])*")


class RankedPhoto(BaseModel):
    """How good a reference a photo would be."""

    name: AnyText
    score: FiniteFloat | None  # None for a photo that was not a candidate
    exposure: FiniteFloat
    similarity: FiniteFloat | None
    flaw: str | None


class LensRecord(BaseModel):
    """The COLMAP camera that a photo was undistorted from, and the part of its frame that the photo shows."""

    model: str
    width: PositiveInt
    height: PositiveInt
    params: list[FiniteFloat]
    size: tuple[PositiveInt, PositiveInt] | None = None  # the photo's, if it is not the camera's
    window: tuple[FiniteFloat, FiniteFloat, FiniteFloat, FiniteFloat] = (0, 0, 1, 1)
    circle: tuple[FiniteFloat, FiniteFloat, FiniteFloat] | None = None

    @classmethod
    def of(cls, lens: "Lens") -> "LensRecord":
        """Record a lens."""
        camera = lens.camera
        return cls(
            model=camera.model_name,
            width=camera.width,
            height=camera.height,
            params=camera.params.tolist(),
            size=None if lens.size == (camera.width, camera.height) else lens.size,
            window=lens.window,
            circle=lens.circle,
        )


class Findings(BaseModel):
    """The content of `findings.json`."""

    format: str = "chroma3d-findings"
    version: Literal[1] = 1
    ranking: list[RankedPhoto] = []  # the reference first; empty if the user named it
    matches: list[tuple[AnyText, AnyText, FiniteFloat]] | None = None  # None if none were sought
    stops: dict[AnyText, tuple[Stops, Stops]] = {}  # before and after, at the matches of each linked photo
    lenses: list[LensRecord] = []  # one for each photo of a scene
    seconds: dict[str, FiniteFloat] = {}  # by stage, in order
    notes: list[AnyText] = []

    @classmethod
    def of(
        cls,
        collection: Collection,
        photos: "PhotoSet",
        *,
        solution: "MatchSolution | None" = None,
        stops: np.ndarray | None = None,
        lenses: Iterable["Lens"] = (),
        seconds: Mapping[str, float] | None = None,
        notes: Sequence[str] = (),
    ) -> "Findings":
        """Put the findings together from the results of a run's stages.

        Args:
            photos: Those that the reference was chosen from.
            solution: What matches between `photos` gave, if any were sought.
            stops: As a solution has them, for grids that were made without one.
            lenses: Each posed photo's, in the scene's order.
            seconds: As a `StageTimer` measured them.
            notes: As the console shows them. Their paths are stripped here.
        """
        names, extents = [*photos.own_names, OUTSIDER], sorted(solution.pairs.items() if solution else ())
        matches = [
            (names[first], names[second], round(float(extent), 3)) for (first, second), extent in extents
        ]
        return cls(
            ranking=[
                RankedPhoto(
                    name=name, score=s.total, exposure=s.exposure, similarity=s.similarity, flaw=s.flaw
                )
                for name, s in photos.scores()
            ],
            matches=matches if solution else None,
            stops=_measured_stops(photos.own_names, solution.stops if solution else stops),
            lenses=list(map(LensRecord.of, lenses)),
            seconds=dict(seconds or {}),
            notes=[strip_paths(note, collection) for note in notes],
        )

    def encode(self) -> bytes:
        """Return the content of the file."""
        content = self.model_dump(exclude=None if self.stops else {"stops"})
        content["lenses"] = [lens.model_dump(exclude_defaults=True) for lens in self.lenses]
        return json.dumps(content).encode() + b"\n"


def _measured_stops(names: Sequence[str], stops: np.ndarray | None) -> dict[str, tuple[Stops, Stops]]:
    rows = zip(names, () if stops is None else stops, strict=False)  # an outside reference has no name
    return {name: own.round(3).tolist() for name, own in rows if np.isfinite(own).all()}


def read_findings(records: Path) -> Findings:
    """Read the findings in a job's folder of records. A folder without any gives empty ones."""
    path = records / FINDINGS
    return read_versioned(path, Findings, "the findings of a run") if path.exists() else Findings()


class StageTimer:
    """Measures the wall-clock time of a pipeline's stages."""

    def __init__(self) -> None:
        self.seconds: dict[str, float] = {}  # by stage, in the order that they first ended

    @contextmanager
    def stage(self, name: str) -> Iterator[None]:
        """Add the time that the block takes to that of the named stage, even if the block raises."""
        start = time.perf_counter()
        try:
            yield
        finally:
            self.seconds[name] = round(self.seconds.get(name, 0) + time.perf_counter() - start, 3)


def strip_paths(message: str, collection: Collection) -> str:
    """Make a message fit to store: files of the input get names relative to it, and others bare names."""
    message = _relative_to_input(message, collection)
    kept, position = [], 0
    for word in re.finditer(_WORD_START + r"(?=\S)", message):
        if word.start() >= position and _is_outside_path(message[word.start() :], collection):
            kept.append(message[position : word.start()])
            position = _start_of_name(message, word.start())
    return "".join(kept) + message[position:]


def failure_reason(failure: Failure, collection: Collection) -> str:
    """Say why a photo failed, fit to store beside its name: without its own path, or any other."""
    return strip_paths(failure.message.removeprefix(f"{collection.folder / failure.name}: "), collection)


def _relative_to_input(message: str, collection: Collection) -> str:
    """Drop the input's folder from the paths within it, and call the input itself by its name."""
    folders = [collection.root, *([collection.frames] if collection.frames else [])]
    spellings = {str(path) for f in folders for path in (f, f.absolute(), f.resolve()) if path.name}
    if not spellings:
        return message
    alternatives = "|".join(map(re.escape, sorted(spellings, key=len, reverse=True)))
    name = collection.root.absolute().name
    pattern = rf"{_WORD_START}(?:{alternatives})(?:([\\/])|{_WORD_END})"
    return re.sub(pattern, lambda found: "" if found[1] else name, message)


def _is_outside_path(text: str, collection: Collection) -> bool:
    """Tell whether `text` begins with an absolute path, or with a folder here that is not the input's."""
    if _OUTSIDE_PATH.match(text):
        return True
    folder, *rest = re.split(r"[\\/]", text, maxsplit=1)
    if not rest or not os.path.isdir(folder):  # noqa: PTH112  (it takes any text)
        return False
    return not any((home / folder).is_dir() for home in (collection.root, collection.folder))


def _start_of_name(message: str, start: int) -> int:
    """Find where the last part of the path at `start` begins. Folders that exist may have spaces in them."""
    ends = [start + separator.end() for separator in re.finditer(r"[\\/]", message[start:])]
    existing = max((end for end in ends if os.path.isdir(message[start:end])), default=start)  # noqa: PTH112
    folders = _FOLDERS.match(message, existing)
    assert folders  # it matches the empty string too
    return folders.end()
