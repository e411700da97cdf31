"""`wild3r prepare`: from photos to a COLMAP workspace that any trainer reads, in the look of one of them."""

from collections.abc import Iterator, Mapping
from contextlib import ExitStack
from dataclasses import dataclass, replace
from os import PathLike
from pathlib import Path

import numpy as np

from ..core.harmonize.estimate import Harmonization
from ..core.harmonize.photo_set import read_photos
from ..core.harmonize.reencoding import output_quality
from ..core.io.collection import Collection, Failure, PhotoEntry, read_exposures
from ..core.io.exposure import Exposure, median_exposure
from ..core.io.geotags import GeoPosition
from ..core.io.output_folder import FIT_CHECKPOINT, OutputKind, check_output
from ..core.io.outputs import OutputJob, open_job
from ..core.io.paths import sibling_path
from ..core.io.photo import PhotoFormat
from ..core.runtime import Workers, network_device, thread_limit
from ..core.splat.checkpoint import FitCheckpoint
from ..core.splat.fitting import fit_scene
from ..core.splat.posing import PosedPhotos, pose_photos, with_unique_name
from ..core.splat.preparation import (
    IMAGES_FOLDER,
    WORKSPACE_MANIFEST,
    ImageWriter,
    WorkspaceManifest,
    build_workspace_model,
    needs_masks,
    plan_images,
    shift_for_float32,
    write_model,
)
from ..core.splat.reconstruction import load_views
from ..core.splat.scene import MASKS_FOLDER, SPARSE_FOLDER, LeftOutRecord
from ..core.ui.report.findings import StageTimer, failure_reason
from .capture import harmonize_posed, open_capture, readable_sizes, unreadable_among
from .fit_plan import plan_fit
from .job import job_fingerprint
from .settings.reconstruction import PrepareSettings, ReconstructSettings


@dataclass(frozen=True)
class PrepareResult:
    """What `prepare_workspace` wrote."""

    out: Path
    model: Path  # the folder of the COLMAP model
    masks: Path | None  # their folder, if any pixel is to be ignored
    reference: Path  # for a frame of a video, only its name
    poses: str  # "workspace" or "recovered"
    origin: GeoPosition | None  # if GPS put the model in metres
    images: dict[str, str]  # each name in `images/`, to its photo's
    points: int
    left_out: dict[str, str]  # the name of each photo that has no image, to the reason
    failures: tuple[Failure, ...]  # those of them that could not be read
    notes: tuple[str, ...]


def prepare_workspace(
    photos: str | PathLike[str],
    out: str | PathLike[str] | None = None,
    *,
    ref: str | PathLike[str] | None = None,
    settings: PrepareSettings | None = None,
) -> PrepareResult:
    """Write a COLMAP workspace of a folder, workspace or video: posed, undistorted, and in the look of `ref`.

    Without `ref` the best of the photos is chosen; without `out`, `photos` gives `photos-workspace`.
    Raises InputError for unusable input. After an interruption, the same call resumes.
    """
    settings = settings or PrepareSettings()
    with ExitStack() as stack:
        collection, reference = stack.enter_context(open_capture(photos, ref, settings))
        out = sibling_path(collection.root, "-workspace") if out is None else Path(out)
        sizes, inputs = readable_sizes(collection, settings.max_pixels), collection.inputs(reference)
        check_output(out, OutputKind.WORKSPACE, inputs)  # before the inputs are read for their digests
        wanted = job_fingerprint(settings, inputs, ref=reference and reference.name, readable_photos=[*sizes])
        job = stack.enter_context(
            open_job(out, OutputKind.WORKSPACE, wanted, inputs, overwrite=settings.overwrite)
        )
        stack.enter_context(thread_limit(settings.workers().threads))

        record = job.records / WORKSPACE_MANIFEST
        if job.has(record) and _is_whole(manifest := WorkspaceManifest.read(job.locate(record)), job):
            notes = [f"{out}: already holds this workspace; pass --overwrite to make it again"]
        else:
            job.check_targets(out / IMAGES_FOLDER / name for name in sizes)
            renamed = with_unique_name(reference, collection) if reference else None
            manifest, notes = _write_workspace(collection, renamed, job, settings)
            job.write(record, manifest.encode())
        job.commit()
        (job.records / FIT_CHECKPOINT).unlink(missing_ok=True)

        reference = reference or next(
            entry for entry in collection.photos if entry.name == manifest.reference
        )
        left_out = {photo.name: photo.reason for photo in manifest.left_out}
        return PrepareResult(
            out=out,
            model=out / SPARSE_FOLDER,
            masks=out / MASKS_FOLDER if manifest.masks else None,
            reference=collection.lasting_path(reference),
            poses=manifest.poses,
            origin=manifest.origin,
            images=manifest.images,
            points=manifest.points,
            left_out=left_out,
            failures=unreadable_among(left_out, collection, settings.max_pixels),
            notes=(*collection.notes, *notes),
        )


def _write_workspace(
    collection: Collection, reference: PhotoEntry | None, job: OutputJob, settings: PrepareSettings
) -> tuple[WorkspaceManifest, list[str]]:
    """Run the stages: poses; grids; a quick fit, if transients are wanted; the images; the model."""
    workers, max_pixels = settings.workers(), settings.max_pixels
    photos = read_photos(collection.photos, reference, workers=workers, max_pixels=max_pixels)
    posed = pose_photos(collection, photos, workers=workers, seed=settings.seed, max_pixels=max_pixels)
    device, _ = network_device(settings.device)
    posed, grids, colour_notes = harmonize_posed(posed, StageTimer(), device, settings)
    grids = grids and grids.grey_if_reference_is()
    notes = [*posed.notes, *posed.photos.notes, *colour_notes]

    images = plan_images(posed, PhotoFormat(settings.format) if settings.format else None)
    transients = _find_transients(posed, grids, job, settings) if settings.transients else {}
    with_masks = settings.transients or needs_masks(images, posed)
    quality = output_quality(collection, asked=None)
    writer = ImageWriter(
        job,
        grids,
        _shared_exposure(posed, workers) if grids else None,
        transients,
        posed.mattes,
        with_masks,
        quality,
        max_pixels,
    )
    job.check_targets(target for image in images for target in writer.targets(image))
    writer.write(images, workers)
    model = build_workspace_model(posed, images, grids)
    shift = shift_for_float32(model)
    write_model(model, job)

    left_out = posed.unposed + posed.photos.failures
    manifest = WorkspaceManifest(
        reference=posed.photos.reference_entry.name,
        poses=posed.source,
        up=posed.frame.up.tolist(),
        origin=posed.frame.origin,
        shift=shift,
        images={image.name: image.photo.name for image in images},
        points=model.num_points3D(),
        masks=with_masks,
        left_out=[LeftOutRecord(name=one.name, reason=failure_reason(one, collection)) for one in left_out],
    )
    return manifest, [*notes, *_advice(manifest, posed, job.folder)]


def _advice(manifest: WorkspaceManifest, posed: PosedPhotos, out: Path) -> Iterator[str]:
    """Say what the user must know to train on the workspace."""
    model = out / SPARSE_FOLDER
    if manifest.masks:
        yield f"{out / MASKS_FOLDER}: black is to be ignored; most trainers must be told to use it"
    if any(manifest.shift):
        yield "{}: is shifted; add {} {} {} to get a position in your frame".format(model, *manifest.shift)
    untracked = sum(not point.track.length() for point in posed.model.points3D.values())
    if not manifest.points:
        yield f"{model}: has no points, as the photos do not match; start the trainer from random ones"
    elif 0 < untracked < posed.model.num_points3D():
        yield f"{model}: has new points with tracks, in place of the given {untracked:,} without"


def _find_transients(
    posed: PosedPhotos, grids: Harmonization | None, job: OutputJob, settings: PrepareSettings
) -> Mapping[str, np.ndarray]:
    """Fit a draft, and keep only what it left out of each view."""
    shared = settings.model_dump(include={"device", "threads", "progress", "max_pixels", "seed"})
    draft, workers = ReconstructSettings(quality="draft", **shared), settings.workers()
    checkpoint = FitCheckpoint(job.records / FIT_CHECKPOINT, job.id)
    checkpoint.claim(settings.overwrite)
    plan = plan_fit(posed.view_sizes(), draft, checkpoint)
    config = replace(plan.config, refine_poses=posed.source != "workspace")
    views = load_views(posed, grids, None, config.long_side, workers=workers, max_pixels=settings.max_pixels)
    return fit_scene(views, config, plan.device, plan.checkpoint, workers=workers).transients


def _shared_exposure(posed: PosedPhotos, workers: Workers) -> Exposure | None:
    """Find the exposure that harmonized photos state: the reference's, or else the photos' median."""
    reference, *others = read_exposures([posed.photos.reference_entry, *posed.photos.entries], workers)
    return Exposure.of(reference) or median_exposure(others)


def _is_whole(manifest: WorkspaceManifest, job: OutputJob) -> bool:
    """Tell whether none of a finished workspace's files has been deleted since."""
    files = [f"{IMAGES_FOLDER}/{name}" for name in manifest.images]
    files += [f"{MASKS_FOLDER}/{name}.png" for name in manifest.images if manifest.masks]
    files += [f"{SPARSE_FOLDER}/{part}.bin" for part in ("cameras", "images", "points3D")]
    return all(job.has(job.folder / name) for name in files)
