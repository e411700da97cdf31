"""Which kernels are in use, and why. This imports no torch."""

from dataclasses import dataclass
from functools import cache
from importlib import import_module
from types import ModuleType

from . import _cpu
from .cpu import SUPPORTED_PATHS, current_path

_WHY_FASTEST = {
    "avx512": "this processor has AVX-512",
    "avx2": "this processor has AVX2 and FMA, but no AVX-512",
    "portable": "the faster paths need an x86-64 processor with AVX2; this one uses NEON or SSE2",
}


@dataclass(frozen=True)
class CpuStatus:
    path: str  # avx512, avx2 or portable
    reason: str


@dataclass(frozen=True)
class CudaStatus:
    built: bool
    usable: bool  # built, and this machine's driver and GPU can run them
    reason: str


def cpu_status() -> CpuStatus:
    path = current_path()
    return CpuStatus(path, _WHY_FASTEST[path] if path == SUPPORTED_PATHS[0] else "this path was forced")


def cuda_module() -> ModuleType:
    """The compiled CUDA kernels. They exist only if `cuda_status().built`."""
    return import_module("._cuda", __package__)


@cache
def cuda_status() -> CudaStatus:
    """On a machine with a GPU this starts CUDA, which takes a moment."""
    if not _cpu.CUDA_BUILT:
        return CudaStatus(built=False, usable=False, reason=_cpu.CUDA_BUILD_NOTE)
    if obstacle := cuda_module().obstacle():
        return CudaStatus(built=True, usable=False, reason=f"{_cpu.CUDA_BUILD_NOTE}, but {obstacle}")
    return CudaStatus(built=True, usable=True, reason=_cpu.CUDA_BUILD_NOTE)
