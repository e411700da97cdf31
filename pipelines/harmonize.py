"""`chroma harmonize`: estimate a grid per photo on thumbnails, save the grids, apply them at full size."""

from collections.abc import Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass
from importlib import import_module
from os import PathLike
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from ..core.errors import InputError, tell
from ..core.harmonize.grid_store import MANIFEST, GridStore, correct_photo, encode_grids, load_grids
from ..core.harmonize.photo_set import read_photos, thumbnail_side
from ..core.harmonize.reencoding import needing_no_change, output_quality
from ..core.io.collection import Collection, Failure, PhotoEntry, read_exposures, read_failure
from ..core.io.image import encode_picture, read_header, read_photo
from ..core.io.mirror import Mirror, MirrorResult
from ..core.io.output_folder import OutputKind
from ..core.io.outputs import OutputJob, open_job
from ..core.io.paths import is_within, records_folder, sibling_path
from ..core.io.photo import working_memory
from ..core.models.chroma.weights import ChromaWeights, read_weights
from ..core.runtime import MAX_PHOTOS_IN_FLIGHT, MemoryBudget, slicing_device
from ..core.ui.report.findings import FINDINGS, Findings, read_findings
from ..kernels.slicing.arrays import apply_grid
from . import __version__
from .job import claim_mirror, open_input
from .reporting import check_report, report_harmonized
from .settings.harmonizing import HarmonizeSettings

if TYPE_CHECKING:
    from ..core.harmonize.estimate import Harmonization

_NETWORKS = "models.chroma.model", "models.segmentation.model"


@dataclass(frozen=True)
class HarmonizeResult:
    """What `harmonize_photos` wrote."""

    out: Path
    grids: Path  # the folder that `apply_grids` takes
    reference: Path  # of a video: the frame's copy in `out`, or its bare name if it was not written
    method: str
    written: dict[str, str]  # each photo's name, to its name in the output
    guessed: tuple[str, ...]  # no match links these to the reference: they were corrected without one
    failures: tuple[Failure, ...]  # these were not written
    notes: tuple[str, ...]
    report: Path | None = None


def harmonize_photos(
    photos: str | PathLike[str],
    out: str | PathLike[str] | None = None,
    *,
    ref: str | PathLike[str] | None = None,
    settings: HarmonizeSettings | None = None,
) -> HarmonizeResult:
    """Write a copy of a folder or workspace, or frames of a video, in which every photo matches `ref`.

    Without `ref` the best of the photos is chosen; without `out`, `photos` gives `photos-harmonized`.
    Raises InputError for unusable input. A photo that fails is listed in the result; the rest are written.
    After an interruption, the same call resumes.
    """
    settings = settings or HarmonizeSettings()
    with open_input(
        photos, ref, settings, masks=settings.masks, frames=settings.frames, lossless=settings.lossless()
    ) as (collection, reference):
        out = sibling_path(collection.root, "-harmonized") if out is None else Path(out)
        settings = settings.model_copy(
            update={"quality": output_quality(collection, settings.asked_quality())}
        )
        report = _check_report(collection, out, settings)
        device, weights = slicing_device(settings.device), _open_weights(settings)
        sha256 = weights.sha256 if weights else None
        with (
            claim_mirror(
                collection, out, OutputKind.HARMONIZED, settings, reference=reference, weights=sha256
            ) as mirror,
            _claim_maps(collection, reference, mirror, settings) as maps,
        ):
            job = mirror.job
            if job.has(job.records / MANIFEST):  # an earlier run of this job has done the estimate
                estimate, store = None, load_grids(job.locate(job.records))
                failures = _earlier_failures(collection, store, settings.max_pixels)
                notes = read_findings(job.locate(job.records)).notes
            else:
                estimate, notes = _estimate(collection, reference, weights, device, settings)
                store, failures = _as_store(estimate, collection, sha256, settings), estimate.photos.failures
                findings = _findings(collection, estimate, notes, settings)
                for name, content in {FINDINGS: findings.encode(), **encode_grids(store)}.items():
                    job.write(job.records / name, content)
            reference = reference or next(e for e in collection.photos if e.name == store.reference.name)

            mirrored = _write_photos(mirror, collection, store, failures, device, settings)
            if maps and (targets := _missing_maps(maps, mirrored.written)):
                # The store holds no confidence, so maps for a finished job take another estimate.
                estimate = estimate or _estimate(collection, reference, weights, device, settings)[0]
                _write_maps(maps, targets, estimate, settings)
            if report:
                report_harmonized(report, job, collection, reference, store, mirrored, settings)

    frame_copy = mirrored.written.get(reference.name) if collection.is_frame(reference) else None
    return HarmonizeResult(
        out=out,
        grids=mirrored.records,
        reference=out / frame_copy if frame_copy else collection.lasting_path(reference),
        method=store.settings["method"],
        written=mirrored.written,
        guessed=tuple(p.name for p in store.photos if p.guessed and p.name in mirrored.written),
        failures=mirrored.failures,
        notes=(*notes, *mirrored.notes),
        report=settings.report,
    )


def _check_report(collection: Collection, out: Path, settings: HarmonizeSettings) -> Path | None:
    """Settle where the report goes. It may lie among the records or atop a workspace, never among photos."""
    records = records_folder(out, collection.workspace is not None)
    maps = [settings.confidence, records_folder(settings.confidence, False)] if settings.confidence else []
    homes = [records, out] if collection.workspace and collection.workspace.images else [records]
    return check_report(settings.report, collection, [out, records, *maps], homes)


def _open_weights(settings: HarmonizeSettings) -> ChromaWeights | None:
    """Read the network's weights, if the method has a use for them."""
    if settings.method != "match":
        return read_weights(settings.weights, settings.workers())
    for option, value in (("--weights", settings.weights), ("--confidence", settings.confidence)):
        if value is not None:
            raise InputError(f"{option}: needs the network, which --method match does not use")
    return None


def _estimate(
    collection: Collection,
    reference: PhotoEntry | None,
    weights: ChromaWeights | None,
    device: str,
    settings: HarmonizeSettings,
) -> tuple["Harmonization", list[str]]:
    """Read, rank and harmonize, with a workspace's tracks if it has any. Also returns notes for the user."""
    workers, matching = settings.workers(), settings.method != "network"
    masks = collection.unused_masks()
    tell(unused := [f"{masks}: copied, but not used; pass it as --masks to use it"] if masks else [])
    with ThreadPoolExecutor(1) as loader:
        if workers.threads > 1:  # these take seconds to import, which decoding hides
            for module in ("harmonize.estimate", *(_NETWORKS if weights else ())):
                loader.submit(import_module, f"..core.{module}", __package__)
        photos = read_photos(collection.photos, reference, workers=workers, max_pixels=settings.max_pixels)
    from ..core.harmonize.estimate import choose_reference, harmonize

    tracks, notes = None, list[str]()
    if matching and collection.workspace and collection.workspace.models:
        from ..core.sfm.model import read_tracks  # imports pycolmap

        tracks, notes = read_tracks(collection.workspace, photos.own_names, photos.sizes)
    photos = choose_reference(photos, workers)
    tags = read_exposures(photos.entries, workers)
    estimate = harmonize(
        photos,
        weights,
        matching=matching,
        tracks=tracks,
        exposure_tags=tags,
        workers=workers,
        seed=settings.seed,
        device=device,
    )
    return estimate, [*unused, *notes, *photos.notes, *estimate.notes]


def _findings(
    collection: Collection, estimate: "Harmonization", notes: list[str], settings: HarmonizeSettings
) -> Findings:
    """Record what a report shows. Its charts need matches, which the network alone has not sought."""
    photos, stops = estimate.photos, None
    if settings.report and not estimate.solution:
        from ..core.harmonize.match import measure_grids

        assert photos.reference is not None
        stops = measure_grids(
            photos.thumbnails, photos.reference, estimate.grids, settings.workers(), settings.seed
        )
    return Findings.of(collection, photos, solution=estimate.solution, stops=stops, notes=notes)


def _as_store(
    estimate: "Harmonization", collection: Collection, weights_sha256: str | None, settings: HarmonizeSettings
) -> GridStore:
    """Pack the grids for saving, with a record of how they were made and of the photos' exposure tags."""
    store = estimate.to_store(
        {
            "chroma3d": __version__,
            "method": settings.method,
            "weights_sha256": weights_sha256,
            "seed": settings.seed,
            "thumbnail_side": thumbnail_side(len(collection.photos)),
            "masks": any(entry.mask for entry in collection.photos),
            "tracks": estimate.used_tracks,
        }
    )
    entries = [estimate.photos.reference_entry, *estimate.photos.entries[: len(store.photos)]]
    reference_tags, *tags = read_exposures(entries, settings.workers())
    return store.with_exposure_tags(tags, reference_tags)


def _earlier_failures(collection: Collection, store: GridStore, max_pixels: int) -> tuple[Failure, ...]:
    """List the photos that an earlier run made no grid for. They are read again, for the cause."""
    estimated = {photo.name for photo in store.photos}
    mended = "could not be read by the earlier run; pass --overwrite to start again"
    return tuple(
        read_failure(entry, max_pixels) or Failure(entry.name, f"{entry.path}: {mended}")
        for entry in collection.photos
        if entry.name not in estimated
    )


def _write_photos(
    mirror: Mirror,
    collection: Collection,
    store: GridStore,
    failures: tuple[Failure, ...],
    device: str,
    settings: HarmonizeSettings,
) -> MirrorResult:
    """Write every photo through its grid, but for the reference and those that need no change."""
    grids, shared, keep_exif = store.by_name(), store.exposure(), settings.exif == "keep"
    exposures = {photo.name: photo.stated_exposure(shared) for photo in store.photos}
    unchanged = needing_no_change(collection, grids, store.icc_profile, {} if keep_exif else exposures)
    return mirror.write_photos(
        lambda name, photo: correct_photo(
            photo, grids[name], store.icc_profile, device, exposure=exposures[name], keep_exif=keep_exif
        ),
        unchanged=unchanged if store.reference.outside else {*unchanged, store.reference.name},
        failures=failures,
    )


@contextmanager
def _claim_maps(
    collection: Collection, reference: PhotoEntry | None, mirror: Mirror, settings: HarmonizeSettings
) -> Iterator[OutputJob | None]:
    """Claim the folder of confidence maps for the same job as the photos, if maps are wanted."""
    folder, job = settings.confidence, mirror.job
    if folder is None:
        yield None
        return
    for place in (folder, records_folder(folder, False)):
        for results in (job.folder, job.records):
            if is_within(place, results) or is_within(results, place):
                message = f"{place}: overlaps the output {results}; choose another folder"
                raise InputError(message, settings=["confidence"])
    inputs = collection.inputs(reference)
    with open_job(
        folder,
        OutputKind.CONFIDENCE,
        job.fingerprint,
        inputs,
        overwrite=settings.overwrite,
        setting="confidence",
    ) as maps:
        maps.check_targets(_missing_maps(maps, mirror.names).values())
        yield maps


def _missing_maps(maps: OutputJob, output_names: Mapping[str, str]) -> dict[str, Path]:
    """Find the photos that have no map yet, and give each the path that COLMAP would give its mask."""
    targets = {name: maps.folder / f"{output_name}.png" for name, output_name in output_names.items()}
    return {name: target for name, target in targets.items() if not maps.has(target)}


def _write_maps(
    maps: OutputJob, targets: Mapping[str, Path], estimate: "Harmonization", settings: HarmonizeSettings
) -> None:
    """Slice each photo's confidence grid at its full size, into a grey PNG."""
    entries, confidence = estimate.photos.entries, estimate.confidence
    assert confidence is not None  # `_open_weights` refuses maps without the network
    index_of, budget = {name: index for index, name in enumerate(estimate.photos.own_names)}, MemoryBudget()

    def write(name: str) -> None:
        path, grid = entries[index_of[name]].path, confidence[index_of[name]]
        with budget.reserve(working_memory(read_header(path, settings.max_pixels))):
            grey = apply_grid(grid, read_photo(path, settings.max_pixels).rgb, out_dtype=np.uint8)
            maps.write(targets[name], encode_picture(grey))

    list(
        settings.workers().at_most(MAX_PHOTOS_IN_FLIGHT).map(write, list(targets), "Writing confidence maps")
    )
