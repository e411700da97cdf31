"""The cores and memory that this process may really use, which in a container are not the machine's."""

import math
import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from platformdirs import user_cache_path

from .photos.formats import PhotoFormat
from .photos.photo import Header

MAX_PHOTOS_IN_FLIGHT = 16  # about 1 GB of 9 MP JPEGs, however many cores there are

_CGROUP = Path("/sys/fs/cgroup")
_GIB = 1 << 30


def available_cores(cgroup: Path = _CGROUP) -> int:
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    for files in (["cpu.max"], ["cpu/cpu.cfs_quota_us", "cpu/cpu.cfs_period_us"]):
        with suppress(OSError, ValueError):  # no such file, or "max"
            quota, period = (int(word) for file in files for word in (cgroup / file).read_text().split())
            if quota > 0:
                cores = min(cores, math.ceil(quota / period))
    return cores


def available_memory(cgroup: Path = _CGROUP) -> int:
    """Bytes. Windows does not say through `os`, and is taken for a laptop with 8 GiB."""
    memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") if hasattr(os, "sysconf") else 8 * _GIB
    for file in ("memory.max", "memory/memory.limit_in_bytes"):
        with suppress(OSError, ValueError):
            memory = min(memory, int((cgroup / file).read_text()))
    return memory


def cache_folder(kind: str) -> Path:
    """Where results that are slow to work out are kept between commands."""
    return Path(os.environ.get("CHROMA3D_CACHE") or user_cache_path("chroma3d", appauthor=False)) / kind


def working_memory(header: Header) -> int:
    """Bytes to decode, change and encode a photo. Formats other than JPEG may hold 16 bits and alpha."""
    bytes_per_pixel = 14 if header.format is PhotoFormat.JPEG else 56 if header.has_alpha else 42
    return header.width * header.height * bytes_per_pixel


class MemoryBudget:
    """Makes threads wait until their share of memory is free. A share beyond the budget runs alone."""

    def __init__(self, total: int | None = None) -> None:
        self._total = self._free = total or min(available_memory() // 4, 8 * _GIB)
        self._changed = threading.Condition()
        self._queue = threading.Lock()  # held while waiting, so that small shares cannot starve a large one

    @contextmanager
    def reserve(self, size: int) -> Iterator[None]:
        size = min(size, self._total)
        with self._queue, self._changed:
            self._changed.wait_for(lambda: self._free >= size)
            self._free -= size
        try:
            yield
        finally:
            with self._changed:
                self._free += size
                self._changed.notify()
