"""`--report`: where the page may go, which is settled before the work, and writing it afterwards.

A page is made from a job's stored results, so a finished job can be given one without doing the work again.
"""

import os
from collections.abc import Sequence
from pathlib import Path

from ..core.errors import InputError
from ..core.harmonize.grid_store import GridStore
from ..core.io.collection import Collection, PhotoEntry
from ..core.io.mirror import MirrorResult
from ..core.io.outputs import OutputJob, check_file, write_file
from ..core.io.paths import check_length, is_within
from ..core.ui.report.findings import read_findings
from ..core.ui.report.page import is_report
from .settings.common import ReadSettings


def check_report(
    report: Path | None, collection: Collection, outputs: Sequence[Path], homes: Sequence[Path]
) -> Path | None:
    """Return the file to write the report to, or refuse the place.

    Args:
        outputs: The job's folders. Within those, the report may lie only directly in one of the `homes`.
    """
    if report is None:
        return None

    def refuse(cause: str) -> InputError:
        return InputError(f"{report}: {cause}; choose another name", settings=["report"])

    check_length(report, ["report"])
    path = Path(os.path.realpath(report))
    if path.suffix.lower() not in (".html", ".htm"):
        raise refuse("should end in .html")
    if path.exists() and not is_report(path):
        raise refuse("exists, and is not an earlier report")
    check_file(path if report.is_symlink() else report, collection.inputs(), "report")
    for home in homes:
        if path.parent == home.resolve():
            return home / path.name
    for folder in outputs:
        if is_within(path, folder) or path.is_relative_to(folder.resolve()):
            raise refuse(f"lies among the pictures or files in {folder}")
        if folder.resolve().is_relative_to(path):
            raise refuse(f"is to be a folder that holds {folder}")
    return path


def report_harmonized(
    path: Path,
    job: OutputJob,
    collection: Collection,
    reference: PhotoEntry,
    store: GridStore,
    mirrored: MirrorResult,
    settings: ReadSettings,
) -> None:
    """Commit a job of `harmonize_photos`, and write its report."""
    from ..core.ui.report.harmonize import harmonize_page  # imports SciPy

    job.commit()
    findings = read_findings(job.records)
    findings.notes += mirrored.notes
    page = harmonize_page(
        collection, reference, store, findings, mirrored.failures, settings.workers(), settings.max_pixels
    )
    _write_page(path, page, job)


def report_scene(
    path: Path, job: OutputJob, collection: Collection, reference: Path, settings: ReadSettings
) -> None:
    """Commit a job of `reconstruct_scene`, and write its report."""
    from ..core.ui.report.scene import scene_page  # imports torch and pycolmap

    job.commit()
    findings = read_findings(job.records)
    page = scene_page(job.folder, collection, reference, findings, settings.workers(), settings.max_pixels)
    _write_page(path, page, job)


def _write_page(path: Path, page: bytes, job: OutputJob) -> None:
    """Within the output a page counts among the results, so that it goes when they are replaced."""
    if path.parent in (job.folder, job.records) and not job.is_foreign(path):
        job.write(path, page)
    else:
        write_file(path, page, "report")
