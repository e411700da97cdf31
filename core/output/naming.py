"""Where results go, and what they are called."""

import os
import sys
from collections.abc import Mapping
from pathlib import Path, PurePosixPath

from ..collection.walking import RECORDS_SUFFIX, portable_name
from ..colmap.workspace import RECORDS_FOLDER
from ..photos.formats import PhotoFormat

_LONGEST_NAME = 255


def beside(folder: Path, ending: str) -> Path:
    """`photos` and `-harmonized` give `photos-harmonized`, also where the folder is spelt `.`.

    So does the video `photos.mp4`.
    """
    named = folder if folder.name not in ("", "..") else Path(os.path.abspath(folder))  # noqa: PTH100
    return named.parent / ((named.stem if named.is_file() else named.name) + ending)


def records_folder(out: Path, is_workspace: bool) -> Path:
    """Nothing but photos goes into an image folder, so its grids and other records go beside it."""
    return out / RECORDS_FOLDER if is_workspace else beside(out, RECORDS_SUFFIX)


def output_names(conversions: Mapping[str, PhotoFormat | None]) -> dict[str, str]:
    """Each photo's new name, given the format that it is converted to, if any.

    `a.HEIC` becomes `a.jpg`, or `a.HEIC.jpg` if that is taken, as it would be on a disk that ignores case.
    """
    taken = {_key(name) for name in conversions}
    names = {}
    for name, format in conversions.items():
        path = PurePosixPath(name)
        names[name] = name
        if format and path.suffix.lower() not in format.suffixes:
            new_name, longer = str(path.with_suffix(format.suffix)), name
            while _key(new_name) in taken:
                new_name = longer = longer + format.suffix
            taken.add(_key(new_name))
            names[name] = new_name
    return names


def is_too_long(name: str) -> bool:
    """Whether a path's last part is more than disks allow: in bytes, but in UTF-16 on macOS and Windows."""
    last = PurePosixPath(name).name
    if sys.platform in ("darwin", "win32"):
        return len(last.encode("utf-16-le", "surrogatepass")) // 2 > _LONGEST_NAME
    return len(os.fsencode(last)) > _LONGEST_NAME


def _key(name: str) -> str:
    return portable_name(name).casefold()
