"""From the PHOTOS argument to the list of photos to work on."""

from collections.abc import Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase
from pathlib import Path, PurePosixPath

from ..colmap.workspace import Workspace, find_workspace
from ..errors import InputError
from ..wording import count, first_few
from .walking import is_photo_name, list_files, portable_name

_UNREAD_SUFFIXES = {".arw", ".cr2", ".cr3", ".dng", ".nef", ".orf", ".pef", ".raf", ".rw2"}
_UNREAD_SUFFIXES |= {".avif", ".bmp", ".exr", ".gif", ".hdr", ".jp2", ".jxl", ".pgm", ".ppm", ".tga"}


@dataclass(frozen=True)
class Entry:
    name: str  # relative to the image folder, with forward slashes, as in a COLMAP model
    path: Path
    mask: Path | None = None


@dataclass(frozen=True)
class Failure:
    """A photo that could not be done."""

    name: str
    message: str  # one line, with the file and the cause


@dataclass(frozen=True)
class Collection:
    root: Path
    photos: tuple[Entry, ...]  # in natural order, at least one
    excluded: tuple[str, ...]
    workspace: Workspace | None
    masks: Path | None
    notes: tuple[str, ...]  # what the user should know, a line each

    def find(self, path: Path) -> Entry | None:
        """The photo that an existing `path` leads to, however it is spelt."""
        same = [entry for entry in self.photos if entry.path.exists() and entry.path.samefile(path)]
        return next((entry for entry in same if entry.path.name == path.name), same[0] if same else None)


def find_photos(root: Path, exclude: Sequence[str] = (), masks: Path | None = None) -> Collection:
    """`root` is a folder of photos or a COLMAP workspace. No photo is opened."""
    _check_folder(root, "a folder of photos or a COLMAP workspace")
    if masks:
        _check_folder(masks, "a folder of masks")
    workspace = find_workspace(root)
    folder = root / "images" if workspace else root
    files = list_files(folder, skip=[masks] if masks else [])
    found = [name for name in files if is_photo_name(name)]
    unread = [name for name in files if PurePosixPath(name).suffix.lower() in _UNREAD_SUFFIXES]
    if not found:
        hint = f"; convert {first_few(unread, 1)} first" if unread else ""
        raise InputError(f"{folder}: holds no photos (JPEG, PNG, TIFF, WebP or HEIC){hint}")
    notes = [f"{folder}: skipped, as their format is not read: {first_few(unread)}"] if unread else []

    matched = {glob: {name for name in found if _matches(name, glob)} for glob in exclude}
    notes += [f"--exclude {glob}: matches no photo" for glob, names in matched.items() if not names]
    excluded = set().union(*matched.values())
    names = [name for name in found if name not in excluded]
    if not names:
        raise InputError(f"{folder}: --exclude leaves none of its {count(len(found), 'photo')}")

    mask_of = _find_masks(masks, names) if masks else {}
    if masks and (bare := [name for name in names if name not in mask_of]):
        notes.append(f"{masks}: has no mask for {first_few(bare)}, so all their pixels count")
    photos = tuple(Entry(name, folder / name, mask_of.get(name)) for name in names)
    return Collection(
        root, photos, tuple(name for name in found if name in excluded), workspace, masks, tuple(notes)
    )


def _check_folder(path: Path, expected: str) -> None:
    if not path.exists():
        raise InputError(f"{path}: no such folder")
    if not path.is_dir():
        raise InputError(f"{path}: is a file; expected {expected}")


def _matches(name: str, glob: str) -> bool:
    """A glob may stand for the photo or a folder above it, by relative path or by bare name, in any case."""
    path = PurePosixPath(portable_name(name).casefold())
    glob = portable_name(glob).casefold().rstrip("/")
    spellings = [text for place in (path, *path.parents[:-1]) for text in (str(place), place.name)]
    patterns = {glob, glob.removeprefix("**/")}
    return glob in spellings or any(fnmatchcase(text, pattern) for text in spellings for pattern in patterns)


def _find_masks(masks: Path, names: Sequence[str]) -> dict[str, Path]:
    """The mask of `a.jpg` is `a.jpg.png`, as in COLMAP, or else `a.png`, as in most trainers."""
    files = {portable_name(name).casefold(): masks / name for name in list_files(masks)}
    found = {}
    for name in names:
        key = portable_name(name).casefold()
        if mask := files.get(f"{key}.png") or files.get(str(PurePosixPath(key).with_suffix(".png"))):
            found[name] = mask
    if not found:
        raise InputError(
            f"{masks}: holds no mask for these photos; that of {names[0]} would be {names[0]}.png"
        )
    return found
