"""`chroma harmonize`."""

import time
from pathlib import Path
from typing import Annotated, Literal

from typer import Option

from ..core.photos.formats import DEFAULT_MAX_PIXELS, DEFAULT_QUALITY
from . import console, options
from .summary import summarize


def harmonize(
    photos: options.Photos,
    out: Annotated[
        Path | None,
        Option("--out", "-o", metavar="DIR", help="Where to write. By default, PHOTOS-harmonized."),
    ] = None,
    ref: Annotated[
        Path | None,
        Option(metavar="FILE", help="The photo to match: one of PHOTOS or any other. By default, the best."),
    ] = None,
    method: Annotated[
        Literal["auto", "network", "match"],
        Option(
            "--method",
            metavar="METHOD",
            help="network predicts in one pass; match solves from what the photos share; auto joins the two.",
        ),
    ] = "auto",
    weights: Annotated[
        str | None, Option(metavar="FILE|HUB_ID", help="Another network than the one that comes with chroma.")
    ] = None,
    confidence: Annotated[
        Path | None,
        Option(metavar="DIR", help="Also write a map for each photo: white where it is surely right."),
    ] = None,
    report: options.Report = None,
    frames: options.Frames = None,
    masks: options.Masks = None,
    exclude: options.Exclude = None,
    max_pixels: options.MaxPixels = DEFAULT_MAX_PIXELS,
    format: options.Format = None,
    quality: options.Quality = DEFAULT_QUALITY,
    overwrite: options.Overwrite = False,
    device: options.DeviceOption = "auto",
    threads: options.Threads = None,
    seed: options.Seed = 0,
    as_json: options.Json = False,
    quiet: options.Quiet = False,
) -> None:
    """Make all photos match one reference in exposure and colour.

    Writes the same photos at full size, with their metadata, and saves the corrections for `chroma apply`.
    """
    start = time.perf_counter()
    from ..pipelines import HarmonizeSettings, harmonize_photos

    settings = HarmonizeSettings(
        method=method,
        weights=weights,
        confidence=confidence,
        report=report,
        frames=frames,
        masks=masks,
        exclude=tuple(exclude or ()),
        max_pixels=max_pixels,
        format=format,
        quality=quality,
        overwrite=overwrite,
        device=device,
        threads=threads,
        seed=seed,
        progress=not quiet,
    )
    result = harmonize_photos(photos, out, ref=ref, settings=settings)
    details = [f"Reference: {result.reference}", f"Grids: {result.grids}"]
    details += [f"Report: {result.report}"] if result.report else []
    console.finish(
        result, summarize(result, time.perf_counter() - start, details), as_json=as_json, quiet=quiet
    )
