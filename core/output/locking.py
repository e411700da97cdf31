"""Holding an output, so that no other run writes there but the other shards of the same split."""

import re
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from filelock import FileLock, Timeout

from ..errors import InputError
from .ledger import ledger_files
from .shards import Shard

_LOCK = ".lock"
_LOCKS = re.compile(r"\.lock(\.[0-9]+-of-[0-9]+)?")
_PATIENCE = 2  # seconds: another shard may be trying the same idle lock


@contextmanager
def hold(folder: Path, records: Path, shard: Shard) -> Iterator[None]:
    """Makes both folders, and removes them again if they stay empty."""
    existing = [place for path in (folder, records) for place in (path, *path.parents) if place.exists()]
    own = records / (_LOCK + shard.tag)
    with ExitStack() as stack:
        if shard.is_whole:
            stack.callback(_remove_folders_if_unused, folder, records, existing)
        try:
            folder.mkdir(parents=True, exist_ok=True)
            records.mkdir(exist_ok=True)
            stack.enter_context(FileLock(own).acquire(timeout=0 if shard.is_whole else _PATIENCE))
            stack.callback(_remove_lock_if_unused, own)
            for other in records.glob(f"{_LOCK}*"):
                if other != own and _LOCKS.fullmatch(other.name) and not shard.is_siblings(other.name):
                    with FileLock(other, timeout=_PATIENCE):
                        pass
        except Timeout as error:
            raise InputError(f"{folder}: another run is writing here") from error
        except OSError as error:
            raise InputError(f"{error.filename}: cannot write here: {error.strerror}") from error
        yield


def is_being_written(ledger: Path) -> bool:
    """Whether the run that a ledger belongs to is still at work."""
    try:
        with FileLock(ledger.with_name(_LOCK + ledger.stem.removeprefix("written")), timeout=0):
            return False
    except Timeout:
        return True


def remove_empty(folder: Path, stop: list[Path]) -> None:
    """The folder and those above it, for as long as they are empty and not in `stop`."""
    with suppress(OSError):
        while folder not in stop:
            folder.rmdir()
            folder = folder.parent


def _remove_folders_if_unused(folder: Path, records: Path, stop: list[Path]) -> None:
    if not ledger_files(records):
        remove_empty(records, stop)
        remove_empty(folder, stop)


def _remove_lock_if_unused(lock: Path) -> None:
    if not ledger_files(lock.parent):
        with suppress(OSError):
            lock.unlink()
