"""Taking a run's steps, with logs, validation and checkpoints, until it ends or is interrupted."""

import sys
from collections.abc import Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean

import torch
from tensorboardX import SummaryWriter
from torch.utils.data import DataLoader
from tqdm import tqdm

from ..running.stepping import signals_held
from .run import LOGS, save_checkpoint
from .sampling import Corpus, Sampler
from .trainer import Trainer
from .validation import Validation, validate

LOG_EVERY = 10  # steps


@dataclass(frozen=True)
class Outcome:
    loss: float | None  # the mean since the last report; None if no step was taken
    validation: Validation | None
    unreadable: tuple[str, ...]


def train(
    trainer: Trainer,
    sampler: Sampler,
    held_out: Corpus,
    folder: Path,
    *,
    until: int,
    loaders: int,
    progress: bool,
) -> Outcome:
    """Step until `until` steps are done. `loaders` processes prepare frames; with 0, this one does."""
    team, steps = trainer.team, range(trainer.steps_done, until)
    draws = DataLoader(
        sampler, batch_size=None, sampler=steps, num_workers=loaders, generator=torch.Generator()
    )
    loss, validation = None, None
    unreadable: dict[str, None] = {}
    history: list[dict[str, float]] = []
    with (
        signals_held() as interruptions,
        _writer(folder, steps.start, team.leads and len(steps) > 0) as log,
        tqdm(
            desc="Training", total=until, initial=steps.start, leave=False, disable=not progress or None
        ) as bar,
    ):
        for draw in draws:
            history.append(trainer.step(draw))
            unreadable |= dict.fromkeys(draw.unreadable)
            done = trainer.steps_done
            bar.update()
            if log and done % LOG_EVERY == 0:
                for name in history[-1]:
                    log.add_scalar(f"loss/{name}", fmean(terms[name] for terms in history[-LOG_EVERY:]), done)
                log.add_scalar("learning_rate", trainer.recipe.rate_at(done - 1), done)

            # All processes must stop after the same step, whichever of them was signalled.
            stopping = bool(team.total(torch.tensor(len(interruptions), device=team.device)))
            if stopping or done == until or done % trainer.recipe.report_every == 0:
                loss, history = fmean(terms["total"] for terms in history), []
                if log:
                    save_checkpoint(folder, trainer)
                    validation = None if stopping else _validate(trainer, held_out, log)
                if progress:
                    score = f", held out {validation.psnr:.2f} dB" if validation else ""
                    bar.write(
                        f"Step {done:,} of {trainer.recipe.steps:,}: loss {loss:.4f}{score}", sys.stderr
                    )
            if stopping:
                raise KeyboardInterrupt
    return Outcome(loss, validation, tuple(unreadable))


@contextmanager
def _writer(folder: Path, steps_done: int, wanted: bool) -> Iterator[SummaryWriter | None]:
    """TensorBoard drops whatever a crashed run logged after its last checkpoint."""
    if not wanted:
        yield None
        return
    suffix = f".{steps_done}"  # two files begun in one second would share a name
    with closing(SummaryWriter(str(folder / LOGS), purge_step=steps_done + 1, filename_suffix=suffix)) as log:
        yield log


def _validate(trainer: Trainer, held_out: Corpus, log: SummaryWriter) -> Validation | None:
    validation = None
    if held_out.scenes or held_out.singles:
        validation = validate(trainer.model, held_out, trainer.recipe, trainer.team.device)
        log.add_scalar("validation/psnr", validation.psnr, trainer.steps_done)
        log.add_scalar("validation/input_psnr", validation.input_psnr, trainer.steps_done)
        log.add_image("validation/frames", validation.picture.numpy(), trainer.steps_done, dataformats="HWC")
    log.flush()
    return validation
