"""`chroma evaluate`."""

from pathlib import Path
from typing import Annotated, Literal

from typer import Argument, Option

from ..core.photos.formats import DEFAULT_MAX_PIXELS
from . import options, scores


def evaluate_photos(
    photos: options.Photos,
    truth: Annotated[
        Path | None,
        Argument(metavar="[TRUTH]", help="The same photos as they should be.", show_default=False),
    ] = None,
    experiment: Annotated[
        bool, Option("--experiment", help="Fit splat scenes with and without harmonizing, and score them.")
    ] = False,
    out: scores.Out = None,
    ref: Annotated[
        Path | None, Option(metavar="FILE", help="The photo to harmonize to. By default, the best.")
    ] = None,
    method: Annotated[
        Literal["auto", "network", "match"] | None,
        Option("--method", metavar="METHOD", help="The harmonizer's: auto (the default), network or match."),
    ] = None,
    weights: Annotated[str | None, Option(metavar="FILE|HUB_ID", help="The harmonizer's network.")] = None,
    quality: scores.FitQuality = None,
    gaussians: scores.Gaussians = None,
    steps: scores.Steps = None,
    resolution: scores.Resolution = None,
    lpips: scores.Lpips = None,
    masks: options.Masks = None,
    exclude: options.Exclude = None,
    max_pixels: options.MaxPixels = DEFAULT_MAX_PIXELS,
    overwrite: options.Overwrite = False,
    device: options.DeviceOption = "auto",
    threads: options.Threads = None,
    seed: options.Seed = 0,
    as_json: options.Json = False,
    as_csv: scores.Csv = False,
    quiet: options.Quiet = False,
) -> None:
    """Measure how far photos disagree, or score them against the truth.

    \b
    PHOTOS                       colour differences and flicker, the worst photos first
    PHOTOS TRUTH                 PSNR, SSIM and LPIPS of photos of the same name
    PHOTOS [TRUTH] --experiment  what harmonizing adds to a splat scene (CHROMA's table 1)
    """
    scores.check_format(as_json, as_csv)
    common = scores.given(masks=masks, max_pixels=max_pixels, device=device, threads=threads)
    common |= {"exclude": tuple(exclude or ()), "progress": not quiet}
    scoring = scores.given(resolution=resolution, lpips=lpips)
    fitting = scores.given(
        method=method, weights=weights, quality=quality, gaussians=gaussians, steps=steps, overwrite=overwrite
    )
    form = {"as_json": as_json, "as_csv": as_csv, "quiet": quiet}
    if experiment:
        from ..pipelines import HarmonizingSettings, evaluate_harmonizing

        settings = HarmonizingSettings(**common, **scoring, **fitting, seed=seed)
        scores.show_scores(evaluate_harmonizing(photos, truth, out, ref=ref, settings=settings), **form)
        return

    scores.refuse(scores.given(out=out, ref=ref) | fitting, "needs --experiment")
    if truth:
        from ..pipelines import CompareSettings, compare_pictures

        scores.show_scores(
            compare_pictures(photos, truth, settings=CompareSettings(**common, **scoring)), **form
        )
    else:
        from ..pipelines import AgreementSettings, measure_agreement

        scores.refuse(scoring, "needs TRUTH or --experiment")
        scores.show_agreement(
            measure_agreement(photos, settings=AgreementSettings(**common, seed=seed)), **form
        )
