"""`wild3r generate-city`."""

from pathlib import Path
from typing import Annotated, Literal

from typer import Option

from ..core.city.recipe import LARGEST_SIZE, MOST_LIGHTS, MOST_SAMPLES, MOST_SCENES, MOST_VIEWS
from ..core.errors import InputError
from ..core.wording import count
from . import console
from .options import DeviceOption, Json, Overwrite, Quiet, Seed, Threads


def generate_city(
    out: Annotated[
        Path, Option("--out", "-o", metavar="DIR", help="Where the city, or the workspace, goes.")
    ],
    preset: Annotated[
        Literal["small", "paper"],
        Option(
            "--preset",
            metavar="PRESET",
            help="small is 1 scene x 24 views x 3 lights at 256 px: minutes on a CPU. "
            "paper is 200 x 50 x 30 at 512 px, for GPUs.",
        ),
    ] = "small",
    scenes: Annotated[
        int | None, Option("--scenes", metavar="N", min=1, max=MOST_SCENES, help="A later run may add more.")
    ] = None,
    views: Annotated[
        int | None, Option("--views", metavar="N", min=2, max=MOST_VIEWS, help="Per scene.")
    ] = None,
    lights: Annotated[
        int | None, Option("--lights", metavar="N", min=1, max=MOST_LIGHTS, help="Per scene.")
    ] = None,
    size: Annotated[
        int | None,
        Option("--size", metavar="PIXELS", min=8, max=LARGEST_SIZE, help="Of the square pictures."),
    ] = None,
    samples: Annotated[
        int | None, Option("--samples", metavar="N", min=1, max=MOST_SAMPLES, help="Paths per pixel.")
    ] = None,
    transient_share: Annotated[
        float,
        Option(
            "--transient-share",
            metavar="SHARE",
            min=0,
            max=1,
            help="Of the views, that are also rendered with people, vehicles, signs and banners.",
        ),
    ] = 0.125,
    hdris: Annotated[
        Path | None,
        Option(
            "--hdris", metavar="DIR", help="Panoramas (.hdr, .exr) to light it with, in place of drawn skies."
        ),
    ] = None,
    models: Annotated[
        Path | None,
        Option(
            "--models", metavar="DIR", help="glTF buildings, people, vehicles, trees and props to mix in."
        ),
    ] = None,
    shard: Annotated[
        str, Option("--shard", metavar="I/N", help="Render every Nth scene, as machine I of N (from 1).")
    ] = "1/1",
    export: Annotated[
        Path | None,
        Option(
            "--export",
            metavar="SCENE",
            help="Render nothing, but write this scene (city/scene-0000) as a COLMAP workspace.",
        ),
    ] = None,
    overwrite: Overwrite = False,
    seed: Seed = 0,
    device: DeviceOption = "auto",
    threads: Threads = None,
    as_json: Json = False,
    quiet: Quiet = False,
) -> None:
    """Path-trace streets under many lights, with exact depth and transients: for training and testing."""
    from ..pipelines import CitySettings, export_city_scene, generate_city

    if not 0 <= transient_share <= 1:  # the range above lets NaN through
        raise InputError(f"--transient-share {transient_share}: should be from 0 to 1")
    settings = CitySettings(
        preset=preset,
        scenes=scenes,
        views=views,
        lights=lights,
        size=size,
        samples=samples,
        transient_share=transient_share,
        hdris=hdris,
        models=models,
        shard=shard,
        seed=seed,
        overwrite=overwrite,
        device=device,
        threads=threads,
        progress=not quiet,
    )
    if export:
        exported = export_city_scene(export, out, settings=settings)
        contents = f"{count(exported.photos, 'photo')} and {count(exported.points, 'point')}"
        summary = [f"Exported {contents}: {exported.out}", f"Reference: {exported.reference}"]
        console.finish(exported, summary, as_json=as_json, quiet=quiet)
        return
    result = generate_city(out, settings=settings)
    kept = f", and kept {len(result.kept):,}" if result.kept else ""
    summary = [f"Rendered {count(len(result.rendered), 'scene')}{kept}: {result.out}"]
    console.finish(result, summary, as_json=as_json, quiet=quiet)
