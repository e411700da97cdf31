"""The memory that a reconstruction needs, estimated from the photos' sizes before any is decoded."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from ..errors import InputError
from ..fit.survey import SIDE
from ..wording import count

_GIB = 1 << 30
# Bytes, from the peak resident memory of fits on a CPU, rounded up.
_LIBRARIES = 700 << 20
_PER_GAUSSIAN = 2000  # with its gradients, the optimizer's moments and a checkpoint's copy of it
_PER_PHOTO = 2 << 20  # what harmonizing it takes, at any resolution
_PER_STORED_PIXEL = 24  # every view is held, with its weights and smaller copies
_PER_SURVEYED_PIXEL = 60  # every view's depth map, and a review's picture of it and comparison
_PER_RENDERED_PIXEL = 250  # one view at a time


@dataclass(frozen=True)
class Job:
    sizes: Sequence[tuple[int, int]]  # each photo's width and height
    long_side: int
    gaussians: int

    def pixel_bytes(self) -> int:
        stored, surveyed = self._pixels(self.long_side), self._pixels(min(self.long_side, SIDE))
        held = _PER_STORED_PIXEL * stored.sum() + _PER_SURVEYED_PIXEL * surveyed.sum()
        return int(held + _PER_RENDERED_PIXEL * stored.max(initial=0))

    def bytes_needed(self) -> int:
        return _LIBRARIES + _PER_PHOTO * len(self.sizes) + _PER_GAUSSIAN * self.gaussians + self.pixel_bytes()

    def _pixels(self, long_side: int) -> np.ndarray:
        sizes = np.array(self.sizes, float).reshape(-1, 2)
        return sizes.prod(axis=1) * np.minimum(1, long_side / sizes.max(axis=1)) ** 2


def check_memory(job: Job, available: int, where: str) -> None:
    """Refuse a job that needs more than the `available` bytes of `where`, and name settings that fit."""
    if job.bytes_needed() <= available:
        return
    smaller = _shrunk(job, available)
    if smaller is None:
        advice = "leave photos out with --exclude, or use a larger machine"
    else:
        options = [f"--gaussians {smaller.gaussians}"] * (smaller.gaussians < job.gaussians)
        options += [f"--resolution {smaller.long_side}"] * (smaller.long_side < job.long_side)
        advice = f"pass {' '.join(options)}"
    raise InputError(
        f"{count(len(job.sizes), 'photo')} at {job.long_side:,} px with {count(job.gaussians, 'Gaussian')} "
        f"need about {job.bytes_needed() / _GIB:,.1f} GiB of memory, "
        f"but {where} has {available / _GIB:,.1f} GiB; {advice}"
    )


def _shrunk(job: Job, available: int) -> Job | None:
    """Cut whichever costs more, the Gaussians or the pixels, until the job fits with room to spare."""
    least_side = min(job.long_side, 128)
    while job.bytes_needed() > 0.8 * available:
        if _PER_GAUSSIAN * job.gaussians > job.pixel_bytes():
            job = Job(job.sizes, job.long_side, job.gaussians * 3 // 4 // 1000 * 1000)
        else:
            job = Job(job.sizes, job.long_side * 7 // 8 // 16 * 16, job.gaussians)
        if job.gaussians == 0 or job.long_side < least_side:
            return None
    return job
