"""The `optimize` method: pose the photos, harmonize them, and fit Gaussians to them."""

from contextlib import suppress
from dataclasses import replace
from typing import TYPE_CHECKING

import numpy as np
import torch

from ..core.collection.finding import Collection, Entry
from ..core.errors import InputError
from ..core.fit.fitting import Fit
from ..core.fit.settings import QUALITIES, FitSettings
from ..core.photos.reading import read_header
from ..core.poses.model import Poses
from ..core.report.findings import Stopwatch
from ..core.resources import available_memory
from ..core.running.checkpoint import Checkpoint
from ..core.running.memory import Job, check_memory
from ..core.running.stepping import run_steps
from ..core.scene.sparse import pinhole_model
from ..core.scene.store import Scene
from .building import Built, ReconstructSettings
from .preparation import Prepared, prepare_views

if TYPE_CHECKING:
    from .feedforward import Passed


def check_fit_memory(collection: Collection, device: torch.device, settings: ReconstructSettings) -> None:
    sizes, plan = [], _plan(settings, len(collection.photos))
    for entry in collection.photos:
        with suppress(InputError):  # reported when the photo is read
            header = read_header(entry.path, settings.max_pixels)
            sizes.append((header.width, header.height))
    job = Job(sizes, plan.long_side, plan.gaussians)
    check_memory(job, available_memory(), "this machine")
    if device.type == "cuda":
        check_memory(job, torch.cuda.get_device_properties(device).total_memory, "the GPU")


def prepare_photos(
    collection: Collection,
    reference: Entry | None,
    settings: ReconstructSettings,
    estimated: Poses | None = None,
) -> Prepared:
    return prepare_views(
        collection,
        reference,
        _plan(settings, len(collection.photos)).long_side,
        workers=settings.workers(),
        seed=settings.seed,
        max_pixels=settings.max_pixels,
        estimated=estimated,
    )


def prepare_refinement(collection: Collection, passed: "Passed", settings: ReconstructSettings) -> Prepared:
    """Views that start from the network's Gaussians, and from its poses unless a workspace has its own."""
    scene, reference = passed.built.scene, passed.reference
    if collection.workspace and collection.workspace.models:
        prepared = prepare_photos(collection, reference, settings)
        capture = prepared.capture
    else:
        photos = tuple(dict.fromkeys([*collection.photos, reference]))
        poses = Poses(pinhole_model(scene.cameras))
        prepared = prepare_photos(replace(collection, photos=photos), reference, settings, poses)
        points = [passed.points[view.name] for view in prepared.capture.views]
        seen = np.split(np.arange(sum(map(len, points))), np.cumsum([len(own) for own in points])[:-1])
        capture = replace(prepared.capture, points=np.concatenate(points), seen=tuple(seen))
    moved = scene.splats.means + torch.from_numpy(scene.shift - prepared.shift).float()
    return replace(
        prepared,
        capture=replace(capture, start=replace(scene.splats, means=moved)),
        notes=(*passed.built.findings.notes, *prepared.notes),
        findings=prepared.findings.model_copy(update={"ranking": passed.built.findings.ranking}),
    )


def fit_scene(
    prepared: Prepared,
    device: torch.device,
    settings: ReconstructSettings,
    checkpoint: Checkpoint,
    watch: Stopwatch,
) -> Built:
    watch.take_over(prepared.findings.seconds)
    names, notes = [view.name for view in prepared.capture.views], [*prepared.notes]
    plan = replace(_plan(settings, len(names)), refine_poses=prepared.poses != "workspace")
    settings.tell(f"Fitting {len(names)} views, {len(prepared.left_out)} left out")
    fit = Fit(prepared.capture, prepared.reference_view, plan, device, progress=settings.progress)
    folder, views = checkpoint.path.parents[1], prepared.digest()
    if state := checkpoint.load(views):
        fit.restore(state)
        notes.append(f"{folder}: resumed at step {fit.steps_done:,} of {fit.step_count:,}")
    elif checkpoint.path.exists():
        notes.append(f"{folder}: started again, as its unfinished fit was of other views or settings")
    del state
    run_steps(fit, lambda: checkpoint.save(fit.state(), views), progress=settings.progress)
    fitted = fit.result()
    watch.lap("Fitting")

    cameras = [camera.resized(*size) for camera, size in zip(fitted.cameras, prepared.sizes, strict=True)]
    scene = Scene(
        splats=fitted.splats,
        features=fitted.features,
        looks=fitted.looks,
        cameras=dict(zip(names, cameras, strict=True)),
        reference=prepared.reference.name,
        shift=tuple(prepared.shift.tolist()),
        settings={
            "method": "optimize" if prepared.capture.start is None else "feedforward",
            "quality": settings.quality,
            "gaussians": plan.gaussians,
            "resolution": plan.long_side,
            "steps": fit.step_count,
            "poses": prepared.poses,
        },
        left_out=prepared.left_out,
        icc_profile=prepared.icc_profile,
        up=fitted.up if prepared.poses == "workspace" else np.array([0.0, -1.0, 0.0]),
    )
    findings = prepared.findings.model_copy(update={"notes": notes})
    return Built(scene, findings, prepared.failures, dict(zip(names, fitted.transients, strict=True)))


def _plan(settings: ReconstructSettings, views: int) -> FitSettings:
    preset = QUALITIES[settings.quality].for_views(views)
    plan = preset.overridden(settings.gaussians, settings.resolution, settings.steps)
    return replace(plan, sh_degree=settings.sh_degree, seed=settings.seed)
