"""What every command that writes does first: find the reference, keep clear of the input, name the job."""

import hashlib
import json
from collections.abc import Sequence
from contextlib import suppress
from os import PathLike
from pathlib import Path

from ..core.collection.finding import Collection, Entry, find_photos, is_video
from ..core.errors import InputError
from ..core.photos.reading import read_header
from ..core.video.frames import FrameChoice, frame_number, frames_folder
from . import __version__
from .settings import ReadSettings

_WITHOUT_EFFECT_ON_RESULTS = {"threads", "device", "progress", "overwrite", "max_pixels"}
_WITHOUT_EFFECT_ON_RESULTS |= {"confidence", "report", "shard"}
_COUNTED_BY_CONTENT = {"exclude", "masks", "weights"}


def find_input(
    photos: str | PathLike[str],
    ref: str | PathLike[str] | None,
    settings: ReadSettings,
    *,
    masks: Path | None,
    frames: int | None,
    lossless: bool = False,
) -> tuple[Collection, Entry | None]:
    """The photos and the reference. A frame of the video that is named as the reference joins the others."""
    root, reference = Path(photos), None if ref is None else Path(ref)
    named = None
    if not is_video(root):
        if frames and root.is_dir():
            raise InputError(f"--frames: is for a video, but {root} is a folder")
    elif reference and (
        not reference.exists() or reference.resolve().parent == frames_folder(root).resolve()
    ):
        named = frame_number(reference.name) if reference.exists() or len(reference.parts) == 1 else None
    wanted = (reference.name,) if reference and named is not None else ()
    choice = FrameChoice(frames, wanted, lossless, settings.workers(), settings.max_pixels)
    collection = find_photos(root, settings.exclude, masks, choice)
    if named is not None:
        names = (*(entry.name for entry in collection.photos), *collection.excluded)
        reference = collection.folder / next(name for name in names if frame_number(name) == named)
    return collection, locate_reference(reference, collection, settings.max_pixels) if reference else None


def locate_reference(ref: Path, collection: Collection, max_pixels: int) -> Entry:
    """The reference as one of the photos, by path or by name, or else as an entry of its own."""
    if not ref.exists():
        named = next((entry for entry in collection.photos if entry.name == ref.as_posix()), None)
        if named is None:
            raise InputError(f"{ref}: no such file (--ref)")
        ref = named.path
    read_header(ref, max_pixels)
    return collection.find(ref) or Entry(ref.name, ref)


def input_folders(collection: Collection, photos: Sequence[Entry]) -> list[Path]:
    """The folders that no output may overlap: those that the user named, and links on the way to a photo."""
    above = {photo.path.parents[up] for photo in photos for up in range(photo.name.count("/") + 1)}
    links = sorted(folder for folder in above if folder.is_symlink())
    return [collection.root, *links, *([collection.masks] if collection.masks else [])]


def fingerprint(command: str, settings: ReadSettings, names: Sequence[str], files: Sequence[Path]) -> str:
    """Changes with whatever changes the results, but not with the folder that the command is run from."""
    states = []
    for path in files:
        with suppress(OSError):
            status = path.stat()
            states.append((path.name, status.st_size, status.st_mtime_ns))
    options = settings.model_dump(mode="json", exclude=_WITHOUT_EFFECT_ON_RESULTS | _COUNTED_BY_CONTENT)
    return hashlib.sha256(json.dumps([command, __version__, options, names, states]).encode()).hexdigest()
