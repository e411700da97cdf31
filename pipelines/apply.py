"""`chroma apply`: saved grids on the same photos, at any size."""

from contextlib import suppress
from dataclasses import dataclass
from os import PathLike
from pathlib import Path

from ..core.collection.finding import Failure, find_photos, is_video
from ..core.collection.pairing import pair_names, same_shape
from ..core.devices import slicing_device
from ..core.errors import InputError
from ..core.grids.applying import correct_photo
from ..core.grids.store import MANIFEST, TENSORS, find_store, load_store
from ..core.output.shards import Shard
from ..core.photos.photo import Header
from ..core.photos.reading import read_reduced
from ..core.video.frames import FrameChoice, frame_number
from ..core.wording import first_few
from .mirror import open_mirror
from .settings import WriteSettings


class ApplySettings(WriteSettings):
    shard: str = "1/1"  # I/N: write every Nth photo, as machine I of N


@dataclass(frozen=True)
class ApplyResult:
    out: Path
    written: dict[str, str]  # each photo's name, to its name in the output
    guessed: tuple[str, ...]  # as `harmonize_photos` reported them
    failures: tuple[Failure, ...]  # these were not written
    notes: tuple[str, ...]


def apply_grids(
    grids: str | PathLike[str],
    photos: str | PathLike[str],
    out: str | PathLike[str],
    *,
    settings: ApplySettings | None = None,
) -> ApplyResult:
    """Write a copy of a folder or workspace, corrected by the grids that `harmonize_photos` saved.

    A video gives the frames that the grids were made for.
    Raises InputError for unusable input. A photo that fails is listed in the result; the rest are written.
    """
    settings = settings or ApplySettings()
    shard = Shard.parse(settings.shard)
    folder = find_store(Path(grids))
    store = load_store(folder)
    rows = {photo.name: row for row, photo in enumerate(store.photos)}
    if is_video(Path(photos)) and all(frame_number(name) is None for name in rows):
        raise InputError(f"{photos}: is a video, but {folder} is for photos ({first_few(list(rows))})")
    frames = FrameChoice(0, tuple(rows), settings.lossless(), settings.workers(), settings.max_pixels)
    collection = find_photos(Path(photos), settings.exclude, frames=frames)
    device = slicing_device(settings.device)

    pairs = pair_names([*(entry.name for entry in collection.photos), *collection.excluded], rows)
    row_of = {entry.name: rows[pairs[entry.name]] for entry in collection.photos if entry.name in pairs}
    if not row_of:
        raise InputError(
            f"{photos}: none of these photos has a grid; {folder} is for {first_few(list(rows))}"
        )

    def objection(name: str, header: Header) -> str | None:
        if name not in row_of:
            return f"{folder} has no grid that is plainly for this photo"
        known = store.photos[row_of[name]]
        if same_shape((header.width, header.height), (known.width, known.height)):
            return None
        return (
            f"is {header.width} x {header.height}, but its grid is for {known.width} x {known.height}; "
            "was it cropped or turned?"
        )

    reference_row = None if store.reference.outside else rows.get(store.reference.name)
    references = [e for e in collection.photos if e.name in row_of and row_of[e.name] == reference_row]
    profile = (_profile(references[0].path, settings.max_pixels) if references else None) or store.icc_profile
    inputs = [folder / MANIFEST, folder / TENSORS]
    with open_mirror(collection, Path(out), settings, command="apply", inputs=inputs, shard=shard) as mirror:
        mirrored = mirror.write_photos(
            lambda name, photo: correct_photo(photo, store.grids[row_of[name]], profile, device),
            unchanged=[entry.name for entry in references],
            objection=objection,
        )
    guessed = tuple(name for name in mirrored.written if store.photos[row_of[name]].guessed)
    return ApplyResult(mirrored.out, mirrored.written, guessed, mirrored.failures, mirrored.notes)


def _profile(reference: Path, max_pixels: int) -> bytes | None:
    """The reference's own profile, which the small copy that the grids came from has often lost."""
    with suppress(InputError):  # reported when its turn comes
        return read_reduced(reference, 1, max_pixels)[0].metadata.icc_profile
    return None
