"""Running one function over many photos: on all cores, in order, with a progress bar."""

import sys
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, replace
from typing import TypeVar

from threadpoolctl import threadpool_limits
from tqdm import tqdm

Item = TypeVar("Item")
Result = TypeVar("Result")


@dataclass(frozen=True)
class Workers:
    """Threads are enough: codecs, OpenCV, BLAS and our kernels all release the GIL."""

    threads: int = 1
    show_progress: bool = False

    def at_most(self, threads: int) -> "Workers":
        """For steps that need much memory: even a thread that waits keeps what it has allocated."""
        return replace(self, threads=min(self.threads, threads))

    def map(
        self, work: Callable[[Item], Result], items: Sequence[Item], label: str | None = None
    ) -> Iterator[Result]:
        """Yield `work(item)` for each item, in order. A label gives the step a progress bar.

        Work runs only a little ahead of the consumer, so memory is bounded and Ctrl-C is quick.
        """
        if opencv := sys.modules.get("cv2"):
            opencv.setNumThreads(1)  # the cores are shared out by item, so libraries get one thread each
        pending: deque[Future[Result]] = deque()
        with (
            threadpool_limits(1, user_api="blas"),
            ThreadPoolExecutor(self.threads) as pool,
            self.progress(len(items), label) as bar,
        ):
            try:
                for item in items:
                    pending.append(pool.submit(work, item))
                    if len(pending) >= 4 * self.threads:
                        yield pending.popleft().result()
                        bar.update()
                while pending:
                    yield pending.popleft().result()
                    bar.update()
            finally:
                for future in pending:
                    future.cancel()

    def progress(self, total: int, label: str | None) -> tqdm:
        """A bar on stderr that clears itself when the step ends. A log gets one plain line instead."""
        shown = self.show_progress and label and total
        if shown and not sys.stderr.isatty():
            print(f"{label}: {total}", file=sys.stderr)
        return tqdm(total=total, desc=label, leave=False, disable=None if shown else True)
