"""`wild3r reconstruct`: check the job, build the scene by one of the two methods, and write it."""

from dataclasses import dataclass, replace
from os import PathLike
from pathlib import Path
from typing import TYPE_CHECKING

import torch

from ..core.collection.finding import Collection, Entry, Failure
from ..core.collection.thumbnails import why_unreadable
from ..core.colmap.workspace import RECORDS_FOLDER
from ..core.devices import network_device
from ..core.errors import InputError
from ..core.output.folder import Output, open_output
from ..core.output.guard import check_apart
from ..core.output.naming import beside
from ..core.photos.reading import read_header
from ..core.poses.recover import TooFewPoses
from ..core.report.findings import FINDINGS, Stopwatch
from ..core.running.checkpoint import Checkpoint
from ..core.running.threads import thread_limit
from ..core.scene.manifest import read_manifest
from ..core.scene.store import MANIFEST, PLY, write_scene
from ..kernels.rasterize.render import choose_backend
from . import __version__
from .building import Built, ReconstructSettings
from .job import find_input, fingerprint, input_folders
from .optimizing import check_fit_memory, fit_scene, prepare_photos, prepare_refinement
from .reporting import check_report, report_scene

if TYPE_CHECKING:
    from ..core.feedforward.weights import Checkpoint as Weights

# Hidden, and so no part of the results: an older scene stays whole until the new one is ready.
_CHECKPOINT = ".checkpoint.safetensors"
_FIT_OPTIONS = ("gaussians", "resolution", "steps", "sh_degree")


@dataclass(frozen=True)
class ReconstructResult:
    out: Path
    ply: Path
    reference: Path
    reference_view: str | None  # its name among the views; None if it gave only its colours
    method: str
    poses: str  # "workspace", "recovered" or "network"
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
    watch, weights = Stopwatch(), open_weights(settings)
    collection, reference = find_input(photos, ref, settings, masks=settings.masks, frames=settings.frames)
    watch.lap("Taking frames" if collection.frames else "Reading")
    out = beside(collection.root, "-scene") if out is None else Path(out)
    if len(collection.photos) < 2:
        raise InputError(f"{collection.root}: has only one photo, and a scene needs at least 2 that overlap")

    workspace = collection.workspace
    files = collection.sources()
    files += [workspace.root / name for name in workspace.model_files] if workspace else []
    files += [reference.path] if reference and reference.path.parent != collection.frames else []
    files += [weights.path] if weights else []
    check_apart(out, input_folders(collection, collection.photos), files)
    report = check_report(settings.report, collection, [out], homes=[out, out / RECORDS_FOLDER])
    command = f"reconstruct {reference.name}" if reference else "reconstruct"
    names = [entry.name for entry in collection.photos if _opens(entry, settings.max_pixels)]
    job = fingerprint(command, settings, names, files)

    with (
        open_output(out, out / RECORDS_FOLDER, job, overwrite=settings.overwrite) as output,
        thread_limit(settings.workers().threads),
    ):
        checkpoint = Checkpoint(output.records / _CHECKPOINT, job)
        if output.has(out / MANIFEST) and output.has(out / PLY):
            checkpoint.discard()  # a run may have been killed just before it did so
            kept = f"{out}: already holds this scene; pass --overwrite to fit it again"
            result = _describe(out, collection, reference, failures=(), notes=(kept,))
            result = replace(result, failures=_failures_again(result, collection, settings.max_pixels))
        else:
            checkpoint.claim(settings.overwrite)
            result = _reconstruct(collection, reference, weights, settings, output, checkpoint, watch)
        if report:
            report_scene(report, output, collection, result.reference, settings)
        return replace(result, report=settings.report)


def _opens(entry: Entry, max_pixels: int) -> bool:
    """A higher limit or other permissions let an unchanged photo in, and that makes another scene."""
    try:
        read_header(entry.path, max_pixels)
    except InputError:
        return False
    return True


def _failures_again(
    earlier: ReconstructResult, collection: Collection, max_pixels: int
) -> tuple[Failure, ...]:
    left_out = [entry for entry in collection.photos if entry.name in earlier.left_out]
    return tuple(Failure(entry.name, why) for entry in left_out if (why := why_unreadable(entry, max_pixels)))


def open_weights(settings: ReconstructSettings) -> "Weights | None":
    """Refuses settings that contradict each other. Only the file's header is read."""
    if settings.method == "optimize" and (settings.weights or settings.refine):
        option = "--weights" if settings.weights else "--refine"
        raise InputError(f"{option}: is for the network, which --method optimize does not use")
    if not (settings.weights or settings.refine or settings.method == "feedforward"):
        return None
    from ..core.feedforward.weights import WHERE_TO_GET, open_checkpoint

    if not settings.weights:
        option = "--refine" if settings.refine else "--method feedforward"
        raise InputError(f"{option}: needs --weights, and {WHERE_TO_GET}")
    if settings.method == "feedforward" and not settings.refine:
        for name in _FIT_OPTIONS:
            if getattr(settings, name) is not None:
                raise InputError(f"--{name.replace('_', '-')}: is for the fit; add --refine, or leave it out")
    return open_checkpoint(settings.weights)


def _reconstruct(
    collection: Collection,
    reference: Entry | None,
    weights: "Weights | None",
    settings: ReconstructSettings,
    output: Output,
    checkpoint: Checkpoint,
    watch: Stopwatch,
) -> ReconstructResult:
    if settings.refine or settings.method != "feedforward":
        device, reason = choose_backend(settings.device)
        check_fit_memory(collection, device, settings)
    else:
        name, reason = network_device(settings.device)
        device = torch.device(name)
    settings.tell(f"Device: {device.type} ({reason})")
    built, choice = _build(collection, reference, weights, device, settings, checkpoint, watch)

    notes = [*collection.notes, *choice, *built.findings.notes]
    if masks := collection.unused_masks():
        notes.append(f"{masks}: not used; pass it as --masks to use it")
    workspace = collection.workspace
    if workspace and workspace.transforms and not workspace.models:
        notes.append(
            f"{collection.root}: has no COLMAP model, and the poses of a transforms.json are not used"
        )
    findings = built.findings.model_copy(update={"seconds": watch.seconds, "notes": notes})
    output.write(output.records / FINDINGS, findings.encode())
    record = {
        "chroma3d": __version__,
        **built.scene.settings,
        "seed": settings.seed,
        "masks": settings.masks is not None,
        "device": device.type,
        "device_reason": reason,
    }
    write_scene(replace(built.scene, settings=record), output, built.transients)
    checkpoint.path.unlink(missing_ok=True)
    return _describe(output.folder, collection, reference, built.failures, tuple(notes))


def _build(
    collection: Collection,
    reference: Entry | None,
    weights: "Weights | None",
    device: torch.device,
    settings: ReconstructSettings,
    checkpoint: Checkpoint,
    watch: Stopwatch,
) -> tuple[Built, list[str]]:
    """The scene, and notes on the method that `auto` came to."""
    notes = []
    if weights is None or (settings.method == "auto" and not settings.refine):
        try:
            prepared = prepare_photos(collection, reference, settings)
        except TooFewPoses:
            if weights is None:
                raise
            notes.append(f"{collection.root}: too few photos match, so the network gave their poses")
            watch.lap("Poses")
        else:
            if weights:
                notes.append(f"{settings.weights}: not needed for the poses; --method feedforward uses it")
            return fit_scene(prepared, device, settings, checkpoint, watch), notes

    from .feedforward import run_network

    assert weights is not None
    passed = run_network(collection, reference, weights, settings, watch)
    if settings.method == "feedforward" and not settings.refine:
        return passed.built, notes
    prepared = prepare_refinement(collection, passed, settings)
    return fit_scene(prepared, device, settings, checkpoint, watch), notes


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
