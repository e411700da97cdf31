"""`wild3r reconstruct`: pose the photos, harmonize them, fit Gaussians to them, and write the scene."""

import sys
from contextlib import suppress
from dataclasses import dataclass, replace
from os import PathLike
from pathlib import Path
from typing import Literal

import numpy as np
import torch
from pydantic import Field, NonNegativeInt, PositiveInt

from ..core.collection.finding import Collection, Entry, Failure
from ..core.colmap.workspace import RECORDS_FOLDER
from ..core.errors import InputError
from ..core.fit.fitting import Fit, Fitted
from ..core.fit.settings import QUALITIES, FitSettings
from ..core.output.folder import Output, open_output
from ..core.output.guard import check_apart
from ..core.output.naming import beside
from ..core.photos.reading import read_header
from ..core.report.findings import FINDINGS, Stopwatch
from ..core.resources import available_memory
from ..core.running.checkpoint import Checkpoint
from ..core.running.memory import Job, check_memory
from ..core.running.stepping import run_steps
from ..core.running.threads import thread_limit
from ..core.scene.manifest import read_manifest
from ..core.scene.store import MANIFEST, PLY, Scene, write_scene
from ..kernels.rasterize.render import choose_backend
from . import __version__
from .job import find_input, fingerprint, input_folders
from .preparation import Prepared, prepare_views
from .reporting import check_report, report_scene
from .settings import ReadSettings

# Hidden, and so no part of the results: an older scene stays whole until the new one is ready.
_CHECKPOINT = ".checkpoint.safetensors"


class ReconstructSettings(ReadSettings):
    method: Literal["auto", "optimize"] = "auto"
    quality: Literal["draft", "standard", "high"] = "standard"
    gaussians: int | None = Field(default=None, ge=100)  # None: as `quality` says, like the next two
    resolution: int | None = Field(default=None, ge=32)
    steps: int | None = Field(default=None, ge=1)
    sh_degree: int | None = Field(default=None, ge=0, le=3)  # None: as far as the views support
    masks: Path | None = None
    frames: PositiveInt | None = None  # of a video; None: as many as its motion calls for
    report: Path | None = None  # an HTML file to write
    seed: NonNegativeInt = 0
    overwrite: bool = False


@dataclass(frozen=True)
class ReconstructResult:
    out: Path
    ply: Path
    reference: Path
    reference_view: str | None  # its name among the views; None if it gave only its colours
    method: str
    poses: str  # "workspace" or "recovered"
    device: str  # that the scene was fitted on
    device_reason: str
    gaussians: int
    views: tuple[str, ...]
    left_out: dict[str, str]  # the name of each photo that is no view, to the reason
    failures: tuple[Failure, ...]  # those of them that could not be read
    notes: tuple[str, ...]
    report: Path | None = None


def reconstruct_scene(
    photos: str | PathLike[str],
    out: str | PathLike[str] | None = None,
    *,
    ref: str | PathLike[str] | None = None,
    settings: ReconstructSettings | None = None,
) -> ReconstructResult:
    """Write a Gaussian-splat scene of a folder, workspace or video, in the look of `ref`, without passers-by.

    Without `ref` the best of the photos is chosen; without `out`, `photos` gives `photos-scene`.
    Raises InputError for unusable input. After an interruption, the same call resumes.
    """
    settings = settings or ReconstructSettings()
    watch = Stopwatch()
    collection, reference = find_input(photos, ref, settings, masks=settings.masks, frames=settings.frames)
    watch.lap("Taking frames" if collection.frames else "Reading")
    out = beside(collection.root, "-scene") if out is None else Path(out)
    if len(collection.photos) < 2:
        raise InputError(f"{collection.root}: has only one photo, and a scene needs at least 2 that overlap")

    workspace = collection.workspace
    files = collection.sources()
    files += [workspace.root / name for name in workspace.model_files] if workspace else []
    files += [reference.path] if reference and reference.path.parent != collection.frames else []
    check_apart(out, input_folders(collection, collection.photos), files)
    report = check_report(settings.report, collection, [out], homes=[out, out / RECORDS_FOLDER])
    command = f"reconstruct {reference.name}" if reference else "reconstruct"
    job = fingerprint(command, settings, [entry.name for entry in collection.photos], files)

    with (
        open_output(out, out / RECORDS_FOLDER, job, overwrite=settings.overwrite) as output,
        thread_limit(settings.workers().threads),
    ):
        checkpoint = Checkpoint(output.records / _CHECKPOINT, job)
        if output.has(out / MANIFEST) and output.has(out / PLY):
            kept = f"{out}: already holds this scene; pass --overwrite to fit it again"
            result = _describe(out, collection, reference, failures=(), notes=(kept,))
        else:
            checkpoint.claim(settings.overwrite)
            result = _reconstruct(collection, reference, settings, output, checkpoint, watch)
        if report:
            report_scene(report, output, collection, result.reference, settings)
        return replace(result, report=settings.report)


def _reconstruct(
    collection: Collection,
    reference: Entry | None,
    settings: ReconstructSettings,
    output: Output,
    checkpoint: Checkpoint,
    watch: Stopwatch,
) -> ReconstructResult:
    plan = _plan(settings, len(collection.photos))
    device, reason = choose_backend(settings.device)
    _check_memory(collection, plan, device, settings.max_pixels)
    _tell(settings, f"Device: {device.type} ({reason})")
    prepared = prepare_views(
        collection,
        reference,
        plan.long_side,
        workers=settings.workers(),
        seed=settings.seed,
        max_pixels=settings.max_pixels,
    )
    notes = [*collection.notes, *prepared.notes]
    if masks := collection.unused_masks():
        notes.append(f"{masks}: not used; pass it as --masks to use it")
    if prepared.recovered and collection.workspace and collection.workspace.transforms:
        notes.append(
            f"{collection.root}: has no COLMAP model, and the poses of a transforms.json are not used"
        )
    watch.take_over(prepared.findings.seconds)

    plan = replace(_plan(settings, len(prepared.capture.views)), refine_poses=prepared.recovered)
    fit, views = Fit(prepared.capture, prepared.reference_view, plan, device), prepared.digest()
    if state := checkpoint.load(views):
        fit.restore(state)
        notes.append(f"{output.folder}: resumed at step {fit.steps_done:,} of {fit.step_count:,}")
    elif checkpoint.path.exists():
        notes.append(f"{output.folder}: started again, as its unfinished fit was of other views or settings")
    del state
    _tell(settings, f"Fitting {len(prepared.capture.views)} views, {len(prepared.left_out)} left out")
    run_steps(fit, lambda: checkpoint.save(fit.state(), views), progress=settings.progress)

    record = {
        "chroma3d": __version__,
        "method": "optimize",
        "quality": settings.quality,
        "gaussians": plan.gaussians,
        "resolution": plan.long_side,
        "steps": fit.step_count,
        "seed": settings.seed,
        "masks": settings.masks is not None,
        "poses": "recovered" if prepared.recovered else "workspace",
        "device": device.type,
        "device_reason": reason,
    }
    fitted = fit.result()
    watch.lap("Fitting")
    findings = prepared.findings.model_copy(update={"seconds": watch.seconds, "notes": notes})
    output.write(output.records / FINDINGS, findings.encode())
    _write(fitted, prepared, record, output)
    checkpoint.path.unlink()
    return _describe(output.folder, collection, reference, prepared.failures, tuple(notes))


def _plan(settings: ReconstructSettings, views: int) -> FitSettings:
    preset = QUALITIES[settings.quality].for_views(views)
    return replace(
        preset,
        gaussians=settings.gaussians or preset.gaussians,
        long_side=settings.resolution or preset.long_side,
        steps=settings.steps or preset.steps,
        sh_degree=preset.sh_degree if settings.sh_degree is None else settings.sh_degree,
        seed=settings.seed,
    )


def _check_memory(collection: Collection, plan: FitSettings, device: torch.device, max_pixels: int) -> None:
    sizes = []
    for entry in collection.photos:
        with suppress(InputError):  # reported when the photo is read
            header = read_header(entry.path, max_pixels)
            sizes.append((header.width, header.height))
    job = Job(sizes, plan.long_side, plan.gaussians)
    check_memory(job, available_memory(), "this machine")
    if device.type == "cuda":
        check_memory(job, torch.cuda.get_device_properties(device).total_memory, "the GPU")


def _tell(settings: ReconstructSettings, text: str) -> None:
    """What the user may want to know before the wait, rather than after it."""
    if settings.progress:
        print(text, file=sys.stderr)


def _write(fitted: Fitted, prepared: Prepared, record: dict[str, object], output: Output) -> None:
    names = [view.name for view in prepared.capture.views]
    cameras = [camera.resized(*size) for camera, size in zip(fitted.cameras, prepared.sizes, strict=True)]
    scene = Scene(
        splats=fitted.splats,
        features=fitted.features,
        looks=fitted.looks,
        cameras=dict(zip(names, cameras, strict=True)),
        reference=prepared.reference.name,
        shift=tuple(prepared.shift.tolist()),
        settings=record,
        left_out=prepared.left_out,
        icc_profile=prepared.icc_profile,
        up=np.array([0.0, -1.0, 0.0]) if prepared.recovered else fitted.up,
    )
    write_scene(scene, output, dict(zip(names, fitted.transients, strict=True)))


def _describe(
    out: Path,
    collection: Collection,
    reference: Entry | None,
    failures: tuple[Failure, ...],
    notes: tuple[str, ...],
) -> ReconstructResult:
    """The scene in `out`, whether this run wrote it or an earlier one."""
    manifest = read_manifest(out / MANIFEST)
    assert manifest.reference is not None  # every reconstruction has one
    reference = reference or next(e for e in collection.photos if e.name == manifest.reference.name)
    return ReconstructResult(
        out=out,
        ply=out / PLY,
        reference=reference.path,
        reference_view=manifest.reference.view,
        method=manifest.settings["method"],
        poses=manifest.settings["poses"],
        device=manifest.settings["device"],
        device_reason=manifest.settings["device_reason"],
        gaussians=manifest.gaussians,
        views=tuple(view.name for view in manifest.views),
        left_out={photo.name: photo.reason for photo in manifest.left_out},
        failures=failures,
        notes=notes,
    )
