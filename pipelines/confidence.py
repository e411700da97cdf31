"""`harmonize --confidence`: a folder of maps, claimed and filled as carefully as the photos' own."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path

import numpy as np

from ..core.collection.finding import Collection
from ..core.errors import InputError
from ..core.output.folder import Output, open_output
from ..core.output.guard import check_apart, lies_within
from ..core.output.naming import records_folder
from ..core.photos.reading import read_header, read_photo
from ..core.resources import MAX_PHOTOS_IN_FLIGHT, MemoryBudget, working_memory
from ..kernels.slicing.arrays import apply_grid
from .job import input_folders
from .mirror import Mirror
from .settings import WriteSettings


@contextmanager
def open_maps(
    folder: Path, collection: Collection, mirror: Mirror, inputs: Sequence[Path], *, overwrite: bool
) -> Iterator[Output]:
    """Claim `folder` for the mirror's job, or refuse to."""
    records = records_folder(folder, False)
    files = [*(entry.path for entry in collection.photos), *inputs]
    with ExitStack() as stack:
        try:
            for place in (folder, records):
                check_apart(place, input_folders(collection, collection.photos), files)
                for results in (mirror.folder, mirror.records):
                    if lies_within(place, results) or lies_within(results, place):
                        raise InputError(f"{place}: overlaps the output {results}; choose another --out")
            output = stack.enter_context(open_output(folder, records, mirror.job, overwrite=overwrite))
        except InputError as error:
            raise InputError(str(error).replace("another --out", "another --confidence")) from error
        yield output


def lacking_maps(output: Output, written: Mapping[str, str]) -> dict[str, Path]:
    """The written photos that have no map yet, each to the name that COLMAP would give its mask."""
    targets = {name: output.folder / f"{new}.png" for name, new in written.items()}
    return {name: target for name, target in targets.items() if not output.has(target)}


def write_maps(
    output: Output,
    collection: Collection,
    confidence: Mapping[str, np.ndarray],
    targets: Mapping[str, Path],
    settings: WriteSettings,
) -> None:
    """A grey PNG of each photo's size."""
    import cv2

    paths, budget = {entry.name: entry.path for entry in collection.photos}, MemoryBudget()

    def write(name: str) -> None:
        with budget.reserve(working_memory(read_header(paths[name], settings.max_pixels))):
            rgb = read_photo(paths[name], settings.max_pixels).rgb
            grey = apply_grid(confidence[name], rgb, out_dtype=np.uint8)
            output.write(targets[name], cv2.imencode(".png", grey)[1].tobytes())

    workers = settings.workers().at_most(MAX_PHOTOS_IN_FLIGHT)
    list(workers.map(write, list(targets), "Writing confidence maps"))
