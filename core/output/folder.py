"""An output folder, with its folder of records, that one job fills.

The same job may stop and go on any number of times. Another job must be told to overwrite, and then removes
only files that the ledger shows to be unchanged results. Any other file makes the folder off limits.
"""

import os
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from filelock import FileLock, Timeout

from ..collection.walking import is_junk
from ..errors import InputError
from ..wording import first_few
from .atomic import STAGING_PREFIX, atomic_file
from .ledger import Ledger, Stamp, append_to_ledger, read_ledger, write_ledger

_LEDGER, _LOCK = "written.jsonl", ".lock"
_RECORD = "//"  # starts the ledger's name for a record, as no relative path can


@dataclass(frozen=True)
class _Survey:
    job: str | None
    ours: dict[Path, Stamp]
    leftovers: list[Path]  # staged files of a run that was killed


class Output:
    """Made by `open_output`. Old results stay until the first new file is ready. Threads may share it."""

    def __init__(self, folder: Path, records: Path, job: str, overwrite: bool, keep: Sequence[Path]) -> None:
        self.folder, self.records = folder, records
        self.job = job
        self._lock = threading.Lock()
        self._begun = False
        survey = _survey(folder, records)
        has_results = any(not path.is_relative_to(records) for path in survey.ours)
        resumes = has_results and not overwrite
        if resumes and survey.job != job:
            raise InputError(
                f"{folder}: holds results from other photos or settings; "
                "pass --overwrite to replace them, or choose another --out"
            )
        self._done = {
            path: stamp
            for path, stamp in survey.ours.items()
            if resumes or (path.parent == records and any(path.samefile(kept) for kept in keep))
        }
        self._stale = [path for path in survey.ours if path not in self._done]
        for path in survey.leftovers:
            path.unlink()

    def has(self, target: Path) -> bool:
        """Whether this very job already wrote `target`."""
        return target in self._done

    def write(self, target: Path, content: bytes) -> None:
        with self.stage(target) as staged:
            staged.write_bytes(content)

    @contextmanager
    def stage(self, target: Path) -> Iterator[Path]:
        """Yield a path to fill, which then becomes `target`."""
        self._begin()
        with atomic_file(target) as staged:
            yield staged
            stamp = Stamp.of(staged)
            with self._lock:
                target.unlink(missing_ok=True)  # or a crash would leave it under its successor's stamp
                append_to_ledger(self.records / _LEDGER, _entry(target, self.folder, self.records), stamp)
        self._done[target] = stamp

    def _begin(self) -> None:
        with self._lock:
            if self._begun:
                return
            for path in self._stale:
                path.unlink(missing_ok=True)
            for parent in {path.parent for path in self._stale}:
                _remove_empty(parent, stop=[self.folder, self.records])
            stamps = {_entry(path, self.folder, self.records): stamp for path, stamp in self._done.items()}
            write_ledger(self.records / _LEDGER, Ledger(self.job, stamps))
            self._begun = True


@contextmanager
def open_output(
    folder: Path, records: Path, job: str, *, overwrite: bool, keep: Sequence[Path] = ()
) -> Iterator[Output]:
    """`job` stands for the inputs and settings. `keep` names old records that this job reads."""
    existing = [place for path in (folder, records) for place in (path, *path.parents) if place.exists()]
    lock = FileLock(records / _LOCK)
    if not (records / _LEDGER).exists():
        _survey(folder, records)  # refuse before so much as a lock is put among other people's files
    try:
        try:
            folder.mkdir(parents=True, exist_ok=True)
            records.mkdir(exist_ok=True)
            lock.acquire(timeout=0)
        except Timeout as error:
            raise InputError(f"{folder}: another run is writing here") from error
        except OSError as error:
            raise InputError(f"{error.filename}: cannot write here: {error.strerror}") from error
        try:
            yield Output(folder, records, job, overwrite, keep)
        finally:
            if not (records / _LEDGER).exists():
                with suppress(OSError):
                    (records / _LOCK).unlink()
            lock.release()
    finally:
        if not (records / _LEDGER).exists():
            _remove_empty(records, stop=existing)
            _remove_empty(folder, stop=existing)


def _survey(folder: Path, records: Path) -> _Survey:
    """Sort the files that are there. Raises if any belongs to someone else."""
    ledger = read_ledger(records / _LEDGER)
    ours, leftovers, foreign = {}, [], []
    for path in dict.fromkeys([*_files_below(folder), *_files_below(records)]):
        stamp = ledger.stamps.get(_entry(path, folder, records))
        if path.name.startswith(STAGING_PREFIX):
            leftovers.append(path)
        elif stamp and stamp.matches(path):
            ours[path] = stamp
        elif stamp:
            raise InputError(
                f"{path}: was changed after it was written; move it away, or choose another --out"
            )
        elif path != records / _LEDGER:
            foreign.append(str(path))
    if foreign:
        raise InputError(
            f"{folder}: holds files that chroma did not write ({first_few(sorted(foreign), 2)}); "
            "choose another --out"
        )
    return _Survey(ledger.job, ours, leftovers)


def _files_below(folder: Path) -> Iterator[Path]:
    """Links count as files. Junk is passed over, and no result ever has such a name."""
    if not folder.is_dir():
        return
    with os.scandir(folder) as scan:
        children = [
            child for child in scan if child.name.startswith(STAGING_PREFIX) or not is_junk(child.name)
        ]
    for child in children:
        if child.is_dir(follow_symlinks=False):
            yield from _files_below(folder / child.name)
        else:
            yield folder / child.name


def _entry(path: Path, folder: Path, records: Path) -> str:
    if path.is_relative_to(records):
        return _RECORD + path.relative_to(records).as_posix()
    return path.relative_to(folder).as_posix()


def _remove_empty(folder: Path, stop: Sequence[Path]) -> None:
    with suppress(OSError):
        while folder not in stop:
            folder.rmdir()
            folder = folder.parent
