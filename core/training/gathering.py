"""From the user's folders to what is trained on and what is held out."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import torch

from ..errors import InputError
from ..workers import Workers
from .fitted import fitted_geometry
from .geometry import Geometry
from .recorded import RecordedGeometry, is_recorded
from .sampling import SOURCE_SIDES, Corpus, Posed
from .scenes import MIN_TO_HOLD_OUT, Scene, find_scenes, find_singles, hold_out
from .team import Team


@dataclass(frozen=True)
class Gathered:
    paired: Corpus
    held_out: Corpus
    captures: Sequence[Scene]  # for the rendering loss; they have no geometry yet
    notes: Sequence[str]


def gather(scenes: Sequence[Path], singles: Sequence[Path], unpaired: Sequence[Path], side: int) -> Gathered:
    """Quick: only a few headers of each scene are read."""
    notes: list[str] = []

    def scenes_in(roots: Sequence[Path]) -> list[Scene]:
        found = [find_scenes(root, SOURCE_SIDES * side) for root in roots]
        notes.extend(note for _, skipped in found for note in skipped)
        return _distinct([scene for usable, _ in found for scene in usable])

    kept, held = hold_out(scenes_in(scenes))
    photos = [photo for root in singles for photo in find_singles(root, SOURCE_SIDES * side)]
    kept_photos, held_photos = hold_out(_distinct(photos))
    if not held and not held_photos:
        notes.append(f"no validation: it takes {MIN_TO_HOLD_OUT} paired scenes or single photos")
    barred = {scene.root.resolve() for scene in held}
    captures = [scene for scene in scenes_in(unpaired) if scene.root.resolve() not in barred]
    if unpaired and not captures:
        raise InputError(f"{unpaired[0]}: holds only scenes that are held out for validation")
    return Gathered(Corpus(kept, kept_photos), Corpus(held, held_photos), captures, [*dict.fromkeys(notes)])


def pose_captures(
    gathered: Gathered, side: int, team: Team, device: torch.device, workers: Workers
) -> tuple[list[Posed], list[str]]:
    """The captures that have or can get a geometry, and why each other one cannot."""
    captures = gathered.captures
    outcomes: dict[int, Geometry | str] = {}
    # Each process starts elsewhere, and finds in the cache what the others have done.
    start, quiet = team.rank * len(captures) // team.size, Workers(workers.threads)
    with workers.progress(len(captures), "Finding geometry") as bar:
        for index in (*range(start, len(captures)), *range(start)):
            scene = captures[index]
            try:
                recorded = RecordedGeometry.of(scene, side) if is_recorded(scene) else None
                outcomes[index] = recorded or fitted_geometry(scene, side, device, quiet)
            except InputError as error:
                outcomes[index] = str(error)
            bar.update()

    steady = {scene.root.resolve() for scene in gathered.paired.scenes}
    posed, reasons = [], []
    for index, scene in enumerate(captures):
        if isinstance(outcome := outcomes[index], str):
            reasons.append(outcome)
        else:
            posed.append(Posed(scene.name, outcome, paired=scene.root.resolve() in steady))
    if captures and not posed:
        raise InputError(f"{reasons[0]}; that leaves --unpaired no usable scene")
    return posed, [f"{reason}; the rendering loss goes without this scene" for reason in reasons]


def _distinct(scenes: Sequence[Scene]) -> list[Scene]:
    """A folder that is named twice, or lies within another, must not be both trained on and held out."""
    return list({(scene.folder.resolve(), scene.photos): scene for scene in scenes}.values())
