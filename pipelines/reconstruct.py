"""`wild3r reconstruct`: from photos to a Gaussian-splat scene in the look of one of them.

The `optimize` method poses the photos, harmonizes them, and fits Gaussians to them. The `feedforward` method
is one pass of Wild3R's network (Furutani et al. 2026, https://arxiv.org/abs/2606.11894), whose scene a fit
may then refine.
"""

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from functools import partial
from os import PathLike
from pathlib import Path

import numpy as np

from ..core.harmonize.photo_set import PhotoSet, read_photos
from ..core.io.collection import Collection, Failure, PhotoEntry, is_video
from ..core.io.fingerprint import JobInputs
from ..core.io.geotags import GeoPosition
from ..core.io.output_folder import FIT_CHECKPOINT, OutputKind, check_output
from ..core.io.outputs import OutputJob, open_job
from ..core.io.paths import RECORDS_FOLDER, sibling_path
from ..core.io.view_names import photo_of_view
from ..core.models.anysplat.weights import AnySplatCheckpoint
from ..core.runtime import signals_held, thread_limit
from ..core.sfm.recovery import TooFewPoses
from ..core.splat.checkpoint import FitCheckpoint
from ..core.splat.fitting import FittedScene, fit_scene
from ..core.splat.posing import PosedPhotos, pose_photos, with_unique_name
from ..core.splat.reconstruction import Prediction, load_views, predict_collection
from ..core.splat.scene import (
    LOOKS_FILE,
    MANIFEST_FILE,
    MASKS_FOLDER,
    PLY_FILE,
    Fidelity,
    Scene,
    pinhole_model,
    read_scene,
    read_scene_manifest,
    write_scene,
    write_scene_ply,
)
from ..core.ui.report.findings import FINDINGS, Findings, StageTimer, failure_reason, strip_paths
from . import __version__
from .capture import harmonize_posed, open_capture, readable_sizes, unreadable_among
from .fit_plan import (
    check_fit_memory,
    choose_network_device,
    fit_config,
    has_fit,
    holds_lower_quality,
    open_weights,
    plan_fit,
)
from .job import job_fingerprint
from .reporting import check_report, report_scene
from .settings.reconstruction import ReconstructSettings


@dataclass(frozen=True)
class ReconstructResult:
    """What `reconstruct_scene` wrote, and from which photos."""

    out: Path
    ply: Path
    reference: Path  # for a frame of a video, only its name
    reference_view: str | None  # its name among the views; None if it gave only its colours
    method: str  # "optimize" or "feedforward"
    poses: str  # "workspace", "recovered" or "network"
    device: str  # that the scene was fitted on
    device_reason: str
    gaussians: int
    views: tuple[str, ...]  # the photos that were fitted
    left_out: dict[str, str]  # the name of each photo that is no view, to the reason
    failures: tuple[Failure, ...]  # those of them that could not be read
    notes: tuple[str, ...]
    report: Path | None = None
    fidelity: Fidelity | None = None  # the size that was fitted, and each photo's score; None without a fit
    origin: GeoPosition | None = None  # if GPS put the scene in metres


@dataclass(frozen=True)
class _BuiltScene:
    scene: Scene  # its settings say which method and poses made it
    findings: Findings  # without the notes
    notes: Sequence[str]
    unreadable: tuple[Failure, ...]
    unposed: tuple[Failure, ...] = ()
    transients: Mapping[str, np.ndarray] = field(default_factory=dict)  # [h, w] bool, by view


def reconstruct_scene(
    photos: str | PathLike[str],
    out: str | PathLike[str] | None = None,
    *,
    ref: str | PathLike[str] | None = None,
    settings: ReconstructSettings | None = None,
) -> ReconstructResult:
    """Write a Gaussian-splat scene of a folder, workspace or video, in the look of `ref`, without passers-by.

    Without `ref` the best of the photos is chosen; without `out`, `photos` gives `photos-scene`.
    Raises InputError for unusable input. After an interruption, the same call resumes. A higher quality
    continues from the finished scene in `out`.
    """
    settings = settings or ReconstructSettings()
    timer, weights = StageTimer(), open_weights(settings)
    with ExitStack() as stack:
        with timer.stage("Taking frames" if is_video(Path(photos)) else "Reading"):
            collection, reference = stack.enter_context(open_capture(photos, ref, settings))
        out = sibling_path(collection.root, "-scene") if out is None else Path(out)
        report = check_report(settings.report, collection, [out], homes=[out, out / RECORDS_FOLDER])

        # A higher limit or other permissions let an unchanged photo in, and that makes another scene.
        sizes = readable_sizes(collection, settings.max_pixels)
        inputs = collection.inputs(reference) + JobInputs(files=[weights.path] if weights else [])
        check_output(out, OutputKind.SCENE, inputs)  # before the inputs are read for their digests
        wanted = job_fingerprint(settings, inputs, ref=reference and reference.name, readable_photos=[*sizes])
        continues = has_fit(settings) and not settings.overwrite and holds_lower_quality(out, wanted)
        replaces = settings.overwrite or continues
        job = stack.enter_context(open_job(out, OutputKind.SCENE, wanted, inputs, overwrite=replaces))
        stack.enter_context(thread_limit(settings.workers().threads))
        checkpoint = FitCheckpoint(job.records / FIT_CHECKPOINT, job.id)

        if job.has(out / MANIFEST_FILE) and job.has(out / PLY_FILE):
            job.commit()  # the run that wrote it may have been killed before these two steps
            checkpoint.discard()
            failures, notes = None, [f"{out}: already holds this scene; pass --overwrite to fit it again"]
        else:
            renamed = with_unique_name(reference, collection) if reference else None
            job.check_targets(_scene_files(out, [*sizes, *([renamed.name] if renamed else [])], settings))
            checkpoint.claim(settings.overwrite)
            if has_fit(settings):
                check_fit_memory(list(sizes.values()), fit_config(settings, len(collection.photos)))
            earlier = read_scene(out)[0] if continues else None
            preview = None if job.is_replacing else partial(write_scene_ply, output=job)
            fit = partial(fit_scene, earlier=earlier, preview=preview)
            built = _build_scene(collection, renamed, weights, fit, checkpoint, settings)
            failures, notes = built.unreadable, [*collection.notes, *built.notes]
            findings = _completed(built.findings, timer.seconds, notes, collection)
            with signals_held():  # the last steps are in no checkpoint
                job.write(job.records / FINDINGS, findings.encode())
                _write_scene(built, collection, settings, job)
            job.commit()
            checkpoint.path.unlink(missing_ok=True)

        result, reference = _describe_scene(out, collection, reference, failures, notes, settings)
        if report:
            report_scene(report, job, collection, reference.path, settings)
        return result


def _build_scene(
    collection: Collection,
    reference: PhotoEntry | None,
    weights: AnySplatCheckpoint | None,
    fit: Callable[..., FittedScene],
    checkpoint: FitCheckpoint,
    settings: ReconstructSettings,
) -> _BuiltScene:
    """Run and time the stages: the network, if it is asked for or needed; poses; grids; views; the fit."""
    timer, workers, max_pixels = StageTimer(), settings.workers(), settings.max_pixels
    networks_on, reason = choose_network_device(weights, len(collection.photos), settings)
    predict = partial(
        predict_collection, collection, reference, device=networks_on, workers=workers, max_pixels=max_pixels
    )

    def pose(photos: PhotoSet, prediction: Prediction | None) -> PosedPhotos:
        model = None
        if prediction:  # the network's scene has its reference's look, so the fit keeps that reference
            photos = replace(photos, reference=photos.entries.index(prediction.photos.reference_entry))
            model = pinhole_model(prediction.scene.cameras)
        return pose_photos(
            collection, photos, model, workers=workers, seed=settings.seed, max_pixels=max_pixels
        )

    prediction, notes = None, []
    if weights and (settings.refine or settings.method == "feedforward"):
        workers.announce(f"Device: {networks_on} ({reason})")
        with timer.stage("Network"):
            prediction = predict(weights)
        if not settings.refine:
            made = {
                "method": "feedforward",
                "poses": "network",
                "device": networks_on,
                "device_reason": reason,
            }
            scene = replace(prediction.scene, settings=made)
            findings = Findings.of(collection, prediction.photos, seconds=timer.seconds)
            return _BuiltScene(scene, findings, prediction.photos.notes, prediction.photos.failures)

    with timer.stage("Reading"):
        photos = read_photos(collection.photos, reference, workers=workers, max_pixels=max_pixels)
    try:
        with timer.stage("Poses"):
            posed = pose(photos, prediction)
    except TooFewPoses:
        if weights is None:
            raise
        notes.append(f"{collection.root}: too few photos match, so the network gave their poses")
        with timer.stage("Network"):
            prediction = predict(weights)
            posed = pose(photos, prediction)
    if weights and not prediction:
        notes.append(f"{settings.weights}: not needed for the poses; --method feedforward uses it")

    posed, grids, colour_notes = harmonize_posed(posed, timer, networks_on, settings)
    photos = posed.photos
    plan = plan_fit(posed.view_sizes(), settings, checkpoint)
    workers.announce(f"Device: {plan.device.type} ({plan.reason})")
    config = replace(plan.config, refine_poses=posed.source != "workspace")
    with timer.stage("Loading views"):
        views = load_views(posed, grids, prediction, config.long_side, workers=workers, max_pixels=max_pixels)
    workers.announce(f"Fitting {len(posed.pinholes)} views, {len(posed.unposed + photos.failures)} left out")
    with timer.stage("Fitting"):
        fitted = fit(views, config, plan.device, plan.checkpoint, workers=workers)

    ranked = prediction.photos if prediction else photos
    notes += [*posed.notes, *ranked.notes, *colour_notes, *fitted.notes]
    record = {
        "method": "feedforward" if prediction else "optimize",
        "quality": settings.quality,
        "gaussians": config.gaussians,
        "resolution": config.long_side,
        "steps": config.steps,
        "transients": settings.transients,
        "poses": posed.source,
        "device": plan.device.type,
        "device_reason": plan.reason,
    }
    scene = replace(fitted.scene, settings=record)
    findings = Findings.of(collection, ranked, lenses=posed.lenses.values(), seconds=timer.seconds)
    return _BuiltScene(scene, findings, notes, photos.failures, posed.unposed, fitted.transients)


def _completed(
    findings: Findings, input_seconds: Mapping[str, float], notes: Sequence[str], collection: Collection
) -> Findings:
    """Add the time that finding the input took, and the notes without their paths."""
    seconds = Counter(input_seconds)
    seconds.update(findings.seconds)
    stored_notes = [strip_paths(note, collection) for note in notes]
    return findings.model_copy(update={"seconds": dict(seconds), "notes": stored_notes})


def _write_scene(
    built: _BuiltScene, collection: Collection, settings: ReconstructSettings, job: OutputJob
) -> None:
    record = {
        "chroma3d": __version__,
        **built.scene.settings,
        "seed": settings.seed,
        "masks": collection.masks is not None,
        "device_reason": strip_paths(built.scene.settings["device_reason"], collection),
    }
    left_out = {
        failure.name: failure_reason(failure, collection) for failure in built.unposed + built.unreadable
    }
    write_scene(replace(built.scene, settings=record, left_out=left_out), job, built.transients)


def _describe_scene(
    out: Path,
    collection: Collection,
    reference: PhotoEntry | None,
    failures: tuple[Failure, ...] | None,
    notes: Sequence[str],
    settings: ReconstructSettings,
) -> tuple[ReconstructResult, PhotoEntry]:
    """Describe the scene in `out`, and find its reference. An earlier run's `failures` are found again."""
    manifest = read_scene_manifest(out / MANIFEST_FILE)
    assert manifest.reference is not None  # every reconstruction has one
    entries = {entry.name: entry for entry in collection.photos}
    reference = reference or entries[manifest.reference.name]
    views = dict.fromkeys(view.name for view in manifest.views)
    left_out = {photo.name: photo.reason for photo in manifest.left_out}
    if failures is None:
        failures = unreadable_among(left_out, collection, settings.max_pixels)
    if manifest.fidelity and manifest.fidelity.is_poor():
        advice = "check the poses and masks, or raise --quality"
        notes = [*notes, f"{out}: the scene is poor, as it fails most of its own photos; {advice}"]
    result = ReconstructResult(
        out=out,
        ply=out / PLY_FILE,
        reference=collection.lasting_path(reference),
        reference_view=manifest.reference.view,
        **{key: manifest.settings[key] for key in ("method", "poses", "device", "device_reason")},
        gaussians=manifest.gaussians,
        views=tuple(name for name in views if photo_of_view(name, views) == name),
        left_out=left_out,
        failures=failures,
        notes=tuple(notes),
        report=settings.report,
        fidelity=manifest.fidelity,
        origin=manifest.origin,
    )
    return result, reference


def _scene_files(out: Path, names: Sequence[str], settings: ReconstructSettings) -> list[Path]:
    masks = [out / MASKS_FOLDER / f"{name}.png" for name in names if has_fit(settings)]
    return [out / PLY_FILE, out / LOOKS_FILE, out / MANIFEST_FILE, *masks]
