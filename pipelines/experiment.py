"""`chroma evaluate --experiment`: CHROMA's table 1. Does harmonizing first make a plain splat fit better?"""

import time
from collections.abc import Sequence
from dataclasses import dataclass, replace
from os import PathLike
from pathlib import Path
from typing import Literal

import numpy as np
import torch
from pydantic import Field, NonNegativeInt

from ..core.collection.finding import Collection, Entry
from ..core.collection.pairing import pair_names
from ..core.collection.thumbnails import read_thumbnails
from ..core.errors import InputError
from ..core.experiments.datasets import Dataset, find_dataset, load_dataset
from ..core.experiments.points import with_own_points
from ..core.experiments.transfer import transfer_grid
from ..core.fit.fitting import Fit
from ..core.fit.settings import QUALITIES, FitSettings
from ..core.harmonize.match import thumbnail_side
from ..core.harmonize.methods import harmonize_grids
from ..core.network.weights import Weights, read_weights
from ..core.poses.capture import load_capture
from ..core.poses.model import model_tracks
from ..core.reference.ranking import rank_references
from ..core.render.drawing import draw
from ..core.resources import available_memory
from ..core.running.memory import Job, check_memory
from ..core.running.stepping import run_steps
from ..core.running.threads import thread_limit
from ..core.scene.views import Capture, View
from ..core.wording import count, first_few
from ..kernels.rasterize.render import choose_backend
from ..kernels.slicing.arrays import apply_grid
from .job import locate_reference
from .scoring import (
    Examiner,
    LpipsChoice,
    ScoreResult,
    ScoreRow,
    describe_sizes,
    load_lpips,
    lpips_limits,
    open_pictures,
    tell,
)
from .settings import ReadSettings

Grids = dict[str, np.ndarray]  # by the photos' names; one that has none stays as it is


class HarmonizingSettings(ReadSettings):
    method: Literal["auto", "network", "match"] = "auto"  # these two are the harmonizer's
    weights: str | Path | None = None
    quality: Literal["draft", "standard", "high"] = "standard"  # and these four the fit's
    gaussians: int | None = Field(default=None, ge=100)
    resolution: int | None = Field(default=None, ge=32)
    steps: int | None = Field(default=None, ge=1)
    lpips: LpipsChoice = "vgg"
    masks: Path | None = None
    seed: NonNegativeInt = 0
    overwrite: bool = False


@dataclass(frozen=True)
class _Treatment:
    name: str
    grids: Grids
    seconds: float  # that it took to find them
    plan: FitSettings


def evaluate_harmonizing(
    photos: str | PathLike[str],
    truth: str | PathLike[str] | None = None,
    out: str | PathLike[str] | None = None,
    *,
    ref: str | PathLike[str] | None = None,
    settings: HarmonizingSettings | None = None,
) -> ScoreResult:
    """Fit a plain splat scene to the photos as they are, and corrected in three ways; score held-out views.

    `truth` holds consistent versions of the photos, to score against. `out` keeps the scored pictures.
    Raises InputError for unusable input.
    """
    settings = settings or HarmonizingSettings()
    if settings.method == "match" and settings.weights is not None:
        raise InputError("--weights: needs the network, which --method match does not use")
    weights = None if settings.method == "match" else read_weights(settings.weights)
    collection = find_dataset(Path(photos), settings.exclude, settings.masks)
    clean = None if truth is None else find_dataset(Path(truth), (), None)
    reference = None if ref is None else locate_reference(Path(ref), collection, settings.max_pixels)
    device, workers = choose_backend(settings.device)[0], settings.workers()
    inputs, kept = [collection, *([clean] if clean else [])], None if out is None else Path(out)
    command = f"experiment {reference.name if reference else ''} {weights.sha256 if weights else ''}"
    others = [reference.path] if reference else []

    with (
        open_pictures(kept, inputs, command, settings, others=others, overwrite=settings.overwrite) as output,
        thread_limit(workers.threads),
    ):
        dataset = load_dataset(
            collection, workers=workers, seed=settings.seed, max_pixels=settings.max_pixels
        )
        if reference in dataset.test:
            raise InputError(f"{ref}: is held out ({dataset.split}); choose another --ref")
        preset = QUALITIES[settings.quality].for_views(len(dataset.train))
        plan = preset.overridden(settings.gaussians, settings.resolution, settings.steps)
        plan = replace(plan, appearance="none", seed=settings.seed)
        held_out = _in_truth(dataset, clean) if clean else dataset.test
        test, shift = _load(dataset, held_out, {}, plan, settings)
        lpips, why_not = load_lpips(settings.lpips, settings.device)
        notes = [*dataset.notes, *why_not]
        examiner = Examiner(test.views, lpips, output)
        reference, treatments = _treatments(dataset, reference, weights, plan, settings)
        rows = [_try(each, dataset, test.views, shift, examiner, device, settings) for each in treatments]

    if clean is None:
        notes.append("with no TRUTH, each held-out photo has its own look: compare the CC scores")
    against = clean.root if clean else "the held-out photos as they are"
    return ScoreResult(
        protocol=f"CHROMA's table 1: plain fits of {count(plan.gaussians, 'Gaussian')} in "
        f"{count(plan.steps, 'step')} on the {device.type}, seed {settings.seed}; "
        f"method {settings.method}, reference {reference.name}; against {against}",
        split=dataset.split,
        size=describe_sizes([view.rgb.shape for view in test.views]),
        lpips=settings.lpips if lpips else None,
        rows=tuple(rows),
        failures=(),
        notes=(*notes, *lpips_limits(lpips, rows)),
    )


def _in_truth(dataset: Dataset, clean: Collection) -> list[Entry]:
    """The held-out photos, with their names and masks but the truth's pixels."""
    paths = {entry.name: entry.path for entry in clean.photos}
    partner = pair_names([entry.name for entry in dataset.test], paths)
    if missing := [entry.name for entry in dataset.test if entry.name not in partner]:
        raise InputError(
            f"{clean.root}: lacks the held-out {first_few(missing)}; add them under those names "
            "(suffixes may differ), or leave TRUTH out"
        )
    return [replace(entry, path=paths[partner[entry.name]]) for entry in dataset.test]


def _treatments(
    dataset: Dataset,
    reference: Entry | None,
    weights: Weights | None,
    plan: FitSettings,
    settings: HarmonizingSettings,
) -> tuple[Entry, list[_Treatment]]:
    """The reference, and the table's rows. No held-out photo has a part in either."""
    workers, start = settings.workers(), time.perf_counter()
    outside = [reference] if reference and reference not in dataset.train else []
    entries = [*dataset.train, *outside]
    previews = read_thumbnails(entries, thumbnail_side(len(entries)), workers, settings.max_pixels)
    if previews.failures:
        raise InputError(f"{previews.failures[0].message}; leave it out with --exclude")
    check_memory(Job(previews.sizes, plan.long_side, plan.gaussians), available_memory(), "this machine")
    thumbnails, names = previews.thumbnails, [entry.name for entry in dataset.train]
    index = entries.index(reference) if reference else rank_references(thumbnails, workers=workers).best
    chosen = time.perf_counter()

    others = [(number, name) for number, name in enumerate(names) if number != index]
    transferred = {name: transfer_grid(thumbnails[number], thumbnails[index]) for number, name in others}
    middle = time.perf_counter()
    grids = harmonize_grids(
        thumbnails,
        index,
        weights,
        matching=settings.method != "network",
        tracks=model_tracks(dataset.model, names),
        workers=workers,
        seed=settings.seed,
    ).grids
    harmonizing = chosen - start + time.perf_counter() - middle
    return entries[index], [
        _Treatment("uncorrected", {}, 0, plan),
        _Treatment("colour-transfer", transferred, middle - start, plan),
        _Treatment("learned-grids", {}, 0, replace(plan, appearance="grids")),
        _Treatment("harmonized", {name: grids[number] for number, name in others}, harmonizing, plan),
    ]


def _load(
    dataset: Dataset, entries: Sequence[Entry], grids: Grids, plan: FitSettings, settings: ReadSettings
) -> tuple[Capture, np.ndarray]:
    return load_capture(
        dataset.model,
        entries,
        plan.long_side,
        workers=settings.workers(),
        recolour=lambda name, rgb: apply_grid(grids[name], rgb) if name in grids else rgb,
        max_pixels=settings.max_pixels,
    )


def _try(
    treatment: _Treatment,
    dataset: Dataset,
    test: Sequence[View],
    shift: np.ndarray,
    examiner: Examiner,
    device: torch.device,
    settings: ReadSettings,
) -> ScoreRow:
    if recalled := examiner.recall(treatment.name):
        return recalled[0]
    tell(settings, f"Scene: {treatment.name}")
    start = time.perf_counter()
    capture, own_shift = _load(dataset, dataset.train, treatment.grids, treatment.plan, settings)
    fit = Fit(with_own_points(capture, settings.workers()), None, treatment.plan, device)
    run_steps(fit, lambda: None, progress=settings.progress)
    splats = fit.result().splats
    seconds = treatment.seconds + time.perf_counter() - start
    splats = replace(splats, means=splats.means + torch.from_numpy(own_shift - shift).float())
    pictures = [draw(splats, view.camera).rgb8() for view in test]
    row = examiner.row(treatment.name, pictures, seconds, dataset.train)
    examiner.remember(row)
    return row
