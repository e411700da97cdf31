"""Results that lie among other people's files, such as an export or a report, and so have no ledger."""

import os
import zlib
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from filelock import FileLock, Timeout

from ..errors import InputError
from .atomic import STAGING_PREFIX
from .locking import remove_empty


@contextmanager
def hold_file(path: Path) -> Iterator[str]:
    """Keep other runs from `path`, and remove what a killed one left. Yields the tag for `atomic_file`."""
    tag = f".{zlib.crc32(os.fsencode(path.name)):08x}"
    lock = path.with_name(f".chroma-lock{tag}")
    with ExitStack() as stack:
        stack.callback(remove_empty, path.parent, [folder for folder in path.parents if folder.exists()])
        try:
            stack.enter_context(FileLock(lock).acquire(timeout=0))
        except Timeout as error:
            raise InputError(f"{path}: another run is writing it") from error
        except OSError as error:
            raise InputError(f"{path}: cannot write here: {error.strerror}") from error
        stack.callback(_remove_lock, lock)
        for leftover in path.parent.glob(f"{STAGING_PREFIX}*{tag}"):
            leftover.unlink()
        yield tag


def _remove_lock(lock: Path) -> None:
    with suppress(OSError):  # on Windows it is still open, and goes with its release
        lock.unlink()
