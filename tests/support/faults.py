"""Stopping a command where it would put a finished file in place."""

from contextlib import contextmanager
from pathlib import Path

import pytest


class Killed(BaseException):
    pass


@contextmanager
def killed_at(ending):
    """The block dies on its way to the file with that `ending`. As after SIGKILL, nothing is tidied up."""
    replace, unlink = Path.replace, Path.unlink

    def die(staged, target):
        if Path.unlink is unlink and not target.as_posix().endswith(ending):
            return replace(staged, target)
        patch.setattr(Path, "unlink", lambda path, missing_ok=False: None)
        raise Killed

    with pytest.MonkeyPatch.context() as patch, pytest.raises(Killed):
        patch.setattr(Path, "replace", die)
        yield


def litter_in(folder):
    """Hidden files. An output's own lock stays for good, and is none."""
    return sorted(path.name for path in folder.rglob(".*") if path.name != ".lock")


def versions_of(*paths):
    """Differs once any of the files has been written again."""
    return [(status.st_ino, status.st_mtime_ns) for status in map(Path.stat, paths)]


@contextmanager
def disk_full_after(size):
    """No file that this process writes can grow past `size` bytes."""
    resource = pytest.importorskip("resource")
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)
