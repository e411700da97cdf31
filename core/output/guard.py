"""Refusing an output folder that overlaps the input, however either is spelt."""

from collections.abc import Iterable, Sequence
from pathlib import Path

from ..errors import InputError


def check_apart(out: Path, folders: Sequence[Path], files: Iterable[Path] = ()) -> None:
    """`folders` are the inputs as the user named them. `files` are all that is read, wherever links lead."""
    if out.is_symlink() and not out.exists():
        raise InputError(f"{out}: is a broken link; choose another --out")
    if out.exists() and not out.is_dir():
        raise InputError(f"{out}: is a file, not a folder; choose another --out")
    homes = {}  # a folder that really holds input -> one such input
    for file in files:
        homes[file.resolve().parent if file.is_symlink() else file.parent] = file
    for folder in folders:
        inside, around = lies_within(out, folder), lies_within(folder, out)
        if inside or around:
            relation = "is" if inside and around else "lies inside" if inside else "contains"
            raise InputError(f"{out}: {relation} the input {folder}; choose another --out")
    for home, file in homes.items():
        if lies_within(home, out):
            raise InputError(f"{out}: contains the input {file}; choose another --out")


def lies_within(path: Path, folder: Path) -> bool:
    """Asks the file system, which knows about links, mounts and whether letter case matters."""
    path = path.resolve()
    return folder.exists() and any(
        place.exists() and place.samefile(folder) for place in (path, *path.parents)
    )
