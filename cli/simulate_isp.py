"""`chroma simulate-isp`."""

from pathlib import Path
from typing import Annotated, Literal

from typer import Option

from ..core.photos.formats import DEFAULT_MAX_PIXELS, DEFAULT_QUALITY
from ..core.wording import count
from . import console
from .options import (
    DeviceOption,
    Exclude,
    Format,
    Json,
    MaxPixels,
    Overwrite,
    Photos,
    Quality,
    Quiet,
    Seed,
    Threads,
)


def simulate_isp(
    photos: Photos,
    out: Annotated[Path, Option("--out", "-o", metavar="DIR", help="Where the changed copy goes.")],
    preset: Annotated[
        Literal["camera", "paper"],
        Option(
            "--preset",
            metavar="PRESET",
            help="paper varies exposure, white balance, gain, gamma and the colour matrix. "
            "camera adds tone curves, vignetting, uneven light, clipping, noise and JPEG.",
        ),
    ] = "camera",
    exclude: Exclude = None,
    max_pixels: MaxPixels = DEFAULT_MAX_PIXELS,
    format: Format = None,
    quality: Quality = DEFAULT_QUALITY,
    overwrite: Overwrite = False,
    seed: Seed = 0,
    device: DeviceOption = "auto",
    threads: Threads = None,
    as_json: Json = False,
    quiet: Quiet = False,
) -> None:
    """Make photos disagree, as different cameras and light would: for testing and training."""
    from ..pipelines import SimulateSettings, simulate_photos

    settings = SimulateSettings(
        preset=preset,
        seed=seed,
        exclude=tuple(exclude or ()),
        max_pixels=max_pixels,
        format=format,
        quality=quality,
        overwrite=overwrite,
        device=device,
        threads=threads,
        progress=not quiet,
    )
    result = simulate_photos(photos, out, settings=settings)
    summary = [
        f"Varied {count(len(result.written), 'photo')}: {result.out}",
        f"Parameters: {result.parameters}",
    ]
    console.finish(result, summary, as_json=as_json, quiet=quiet)
