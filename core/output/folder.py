"""An output folder, with its folder of records, that one job fills.

The same job may stop and go on any number of times. Another job must be told to overwrite, and then removes
only files that the ledger shows to be unchanged results. Any other file makes the folder off limits.
An overwrite that was interrupted goes on like any other run.
"""

import os
import threading
from collections.abc import Container, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path

from ..collection.walking import is_junk
from ..errors import InputError
from ..wording import first_few
from .atomic import STAGING_PREFIX, atomic_file
from .journal import JOURNAL, Journal
from .ledger import Ledger, Stamp, append_to_ledger, ledger_file, ledger_files, read_ledger, write_ledger
from .locking import hold, is_being_written, remove_empty
from .shards import WHOLE, Shard

_RECORD = "//"  # starts the ledger's name for a record, as no relative path can


@dataclass(frozen=True)
class _Survey:
    jobs: set[str | None] = field(default_factory=set)  # that have results here, besides records
    ours: dict[Path, Stamp] = field(default_factory=dict)
    current: set[Path] = field(default_factory=set)  # those of them that this very job wrote
    leftovers: list[Path] = field(default_factory=list)  # staged by a killed run, or by a running shard


class Output:
    """Made by `open_output`. Old results stay until the first new file is ready. Threads may share it."""

    def __init__(
        self, folder: Path, records: Path, job: str, overwrite: bool, keep: Sequence[Path], shard: Shard
    ) -> None:
        self.folder, self.records = folder, records
        self.job, self.shard = job, shard
        self._ledger = ledger_file(records, shard.tag)
        self._lock = threading.Lock()
        self._begun = False
        survey = _survey(folder, records, job)
        self.journal = Journal(records / (JOURNAL + shard.tag), job)
        self._overwrite = overwrite
        resumes = not overwrite or self.journal.entries.get("overwrite", False)
        if not resumes:
            self.journal.entries.clear()
        if not overwrite and survey.jobs - {job}:
            replacing = "pass --overwrite to replace them, or " if shard.is_whole else ""
            raise InputError(
                f"{folder}: holds results from other photos or settings; {replacing}choose another --out"
            )
        self._done = {
            path: stamp
            for path, stamp in survey.ours.items()
            if (resumes and path in survey.current)
            or (path.parent == records and any(path.samefile(kept) for kept in keep))
        }
        self._stale = [path for path in survey.ours if path not in self._done and shard.is_whole]
        for path in survey.leftovers:
            if not shard.is_siblings(path.name):
                path.unlink(missing_ok=True)
        if not shard.is_whole:
            self._begin()  # first, so that of two shards that start together, one sees the other
            for ledger in ledger_files(records):
                if read_ledger(ledger).job != job and is_being_written(ledger):
                    raise InputError(f"{folder}: another shard is writing here from other photos or settings")

    def has(self, target: Path) -> bool:
        """Whether this very job already wrote `target`."""
        return target in self._done

    def write(self, target: Path, content: bytes) -> None:
        with self.stage(target) as staged:
            staged.write_bytes(content)

    def prune(self, folder: Path, wanted: Container[Path]) -> None:
        """Remove what this very job wrote below `folder`, except the `wanted`."""
        for path in [path for path in self._done if path not in wanted and path.is_relative_to(folder)]:
            path.unlink(missing_ok=True)
            del self._done[path]

    @contextmanager
    def stage(self, target: Path) -> Iterator[Path]:
        """Yield a path to fill, which then becomes `target`."""
        self._begin()
        with atomic_file(target, self.shard.tag) as staged:
            yield staged
            stamp = Stamp.of(staged)
            with self._lock:
                target.unlink(missing_ok=True)  # or a crash would leave it under its successor's stamp
                append_to_ledger(self._ledger, _entry(target, self.folder, self.records), stamp)
        self._done[target] = stamp

    def _begin(self) -> None:
        with self._lock:
            if self._begun:
                return
            for path in self._stale:
                path.unlink(missing_ok=True)
            for parent in {path.parent for path in self._stale}:
                remove_empty(parent, stop=[self.folder, self.records])
            stamps = {_entry(path, self.folder, self.records): stamp for path, stamp in self._done.items()}
            write_ledger(self._ledger, Ledger(self.job, stamps), self.shard.tag)
            for ledger in ledger_files(self.records) if self.shard.is_whole else ():
                if ledger != self._ledger:
                    ledger.unlink()
            if self._overwrite:
                self.journal.note("overwrite", True)
            self._begun = True


@contextmanager
def open_output(
    folder: Path, records: Path, job: str, *, overwrite: bool, keep: Sequence[Path] = (), shard: Shard = WHOLE
) -> Iterator[Output]:
    """`job` stands for the inputs and settings. `keep` names old records that this job reads."""
    if overwrite and not shard.is_whole:
        raise InputError("--overwrite: with --shard, it would remove the others' work; choose a new --out")
    if not ledger_files(records):
        _survey(folder, records, job)  # refuse before so much as a lock is put among other people's files
    with hold(folder, records, shard):
        output = Output(folder, records, job, overwrite, keep, shard)
        yield output
        output.journal.close()


def _survey(folder: Path, records: Path, job: str) -> _Survey:
    """Sort the files that are there. Raises if any belongs to someone else."""
    # Files before ledgers: a running shard lists a file before it appears.
    files = dict.fromkeys([*_files_below(folder), *_files_below(records)])
    found = [(path, read_ledger(path)) for path in ledger_files(records)]
    ledgers = dict(sorted(found, key=lambda pair: pair[1].job != job))  # two jobs may write the same bytes
    survey, foreign = _Survey(), []
    for path in files:
        entry = _entry(path, folder, records)
        listing = [file for file, ledger in ledgers.items() if entry in ledger.stamps]
        if path.name.startswith(STAGING_PREFIX):
            survey.leftovers.append(path)
        elif matching := [file for file in listing if ledgers[file].stamps[entry].matches(path)]:
            survey.ours[path] = ledgers[matching[0]].stamps[entry]
            if ledgers[matching[0]].job == job:
                survey.current.add(path)
            if not path.is_relative_to(records):
                survey.jobs.add(ledgers[matching[0]].job)
        elif listing:
            raise InputError(
                f"{path}: was changed after it was written; move it away, or choose another --out"
            )
        elif path not in ledgers:
            foreign.append(str(path))
    if foreign:
        raise InputError(
            f"{folder}: holds files that chroma did not write ({first_few(sorted(foreign), 2)}); "
            "choose another --out"
        )
    return survey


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
