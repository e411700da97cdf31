"""`wild3r train`."""

from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Literal

from typer import Argument, Option

from ..core.wording import count
from . import console, options
from .train import Batch, LearningRate, ReportEvery, Run, Steps, StopAt, a_number

if TYPE_CHECKING:
    from ..pipelines import FeedforwardTrainResult


def train_feedforward(
    city: Annotated[Path, Argument(metavar="CITY", help="From wild3r generate-city.", show_default=False)],
    out: Run,
    weights: Annotated[
        str | None, Option(metavar="FILE|HUB_ID", help="The network to start from, in AnySplat's format.")
    ] = None,
    preset: Annotated[
        Literal["paper", "tiny"],
        Option(
            "--preset", metavar="PRESET", help="paper, or tiny, which needs no weights. Sets the next six."
        ),
    ] = "paper",
    steps: Steps = None,
    batch: Batch = None,
    views: Annotated[
        tuple[int, int] | None, Option(metavar="MIN MAX", help="Views of each scene, with its reference.")
    ] = None,
    learning_rate: LearningRate = None,
    features: Annotated[
        str | None,
        Option(metavar="FILE|HUB_ID", help="The perceptual network: a VGG, a ResNet-18 or 34, or none."),
    ] = None,
    report_every: ReportEvery = None,
    hold_out: Annotated[
        int | None, Option(metavar="N", min=0, help="Validate on the last N scenes. By default, 1 in 20.")
    ] = None,
    hold_out_views: Annotated[
        int | None, Option(metavar="N", min=2, help="Validate on the last N views of every scene instead.")
    ] = None,
    stop_at: StopAt = None,
    targets: Annotated[
        Literal["reference", "inputs"],
        Option(
            "--targets",
            metavar="TARGETS",
            help="reference: clean views in its light. inputs: the pictures as shown.",
        ),
    ] = "reference",
    transients: Annotated[
        float,
        Option(metavar="P", min=0, max=1, callback=a_number, help="The chance that a view shows some."),
    ] = 0.5,
    train_heads: Annotated[
        bool,
        Option("--train-heads", help="Unfreeze the depth and camera heads, as tiny does."),
    ] = False,
    recompute: Annotated[bool, Option("--recompute", help="Gradient checkpointing: slower steps.")] = False,
    fsdp: Annotated[bool, Option("--fsdp", help="Under torchrun, share out the weights too.")] = False,
    overwrite: options.Overwrite = False,
    device: options.DeviceOption = "auto",
    threads: options.Threads = None,
    seed: options.Seed = 0,
    as_json: options.Json = False,
    quiet: options.Quiet = False,
) -> None:
    """Train the feed-forward network.

    It sees a generated street under many lights and with transients, and learns to draw it empty and in the
    first view's light. After Ctrl-C, the same command resumes. For several GPUs, start it with torchrun.
    """
    from ..pipelines import FeedforwardTrainSettings, train_feedforward

    settings = FeedforwardTrainSettings(
        preset=preset,
        weights=weights,
        steps=steps,
        batch=batch,
        views=views,
        learning_rate=learning_rate,
        report_every=report_every,
        features=features,
        targets=targets,
        transients=transients,
        train_heads=train_heads or None,
        hold_out=hold_out,
        hold_out_views=hold_out_views,
        recompute=recompute,
        fsdp=fsdp,
        stop_at=stop_at,
        seed=seed,
        overwrite=overwrite,
        device=device,
        threads=threads,
        progress=not quiet,
    )
    result = train_feedforward(city, out, settings=settings)
    if result.rank == 0:
        console.finish(result, _summarize(result), as_json=as_json, quiet=quiet)


def _summarize(result: "FeedforwardTrainResult") -> Iterator[str]:
    yield f"{result.steps_done:,} of {count(result.steps, 'step')}: {result.weights}"
    if result.psnr is not None:
        yield f"Held-out PSNR: {result.psnr:.2f} dB, where the inputs have {result.input_psnr:.2f} dB"
    yield f"Logs: tensorboard --logdir {result.logs}"
