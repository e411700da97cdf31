"""Which instruction set the CPU kernels use."""

from collections.abc import Iterator
from contextlib import contextmanager

from . import _cpu

PATHS = ("avx512", "avx2", "portable")
SUPPORTED_PATHS = tuple(_cpu.supported_paths())  # on this processor, fastest first

_current_path = SUPPORTED_PATHS[0]


def current_path() -> str:
    """The fastest path that this processor supports, unless `forced_path` chose another."""
    return _current_path


@contextmanager
def forced_path(path: str) -> Iterator[None]:
    """Run the CPU kernels of every thread on `path`. For tests and benchmarks."""
    global _current_path
    if path not in SUPPORTED_PATHS:
        raise ValueError(f"this processor runs the CPU paths {', '.join(SUPPORTED_PATHS)}, not {path!r}")
    previous, _current_path = _current_path, path
    try:
        yield
    finally:
        _current_path = previous
