"""`chroma train`: teach the harmonizing network from folders of scenes."""

import hashlib
import json
import sys
from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import asdict, dataclass, replace
from os import PathLike
from pathlib import Path
from typing import Any, Literal

import torch
from pydantic import BaseModel, ConfigDict, Field, NonNegativeInt, PositiveInt

from ..core.collection.finding import Failure
from ..core.errors import InputError
from ..core.feedforward.weights import open_checkpoint
from ..core.network.architecture import PRESETS
from ..core.network.model import Harmonizer
from ..core.network.weights import load_network, save_network
from ..core.output.guard import check_apart
from ..core.training.features import Features
from ..core.training.gathering import Gathered, gather, pose_captures
from ..core.training.loop import Task, train
from ..core.training.recipes import FEATURES, RECIPES, Recipe
from ..core.training.rendering import RenderingLoss
from ..core.training.run import LOGS, WEIGHTS, check_run, check_start, fingerprint
from ..core.training.sampling import Corpus, Posed, Sampler
from ..core.training.scenes import Scene
from ..core.training.team import Team, join_team
from ..core.training.trainer import Trainer, precision_for
from ..core.training.unposed import UnposedGeometry
from ..core.training.validation import Validation, validate
from ..core.wording import count
from ..core.workers import Workers
from ..kernels.rasterize.render import choose_backend
from .runs import hold_run


class TrainSettings(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", defer_build=True)

    preset: Literal["small", "paper"] = "small"
    singles: tuple[Path, ...] = ()  # folders of unrelated photos
    unpaired: tuple[Path, ...] = ()  # folders of real captures, for the rendering loss
    features: str = FEATURES  # that loss's network: a file or hub id
    geometry: str | Path | None = None  # its feed-forward network. None: recorded or fitted geometry
    weights: str | Path | None = None  # a file or hub id to start from. None: an untrained network
    steps: PositiveInt | None = None  # None: as `preset` says, like the next four
    batch: PositiveInt | None = None
    frames: tuple[int, int] | None = None
    learning_rate: float | None = Field(default=None, gt=0, allow_inf_nan=False)
    report_every: PositiveInt | None = None
    stop_at: PositiveInt | None = None  # pause after this step; the schedule stays that of `steps`
    seed: NonNegativeInt = 0
    overwrite: bool = False
    device: Literal["auto", "cpu", "cuda"] = "auto"
    threads: PositiveInt | None = None  # None: this process's share of the cores
    progress: bool = False  # on stderr


@dataclass(frozen=True)
class TrainResult:
    out: Path
    weights: Path
    logs: Path
    steps_done: int
    steps: int
    loss: float | None  # over the steps since the last report; None if this call took no step
    psnr: float | None  # on the held-out scenes; None if there are none, or no step was taken
    input_psnr: float | None  # the same, with no correction
    held_out: tuple[str, ...]
    rank: int  # under torchrun, only process 0 writes and validates
    notes: tuple[str, ...]
    failures: tuple[Failure, ...] = ()  # always empty: a photo that cannot be read is a note


def train_network(
    scenes: Sequence[str | PathLike[str]], out: str | PathLike[str], *, settings: TrainSettings | None = None
) -> TrainResult:
    """Train on the consistent scenes below the folders `scenes`, and keep the run in the folder `out`.

    Raises InputError for unusable input. After an interruption, the same call resumes.
    """
    settings, out, roots = settings or TrainSettings(), Path(out), [Path(root) for root in scenes]
    if not (roots or settings.singles or settings.unpaired):
        raise InputError("nothing to train on: name a folder of scenes, --singles or --unpaired")
    if settings.geometry is not None and not settings.unpaired:
        raise InputError("--geometry: serves the rendering loss, which needs --unpaired")
    check_apart(out, [*roots, *settings.singles, *settings.unpaired])
    check_start(out, settings.weights)
    with join_team(settings.device, settings.threads) as team:
        return _train(roots, out, settings, team)


def _train(roots: list[Path], out: Path, settings: TrainSettings, team: Team) -> TrainResult:
    recipe, model = _recipe(settings, team), _model(settings)
    side, speaks = model.architecture.side, settings.progress and team.leads
    gathered = gather(roots, settings.singles, settings.unpaired, side)
    held_out, rendering = gathered.held_out, _rendering_loss(settings, team) if gathered.captures else None
    job = _job(recipe, model, gathered, rendering, settings)
    check_run(out, job, overwrite=settings.overwrite)  # before the long wait for geometry
    posed, skipped = _pose(gathered, rendering, side, team, Workers(team.threads, speaks))
    corpus = replace(gathered.paired, posed=posed)

    def score() -> Validation | None:
        wanted = team.leads and (held_out.scenes or held_out.singles)
        return validate(model, held_out, recipe, team.device) if wanted else None

    with hold_run(out, job, overwrite=settings.overwrite) if team.leads else nullcontext():
        trainer = Trainer(model, recipe, team, rendering)
        if speaks:
            print(_describe(trainer, corpus), file=sys.stderr)
        sampler = Sampler(corpus, recipe, side, settings.seed, team.rank, team.size)
        task = Task(trainer, sampler, score, lambda path, _: save_network(path, model))
        outcome = train(task, out, stop_at=settings.stop_at, progress=speaks)
    return TrainResult(
        out=out,
        weights=out / WEIGHTS,
        logs=out / LOGS,
        steps_done=trainer.steps_done,
        steps=recipe.steps,
        loss=outcome.loss,
        psnr=outcome.psnr,
        input_psnr=outcome.input_psnr,
        held_out=tuple(scene.name for scene in (*held_out.scenes, *held_out.singles)),
        rank=team.rank,
        notes=(*gathered.notes, *skipped, *outcome.notes),
    )


def _recipe(settings: TrainSettings, team: Team) -> Recipe:
    preset = RECIPES[settings.preset]
    chosen = {"steps", "frames", "learning_rate", "report_every"}
    recipe = replace(preset, batch=team.batch(settings.batch, preset.batch))
    recipe = replace(recipe, **settings.model_dump(include=chosen, exclude_none=True))
    fewest, most = recipe.frames
    if not 2 <= fewest <= most:
        raise InputError(f"--frames {fewest} {most}: expected the fewest, at least 2, and then the most")
    return recipe


def _model(settings: TrainSettings) -> Harmonizer:
    if settings.weights is not None:
        return load_network(settings.weights).requires_grad_()
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(settings.seed % 2**64)
        return Harmonizer(PRESETS[settings.preset])


def _rendering_loss(settings: TrainSettings, team: Team) -> RenderingLoss:
    features, network = Features.load(settings.features, team.device), None
    if settings.geometry is not None:
        network = open_checkpoint(settings.geometry).load(team.device)
        network.recompute_activations()  # those of 24 views at full size would not fit a GPU
    return RenderingLoss(features, choose_backend(team.device.type)[0], network)


def _pose(
    gathered: Gathered, rendering: RenderingLoss | None, side: int, team: Team, workers: Workers
) -> tuple[list[Posed], list[str]]:
    if not (rendering and rendering.network):
        return pose_captures(gathered, side, team, rendering.device if rendering else team.device, workers)
    steady = {scene.root.resolve() for scene in gathered.paired.scenes}
    return [
        Posed(s.name, UnposedGeometry(s, side), s.root.resolve() in steady) for s in gathered.captures
    ], []


def _job(
    recipe: Recipe,
    model: Harmonizer,
    gathered: Gathered,
    rendering: RenderingLoss | None,
    settings: TrainSettings,
) -> dict[str, Any]:
    """All that decides the result. Photos count by name, so the data may move between machines."""

    def names(scenes: Sequence[Scene]) -> str:
        return hashlib.sha256(json.dumps([(s.name, s.photos) for s in scenes]).encode()).hexdigest()

    return {name: value for name, value in asdict(recipe).items() if name != "report_every"} | {
        "architecture": asdict(model.architecture),
        "weights": settings.weights and fingerprint(model),
        "seed": settings.seed,
        "scenes": names(gathered.paired.scenes),
        "singles": names(gathered.paired.singles),
        "unpaired": names(gathered.captures) if gathered.captures else None,
        "features": Path(settings.features).name if gathered.captures else None,
        "geometry": fingerprint(rendering.network) if rendering and rendering.network else None,
    }


def _describe(trainer: Trainer, corpus: Corpus) -> str:
    size = sum(parameter.numel() for parameter in trainer.model.parameters())
    device = trainer.team.device
    precision = str(precision_for(device)).removeprefix("torch.")
    return (
        f"Training {size / 1e6:.1f} M parameters on {trainer.team.size} x {device.type} in {precision}: "
        f"{count(len(corpus.scenes), 'scene')}, {count(len(corpus.singles), 'single photo')}, "
        f"{count(len(corpus.posed), 'scene')} with geometry"
    )
