"""Listing the files below a folder as a person would: in natural order, without the system's litter."""

import os
import re
import unicodedata
from collections.abc import Iterator, Sequence
from pathlib import Path, PurePosixPath

from ..errors import InputError
from ..photos.formats import PHOTO_SUFFIXES

RECORDS_SUFFIX = ".chroma"
_JUNK_NAMES = {"thumbs.db", "ehthumbs.db", "desktop.ini", "icon\r", "__macosx", "@eadir", "$recycle.bin"}
_JUNK_NAMES |= {"system volume information", "lost+found"}


def is_junk(name: str) -> bool:
    """Whether a file or folder is hidden, or was made by a file manager."""
    return name.startswith(".") or name.lower() in _JUNK_NAMES


def is_photo_name(name: str) -> bool:
    return PurePosixPath(name).suffix.lower() in PHOTO_SUFFIXES


def natural_key(name: str) -> tuple[list[list[str | int]], str]:
    """Sorts `IMG_2` before `img_10`, and keeps each folder's files together."""
    parts = [re.split(r"([0-9]+)", part) for part in name.casefold().split("/")]
    return [[int(run) if index % 2 else run for index, run in enumerate(part)] for part in parts], name


def portable_name(name: str) -> str:
    """One spelling for a relative path, whether Windows (backslashes) or macOS (split accents) wrote it."""
    return unicodedata.normalize("NFC", name.replace("\\", "/")).removeprefix("./")


def list_files(folder: Path, skip: Sequence[Path] = ()) -> list[str]:
    """Relative paths, with forward slashes. Links are followed, except back to where they came from."""
    root = folder.resolve()
    closed = frozenset([root, *root.parents, *(path.resolve() for path in skip)])
    try:
        return sorted(_walk(folder, "", closed), key=natural_key)
    except OSError as error:
        raise InputError(f"{error.filename}: {error.strerror}") from error


def _walk(folder: Path, prefix: str, closed: frozenset[Path]) -> Iterator[str]:
    with os.scandir(folder) as scan:
        children = [child for child in scan if not is_junk(child.name)]
    for child in children:
        if child.is_dir():
            target = Path(child).resolve()
            if target not in closed and not child.name.endswith(RECORDS_SUFFIX):
                yield from _walk(Path(child), f"{prefix}{child.name}/", closed | {target})
        elif child.is_file() or child.is_symlink():  # a broken link is listed, so that it gets reported
            yield prefix + child.name
