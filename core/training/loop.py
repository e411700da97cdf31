"""Taking a run's steps, with logs, validation and checkpoints, until it ends or is interrupted.

`chroma train` and `wild3r train` share this loop. Each brings a `Task`.
"""

import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import closing, contextmanager
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean
from typing import Any, Protocol

import torch
from tensorboardX import SummaryWriter
from torch import Tensor
from torch.utils.data import DataLoader, Dataset
from tqdm import tqdm

from ..running.stepping import signals_held
from ..wording import count
from .learner import Schedule
from .run import LOGS, WEIGHTS, load_checkpoint, save_checkpoint
from .team import Team
from .validation import Validation

LOG_EVERY = 10  # steps
MAX_LOADERS = 8  # processes that decode pictures for one GPU


class Stepping(Protocol):
    """See `Learner`."""

    team: Team
    steps_done: int

    @property
    def recipe(self) -> Schedule: ...

    def step(self, draw: Any) -> dict[str, float]: ...

    def state(self) -> dict[str, Tensor]: ...

    def restore(self, tensors: Mapping[str, Tensor]) -> None: ...


@dataclass(frozen=True)
class Task:
    trainer: Stepping
    draws: Dataset  # by the step's number. Each lists its `unreadable` files
    validate: Callable[[], Validation | None]  # every process calls it, and the leader's answer counts
    save_weights: Callable[[Path, Mapping[str, Tensor]], None]  # the file that users run, from a state dict


@dataclass(frozen=True)
class Outcome:
    loss: float | None  # the mean since the last report; None if no step was taken
    psnr: float | None  # of the last validation, if there was one
    input_psnr: float | None
    notes: tuple[str, ...]


def train(task: Task, folder: Path, *, stop_at: int | None, progress: bool) -> Outcome:
    """Go on from the folder's checkpoint, if it has one, to the recipe's last step or to `stop_at`."""
    trainer, team, recipe = task.trainer, task.trainer.team, task.trainer.recipe
    team.any(False)  # the others wait here until the leader has made the folder ready
    load_checkpoint(folder, trainer.restore)
    steps = range(trainer.steps_done, min(recipe.steps, stop_at or recipe.steps))
    notes = [f"{folder}: already had {steps.start:,} of {count(recipe.steps, 'step')}"] if steps.start else []
    loaders = min(team.threads, MAX_LOADERS) if team.device.type == "cuda" else 0
    draws = DataLoader(
        task.draws, batch_size=None, sampler=steps, num_workers=loaders, generator=torch.Generator()
    )
    loss, validation = None, None
    history: list[dict[str, float]] = []
    with (
        signals_held() as interruptions,
        _writer(folder, steps.start, team.leads and len(steps) > 0) as log,
        tqdm(
            desc="Training", total=steps.stop, initial=steps.start, leave=False, disable=not progress or None
        ) as bar,
    ):
        for draw in draws:
            history.append(trainer.step(draw))
            notes += [f"{line}; passed over" for line in draw.unreadable]
            done = trainer.steps_done
            bar.update()
            if log and done % LOG_EVERY == 0:
                for name in history[-1]:
                    log.add_scalar(f"loss/{name}", fmean(terms[name] for terms in history[-LOG_EVERY:]), done)
                log.add_scalar("learning_rate", recipe.rate_at(done - 1), done)

            # All processes must stop after the same step, whichever of them was signalled.
            stopping = team.any(bool(interruptions))
            if stopping or done == steps.stop or done % recipe.report_every == 0:
                loss, history = fmean(terms["total"] for terms in history), []
                _save(task, folder)
                validation = None if stopping else task.validate()
                if log:
                    _log_validation(log, validation, done)
                if progress:
                    score = f", held out {validation.psnr:.2f} dB" if validation else ""
                    bar.write(f"Step {done:,} of {recipe.steps:,}: loss {loss:.4f}{score}", sys.stderr)
            if stopping:
                raise KeyboardInterrupt
    psnr, input_psnr = (validation.psnr, validation.input_psnr) if validation else (None, None)
    return Outcome(loss, psnr, input_psnr, tuple(dict.fromkeys(notes)))


def _save(task: Task, folder: Path) -> None:
    """The weights go first, so they are never older than the checkpoint."""
    state = task.trainer.state()
    if task.trainer.team.leads:
        weights = {key.removeprefix("model/"): state[key] for key in state if key.startswith("model/")}
        task.save_weights(folder / WEIGHTS, weights)
        save_checkpoint(folder, state)


@contextmanager
def _writer(folder: Path, steps_done: int, wanted: bool) -> Iterator[SummaryWriter | None]:
    """TensorBoard drops whatever a crashed run logged after its last checkpoint."""
    if not wanted:
        yield None
        return
    suffix = f".{steps_done}"  # two files begun in one second would share a name
    with closing(SummaryWriter(str(folder / LOGS), purge_step=steps_done + 1, filename_suffix=suffix)) as log:
        yield log


def _log_validation(log: SummaryWriter, validation: Validation | None, step: int) -> None:
    if validation:
        log.add_scalar("validation/psnr", validation.psnr, step)
        log.add_scalar("validation/input_psnr", validation.input_psnr, step)
        log.add_image("validation/frames", validation.picture.numpy(), step, dataformats="HWC")
    log.flush()
