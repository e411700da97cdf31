"""`wild3r evaluate`."""

from pathlib import Path
from typing import Annotated, Literal

from typer import Argument, Option

from ..core.photos.formats import DEFAULT_MAX_PIXELS
from . import options, scores


def evaluate_scene(
    source: Annotated[
        Path,
        Argument(
            metavar="DATASET|RENDERS",
            help="A Photo Tourism or NeRF-OSR scene, a workspace or a folder of photos; with TRUTH, renders.",
            show_default=False,
        ),
    ],
    truth: Annotated[
        Path | None, Argument(metavar="[TRUTH]", help="The photos that RENDERS show.", show_default=False)
    ] = None,
    out: scores.Out = None,
    views: Annotated[
        list[int] | None,
        Option(metavar="N", min=2, help="Reconstruct from N photos. Repeatable. By default, 4, 16 and 64."),
    ] = None,
    per_reference: Annotated[
        bool,
        Option(
            "--per-reference", help="Reconstruct anew for each test photo, with its half as the reference."
        ),
    ] = False,
    method: Annotated[
        Literal["auto", "optimize", "feedforward"] | None,
        Option("--method", metavar="METHOD", help="As for `wild3r reconstruct`, like the next two."),
    ] = None,
    weights: Annotated[str | None, Option(metavar="FILE|HUB_ID", help="The feed-forward network.")] = None,
    refine: Annotated[bool, Option("--refine", help="Fit the network's scene to the photos.")] = False,
    test_poses: Annotated[
        Literal["paper", "fitted"] | None,
        Option(metavar="paper|fitted", help="How the network's test cameras are brought into its scene."),
    ] = None,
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
    """Score the reconstruction on a data set, or renders against photos.

    \b
    DATASET        reconstruct from 4, 16 and 64 photos, and score others (Wild3R's protocol)
    RENDERS TRUTH  PSNR, SSIM and LPIPS of pictures of the same name
    """
    scores.check_format(as_json, as_csv)
    common = scores.given(
        resolution=resolution, lpips=lpips, masks=masks, max_pixels=max_pixels, device=device, threads=threads
    )
    common |= {"exclude": tuple(exclude or ()), "progress": not quiet}
    fitting = scores.given(
        views=views,
        per_reference=per_reference,
        method=method,
        weights=weights,
        refine=refine,
        test_poses=test_poses,
        quality=quality,
        gaussians=gaussians,
        steps=steps,
        overwrite=overwrite,
    )
    if truth:
        from ..pipelines import CompareSettings, compare_pictures

        scores.refuse(scores.given(out=out) | fitting, "is for a DATASET, not for RENDERS and TRUTH")
        result = compare_pictures(source, truth, settings=CompareSettings(**common))
    else:
        from ..pipelines import ProtocolSettings, evaluate_reconstruction

        result = evaluate_reconstruction(
            source, out, settings=ProtocolSettings(**common, **fitting, seed=seed)
        )
    scores.show_scores(result, as_json=as_json, as_csv=as_csv, quiet=quiet)
