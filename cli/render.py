"""`wild3r render`."""

import re
import time
from pathlib import Path
from typing import Annotated, Literal

from typer import Argument, Option

from ..core.errors import InputError
from ..core.photos.formats import DEFAULT_MAX_PIXELS
from ..core.wording import count
from . import console, options

LOOKS = {"located": "found in the scene", "statistics": "by its overall colours"}
SceneArgument = Annotated[
    Path, Argument(metavar="SCENE", help="What reconstruct wrote, or any 3DGS PLY file.", show_default=False)
]


def render(
    scene: SceneArgument,
    out: Annotated[Path, Option("--out", "-o", metavar="DIR", help="Where to write.")],
    cameras: Annotated[
        Path | None,
        Option(metavar="MODEL", help="A COLMAP model or workspace: one PNG for each of its images."),
    ] = None,
    ref: Annotated[
        Path | None, Option(metavar="FILE", help="Take this photo's look. It needs no pose.")
    ] = None,
    ref_camera: Annotated[
        str | None,
        Option(metavar="NAME", help="The image, of --cameras or the scene, whose camera took --ref."),
    ] = None,
    format: Annotated[
        Literal["png", "mp4"] | None,
        Option(
            "--format",
            metavar="FORMAT",
            case_sensitive=False,
            help="png or mp4. By default, png with --cameras and mp4 without.",
        ),
    ] = None,
    depth: Annotated[bool, Option("--depth", help="Also write depth, as float TIFFs in DIR/depth.")] = False,
    frames: Annotated[
        int | None, Option(metavar="N", min=1, help="Of a path. By default, enough for a calm pace.")
    ] = None,
    size: Annotated[
        str | None, Option(metavar="WxH", help="Of a path's frames. By default, 960 on the longer side.")
    ] = None,
    masks: options.Masks = None,
    exclude: options.Exclude = None,
    max_pixels: options.MaxPixels = DEFAULT_MAX_PIXELS,
    overwrite: options.Overwrite = False,
    device: options.DeviceOption = "auto",
    threads: options.Threads = None,
    as_json: options.Json = False,
    quiet: options.Quiet = False,
) -> None:
    """Draw a scene at a model's cameras, or along a path through its views.

    With --ref, the scene first takes another photo's light and colours.
    """
    start = time.perf_counter()
    frame_size = None if size is None else _parse_size(size)
    from ..pipelines import RenderSettings, render_scene

    settings = RenderSettings(
        format=format,
        depth=depth,
        frames=frames,
        size=frame_size,
        masks=masks,
        exclude=tuple(exclude or ()),
        max_pixels=max_pixels,
        overwrite=overwrite,
        device=device,
        threads=threads,
        progress=not quiet,
    )
    result = render_scene(scene, out, cameras=cameras, ref=ref, ref_camera=ref_camera, settings=settings)
    where = next((result.out / name for name in result.written[:1] if name.endswith(".mp4")), result.out)
    summary = [
        f"{count(result.frames, 'frame')} rendered in {time.perf_counter() - start:.1f} s: {where}",
        f"Device: {result.device} ({result.device_reason})",
        *([f"Look: {ref}, {LOOKS[result.look]}"] if result.look else []),
    ]
    console.finish(result, summary, as_json=as_json, quiet=quiet)


def _parse_size(text: str) -> tuple[int, int]:
    if not (match := re.fullmatch(r"([1-9][0-9]{0,8})[xX]([1-9][0-9]{0,8})", text)):
        raise InputError(f"--size {text}: should be a width and a height in pixels, as in 1920x1080")
    return int(match[1]), int(match[2])
