"""`chroma train`."""

from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Literal

from typer import Argument, BadParameter, Option

from ..core.training.recipes import FEATURES
from ..core.wording import count
from . import console, options

if TYPE_CHECKING:
    from ..pipelines import TrainResult


def a_number(value: float | None) -> float | None:
    """No range keeps out `nan`."""
    if value != value:
        raise BadParameter("is not a number")
    return value


# `wild3r train` has these too.
Run = Annotated[
    Path, Option("--out", "-o", metavar="RUN", help="The folder for weights, checkpoint and logs.")
]
Steps = Annotated[int | None, Option(metavar="N", min=1, help="The length of the schedule.")]
Batch = Annotated[int | None, Option(metavar="N", min=1, help="Scenes in a step, over all processes.")]
LearningRate = Annotated[
    float | None,
    Option(metavar="RATE", min=1e-12, max=1, callback=a_number, help="At its peak, after the warm-up."),
]
ReportEvery = Annotated[
    int | None, Option(metavar="N", min=1, help="Steps between checkpoints, each with a validation.")
]
StopAt = Annotated[int | None, Option(metavar="N", min=1, help="Pause after this step.")]


def train(
    out: Run,
    scenes: Annotated[
        list[Path] | None,
        Argument(metavar="SCENES...", help="Folders of scenes whose photos agree.", show_default=False),
    ] = None,
    singles: Annotated[
        list[Path] | None,
        Option(metavar="DIR", help="Unrelated photos, each cut into overlapping views. Repeatable."),
    ] = None,
    unpaired: Annotated[
        list[Path] | None,
        Option(metavar="DIR", help="Real captures, for the self-supervised rendering loss. Repeatable."),
    ] = None,
    features: Annotated[
        str, Option(metavar="FILE|HUB_ID", help="That loss's feature network: a VGG, or a ResNet-18 or 34.")
    ] = FEATURES,
    geometry: Annotated[
        str | None,
        Option(
            metavar="FILE|HUB_ID",
            help="Feed-forward weights that find that loss's geometry, as in the paper.",
        ),
    ] = None,
    preset: Annotated[
        Literal["small", "paper"],
        Option("--preset", metavar="PRESET", help="small or paper. Sets the network, and the next five."),
    ] = "small",
    steps: Steps = None,
    batch: Batch = None,
    frames: Annotated[
        tuple[int, int] | None, Option(metavar="MIN MAX", help="Frames of each scene, with its reference.")
    ] = None,
    learning_rate: LearningRate = None,
    report_every: ReportEvery = None,
    stop_at: StopAt = None,
    weights: Annotated[
        str | None, Option(metavar="FILE|HUB_ID", help="Start from this network, not an untrained one.")
    ] = None,
    overwrite: options.Overwrite = False,
    device: options.DeviceOption = "auto",
    threads: options.Threads = None,
    seed: options.Seed = 0,
    as_json: options.Json = False,
    quiet: options.Quiet = False,
) -> None:
    """Train the harmonizing network.

    Consistent photos are varied by a simulated camera, and the network learns to undo that. After Ctrl-C,
    the same command resumes. For several GPUs or machines, start it with torchrun.
    """
    from ..pipelines import TrainSettings, train_network

    settings = TrainSettings(
        preset=preset,
        singles=tuple(singles or ()),
        unpaired=tuple(unpaired or ()),
        features=features,
        geometry=geometry,
        weights=weights,
        steps=steps,
        batch=batch,
        frames=frames,
        learning_rate=learning_rate,
        report_every=report_every,
        stop_at=stop_at,
        seed=seed,
        overwrite=overwrite,
        device=device,
        threads=threads,
        progress=not quiet,
    )
    result = train_network(scenes or (), out, settings=settings)
    if result.rank == 0:
        console.finish(result, _summarize(result), as_json=as_json, quiet=quiet)


def _summarize(result: "TrainResult") -> Iterator[str]:
    yield f"{result.steps_done:,} of {count(result.steps, 'step')}: {result.weights}"
    if result.psnr is not None:
        yield f"Held-out PSNR: {result.psnr:.2f} dB, from {result.input_psnr:.2f} dB uncorrected"
    yield f"Logs: tensorboard --logdir {result.logs}"
