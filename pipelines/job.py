"""What every command that writes does first: find the reference, keep clear of the input, name the job."""

import hashlib
import json
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from ..core.collection.finding import Collection, Entry
from ..core.errors import InputError
from ..core.photos.reading import read_header
from . import __version__
from .settings import ReadSettings

_WITHOUT_EFFECT_ON_RESULTS = {"threads", "device", "progress", "overwrite", "max_pixels", "confidence"}
_COUNTED_BY_CONTENT = {"exclude", "masks", "weights"}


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
