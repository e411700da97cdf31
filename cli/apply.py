"""`chroma apply`."""

import time
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from ..core.photos.formats import DEFAULT_MAX_PIXELS, DEFAULT_QUALITY
from . import console, options
from .summary import summarize


def apply(
    grids: Annotated[
        Path,
        Argument(metavar="GRIDS", help="What harmonize saved: OUT.chroma, or OUT/chroma in a workspace."),
    ],
    photos: options.Photos,
    out: Annotated[Path, Option("--out", "-o", metavar="DIR", help="Where to write.")],
    exclude: options.Exclude = None,
    max_pixels: options.MaxPixels = DEFAULT_MAX_PIXELS,
    format: options.Format = None,
    quality: options.Quality = DEFAULT_QUALITY,
    shard: Annotated[
        str, Option("--shard", metavar="I/N", help="Write every Nth photo, as machine I of N (from 1).")
    ] = "1/1",
    overwrite: options.Overwrite = False,
    device: options.DeviceOption = "auto",
    threads: options.Threads = None,
    as_json: options.Json = False,
    quiet: options.Quiet = False,
) -> None:
    """Apply saved corrections to the same photos at another size.

    Harmonize images_4, look at the result, then apply its grids to images.
    """
    start = time.perf_counter()
    from ..pipelines import ApplySettings, apply_grids

    settings = ApplySettings(
        exclude=tuple(exclude or ()),
        max_pixels=max_pixels,
        format=format,
        quality=quality,
        shard=shard,
        overwrite=overwrite,
        device=device,
        threads=threads,
        progress=not quiet,
    )
    result = apply_grids(grids, photos, out, settings=settings)
    console.finish(result, summarize(result, time.perf_counter() - start), as_json=as_json, quiet=quiet)
