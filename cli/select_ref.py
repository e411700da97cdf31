"""`chroma select-ref`."""

from collections.abc import Iterator
from typing import TYPE_CHECKING, Annotated

import typer

from ..core.photos.formats import DEFAULT_MAX_PIXELS
from . import console
from .options import Exclude, Frames, Json, Masks, MaxPixels, Photos, Quiet, Threads

if TYPE_CHECKING:
    from ..pipelines import SelectResult


def select_ref(
    photos: Photos,
    table: Annotated[bool, typer.Option("--table", help="Print every photo's scores, best first.")] = False,
    frames: Frames = None,
    masks: Masks = None,
    exclude: Exclude = None,
    max_pixels: MaxPixels = DEFAULT_MAX_PIXELS,
    threads: Threads = None,
    as_json: Json = False,
    quiet: Quiet = False,
) -> None:
    """Print the path of the best reference: a well exposed photo that is typical of the set."""
    from ..pipelines import SelectSettings, select_reference

    settings = SelectSettings(
        masks=masks,
        exclude=tuple(exclude or ()),
        max_pixels=max_pixels,
        threads=threads,
        progress=not quiet,
        frames=frames,
    )
    result = select_reference(photos, settings=settings)
    if table and not as_json:
        for row in _table(result):
            console.line(row)
    elif not as_json:
        print(result.reference, flush=True)  # unescaped, as a script will open it
    console.finish(result, [], as_json=as_json, quiet=quiet)


def _table(result: "SelectResult") -> Iterator[str]:
    row = "{:>6}  {:>8}  {:>10}  {:<9}  {}".format
    yield row("score", "exposure", "similarity", "flaw", "photo")
    for photo in result.photos:
        numbers = ("-" if n is None else f"{n:.3f}" for n in (photo.score, photo.exposure, photo.similarity))
        yield row(*numbers, photo.flaw or "-", photo.name)
