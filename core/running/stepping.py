"""Taking a fit's steps, with a progress bar, so that neither Ctrl-C nor a crash loses much."""

import signal
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import FrameType
from typing import Protocol

from tqdm import tqdm

SAVE_EVERY_SECONDS = 60.0
_BAR = "{desc}: {percentage:3.0f}%|{bar}| {elapsed} gone, {remaining} left"


class Stepper(Protocol):
    @property
    def step_count(self) -> int: ...

    @property
    def steps_done(self) -> int: ...

    def step(self) -> object: ...


def run_steps(fit: Stepper, save: Callable[[], None], *, progress: bool) -> None:
    """`save` is called between steps only: now and then, before an interruption, and after the last."""
    first, start = fit.steps_done, time.monotonic()
    saved = start
    with (
        signals_held() as interruptions,
        tqdm(
            desc="Fitting",
            total=fit.step_count,
            initial=first,
            bar_format=_BAR,
            smoothing=0.02,
            leave=False,
            disable=None if progress else True,
        ) as bar,
    ):
        while fit.steps_done < fit.step_count and not interruptions:
            fit.step()
            bar.update()
            if (now := time.monotonic()) - saved >= SAVE_EVERY_SECONDS:
                save()
                saved = time.monotonic()
                if progress and bar.disable:  # a log gets plain lines
                    left = (now - start) * (fit.step_count - fit.steps_done) / (fit.steps_done - first)
                    share = fit.steps_done / fit.step_count
                    print(f"Fitting: {share:.0%}, {tqdm.format_interval(left)} left", file=sys.stderr)
        save()


@contextmanager
def signals_held() -> Iterator[list[int]]:
    """Put off Ctrl-C and SIGTERM to the end of the block, which sees them in the list. A second one acts."""
    held: list[int] = []
    is_main = threading.current_thread() is threading.main_thread()
    handlers = {number: signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM) if is_main}
    handlers = {number: handler for number, handler in handlers.items() if callable(handler)}

    def release() -> None:
        for number, handler in handlers.items():
            signal.signal(number, handler)

    def hold(number: int, frame: FrameType | None) -> None:
        held.append(number)
        release()

    for number in handlers:
        signal.signal(number, hold)
    try:
        yield held
    finally:
        release()
    for arrived in held:
        signal.raise_signal(arrived)
        raise KeyboardInterrupt  # the steps have stopped, even if the handler did not mind
