"""`wild3r export`."""

from pathlib import Path
from typing import Annotated, Literal

from typer import Option

from ..core.photos.formats import DEFAULT_MAX_PIXELS
from . import console, options
from .render import LOOKS, SceneArgument


def export(
    scene: SceneArgument,
    out: Annotated[Path, Option("--out", "-o", metavar="FILE", help="A .ply, .splat, .spz or .html file.")],
    format: Annotated[
        Literal["ply", "splat", "spz", "html", "points", "mesh"] | None,
        Option(
            "--format",
            metavar="FORMAT",
            case_sensitive=False,
            help="mesh or points, for a .ply of the surface. By default, splats as the suffix says.",
        ),
    ] = None,
    ref: Annotated[
        list[Path] | None,
        Option(metavar="FILE", help="Bake in this photo's look. Repeat it for a file per photo."),
    ] = None,
    upright: Annotated[
        bool, Option("--upright", help="Centre the scene and stand it up, as viewers expect.")
    ] = False,
    cameras: Annotated[
        Path | None, Option(metavar="MODEL", help="A COLMAP model or workspace, for a PLY with no cameras.")
    ] = None,
    masks: options.Masks = None,
    max_pixels: options.MaxPixels = DEFAULT_MAX_PIXELS,
    overwrite: Annotated[bool, Option("--overwrite", help="Replace files of the same names.")] = False,
    device: options.DeviceOption = "auto",
    threads: options.Threads = None,
    as_json: options.Json = False,
    quiet: options.Quiet = False,
) -> None:
    """Save a scene as splats, a web page, a point cloud or a mesh."""
    from ..pipelines import ExportSettings, export_scene

    settings = ExportSettings(
        format=format,
        upright=upright,
        masks=masks,
        max_pixels=max_pixels,
        overwrite=overwrite,
        device=device,
        threads=threads,
        progress=not quiet,
    )
    result = export_scene(scene, out, refs=ref or (), cameras=cameras, settings=settings)
    summary = [
        f"Wrote {file.path} ({file.path.stat().st_size / 1e6:.1f} MB)"
        + (f" in the look of {file.ref}, {LOOKS[file.look]}" if file.look else "")
        for file in result.files
    ]
    console.finish(result, summary, as_json=as_json, quiet=quiet)
