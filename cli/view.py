"""`wild3r view`."""

import sys
import time
from contextlib import suppress
from pathlib import Path
from typing import Annotated

import typer
from typer import Option

from ..core.photos.formats import DEFAULT_MAX_PIXELS
from ..core.wording import count
from . import console, options
from .render import SceneArgument


def view(
    scene: SceneArgument,
    photos: Annotated[
        Path | None,
        Option(metavar="DIR", help="The photos that it was made from. By default, X for a scene X-scene."),
    ] = None,
    cameras: Annotated[
        Path | None, Option(metavar="MODEL", help="A COLMAP model or workspace, for a PLY with no cameras.")
    ] = None,
    host: Annotated[
        str, Option(metavar="ADDRESS", help="Where to listen. The default keeps other machines out.")
    ] = "127.0.0.1",
    port: Annotated[int, Option(metavar="N", min=0, max=65535, help="0 is any free port.")] = 8080,
    no_browser: Annotated[bool, Option("--no-browser", help="Only print the address.")] = False,
    max_pixels: options.MaxPixels = DEFAULT_MAX_PIXELS,
    device: options.DeviceOption = "auto",
    threads: options.Threads = None,
    as_json: options.Json = False,
    quiet: options.Quiet = False,
) -> None:
    """Show a scene in the browser, and try other photos' looks on it."""
    from ..pipelines import ViewSettings, view_scene

    settings = ViewSettings(host=host, port=port, max_pixels=max_pixels, device=device, threads=threads)
    serving = view_scene(scene, photos=photos, cameras=cameras, settings=settings)
    with suppress(KeyboardInterrupt), serving as result:  # Ctrl-C is how this command ends
        summary = [f"Showing {count(result.gaussians, 'Gaussian')} at {result.url} (Ctrl-C stops)"]
        console.finish(result, summary, as_json=as_json, quiet=quiet)
        if sys.stdout.isatty() and not no_browser:
            typer.launch(result.url)
        while True:
            time.sleep(3600)
