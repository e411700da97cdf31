"""`wild3r reconstruct`."""

import time
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Literal

from typer import Option

from ..core.photos.formats import DEFAULT_MAX_PIXELS
from ..core.wording import count
from . import console, options

if TYPE_CHECKING:
    from ..pipelines import ReconstructResult


def reconstruct(
    photos: options.Photos,
    out: Annotated[
        Path | None, Option("--out", "-o", metavar="SCENE", help="Where to write. By default, PHOTOS-scene.")
    ] = None,
    ref: Annotated[
        Path | None,
        Option(metavar="FILE", help="The photo whose look the scene gets. By default, the best of PHOTOS."),
    ] = None,
    method: Annotated[
        Literal["auto", "optimize", "feedforward"],
        Option(
            "--method",
            metavar="METHOD",
            help="optimize fits the scene to the photos; feedforward runs a network once; "
            "auto optimizes, from the network's scene if it has --weights and too few photos match.",
        ),
    ] = "auto",
    weights: Annotated[
        str | None, Option(metavar="FILE|HUB_ID", help="The network, in AnySplat's format. None is included.")
    ] = None,
    refine: Annotated[bool, Option("--refine", help="Fit the network's scene to the photos.")] = False,
    quality: Annotated[
        Literal["draft", "standard", "high"],
        Option("--quality", metavar="QUALITY", help="draft, standard or high. Sets the next three."),
    ] = "standard",
    gaussians: Annotated[int | None, Option(metavar="N", min=100, help="The most Gaussians to use.")] = None,
    resolution: Annotated[
        int | None, Option(metavar="PIXELS", min=32, help="The longer side that photos are reduced to.")
    ] = None,
    steps: Annotated[int | None, Option(metavar="N", min=1, help="How many steps the fit takes.")] = None,
    sh_degree: Annotated[
        int | None,
        Option(metavar="N", min=0, max=3, help="Of the harmonics. By default, what the views support."),
    ] = None,
    report: options.Report = None,
    frames: options.Frames = None,
    masks: options.Masks = None,
    exclude: options.Exclude = None,
    max_pixels: options.MaxPixels = DEFAULT_MAX_PIXELS,
    overwrite: options.Overwrite = False,
    device: options.DeviceOption = "auto",
    threads: options.Threads = None,
    seed: options.Seed = 0,
    as_json: options.Json = False,
    quiet: options.Quiet = False,
) -> None:
    """Turn photos into a Gaussian-splat scene, without the passers-by.

    The scene has the look of one reference photo. A workspace's poses are used as they are; otherwise they
    are recovered. After Ctrl-C, the same command resumes.
    """
    start = time.perf_counter()
    from ..pipelines import ReconstructSettings, reconstruct_scene

    settings = ReconstructSettings(
        method=method,
        weights=weights,
        refine=refine,
        quality=quality,
        gaussians=gaussians,
        resolution=resolution,
        steps=steps,
        sh_degree=sh_degree,
        report=report,
        frames=frames,
        masks=masks,
        exclude=tuple(exclude or ()),
        max_pixels=max_pixels,
        overwrite=overwrite,
        device=device,
        threads=threads,
        seed=seed,
        progress=not quiet,
    )
    result = reconstruct_scene(photos, out, ref=ref, settings=settings)
    console.finish(result, _summarize(result, time.perf_counter() - start), as_json=as_json, quiet=quiet)


def _summarize(result: "ReconstructResult", seconds: float) -> Iterator[str]:
    size = f"{count(result.gaussians, 'Gaussian')} from {count(len(result.views), 'photo')}"
    yield f"{size} in {seconds:.0f} s: {result.ply}"
    yield f"Reference: {result.reference}" + ("" if result.reference_view else " (no pose: colours only)")
    yield "Poses: " + ("recovered" if result.poses == "recovered" else f"the {result.poses}'s")
    if result.report:
        yield f"Report: {result.report}"
    for name, reason in result.left_out.items():
        yield f"Left out {name}: {reason}"
