"""From the PHOTOS argument to the list of photos to work on."""

from collections.abc import Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase
from pathlib import Path, PurePosixPath

from ..colmap.transforms import TRANSFORMS
from ..colmap.workspace import Workspace, find_workspace
from ..errors import InputError
from ..video.frames import FrameChoice, take_frames
from ..wording import count, first_few
from .walking import is_photo_name, list_files, portable_name

MAX_PHOTOS = 20_000  # choosing pairs takes N x N tables, of 1.6 GB each at this size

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
    root: Path  # a folder, or a video
    photos: tuple[Entry, ...]  # in natural order, at least one
    excluded: tuple[str, ...]
    workspace: Workspace | None
    masks: Path | None
    notes: tuple[str, ...]  # what the user should know, a line each
    frames: Path | None = None  # for a video, the folder in the cache that holds its frames

    @property
    def folder(self) -> Path:
        """What the photos' names are relative to."""
        return self.frames or self.root / (self.workspace.images if self.workspace else "")

    def sources(self) -> list[Path]:
        """The user's files that the photos and their masks come from."""
        photos = [self.root] if self.frames else [entry.path for entry in self.photos]
        return photos + [entry.mask for entry in self.photos if entry.mask]

    def unused_masks(self) -> Path | None:
        folder = self.root / "masks"
        unused = self.workspace and folder.is_dir() and not any(entry.mask for entry in self.photos)
        return folder if unused else None

    def find(self, path: Path) -> Entry | None:
        """The photo that an existing `path` leads to, however it is spelt."""
        same = [entry for entry in self.photos if entry.path.exists() and entry.path.samefile(path)]
        return next((entry for entry in same if entry.path.name == path.name), same[0] if same else None)


def is_video(root: Path) -> bool:
    """Whether PHOTOS can only be meant as a video. Opening it tells if it is one."""
    return root.is_file() and not is_photo_name(root.name) and not TRANSFORMS.fullmatch(root.name)


def find_photos(
    root: Path, exclude: Sequence[str] = (), masks: Path | None = None, frames: FrameChoice | None = None
) -> Collection:
    """`root` is a folder of photos, a workspace or a video.

    No photo is opened. A video's `frames` are decoded into the cache, and are photos like any others.
    """
    if masks:
        _check_folder(masks, "a folder of masks")
    if is_video(root):
        taken = take_frames(root, frames or FrameChoice())
        workspace, folder, files, notes = None, taken.folder, taken.names, taken.notes
    else:
        root = root.parent if root.is_file() and TRANSFORMS.fullmatch(root.name) else root
        _check_folder(root, "a folder of photos, a COLMAP workspace or a video")
        workspace, notes = find_workspace(root), []
        folder = root / workspace.images if workspace else root
        files = _files_of(folder, workspace, masks)
    found = [name for name in files if is_photo_name(name)]
    unread = [name for name in files if PurePosixPath(name).suffix.lower() in _UNREAD_SUFFIXES]
    if not found:
        hint = f"; convert {first_few(unread, 1)} first" if unread else ""
        raise InputError(f"{folder}: holds no photos (JPEG, PNG, TIFF, WebP or HEIC){hint}")
    notes += [f"{folder}: skipped, as their format is not read: {first_few(unread)}"] if unread else []

    matched = {glob: {name for name in found if matches_glob(name, glob)} for glob in exclude}
    notes += [f"--exclude {glob}: matches no photo" for glob, names in matched.items() if not names]
    excluded = set().union(*matched.values())
    names = [name for name in found if name not in excluded]
    if not names:
        where = root if is_video(root) else folder
        raise InputError(f"{where}: --exclude leaves none of its {count(len(found), 'photo')}")
    if len(names) > MAX_PHOTOS:
        raise InputError(
            f"{root}: has {len(names):,} photos, and the limit is {MAX_PHOTOS:,}; work on them in parts"
        )

    mask_of = find_masks(masks, names) if masks else _declared_masks(workspace)
    if masks and (bare := [name for name in names if name not in mask_of]):
        notes.append(f"{masks}: has no mask for {first_few(bare)}, so all their pixels count")
    photos = tuple(Entry(name, folder / name, mask_of.get(name)) for name in names)
    left_out = tuple(name for name in found if name in excluded)
    return Collection(
        root, photos, left_out, workspace, masks, tuple(notes), folder if is_video(root) else None
    )


def _files_of(folder: Path, workspace: Workspace | None, masks: Path | None) -> list[str]:
    if workspace and workspace.listed:
        return list(workspace.listed)
    side_files = workspace.side_files() if workspace else set()
    return [n for n in list_files(folder, skip=[masks] if masks else []) if f"images/{n}" not in side_files]


def _declared_masks(workspace: Workspace | None) -> dict[str, Path]:
    """Those that a transforms.json gives its frames."""
    if workspace is None:
        return {}
    return {
        photo.removeprefix(f"{workspace.images}/"): workspace.root / mask
        for transforms in workspace.transforms
        for photo, mask in transforms.photos.items()
        if mask
    }


def _check_folder(path: Path, expected: str) -> None:
    if not path.exists():
        raise InputError(f"{path}: no such {'file or ' if path.suffix else ''}folder")
    if not path.is_dir():
        raise InputError(f"{path}: is a file; expected {expected}")


def matches_glob(name: str, glob: str) -> bool:
    """A glob may stand for the photo or a folder above it, by relative path or by bare name, in any case."""
    path = PurePosixPath(portable_name(name).casefold())
    glob = portable_name(glob).casefold().rstrip("/")
    spellings = [text for place in (path, *path.parents[:-1]) for text in (str(place), place.name)]
    patterns = {glob, glob.removeprefix("**/")}
    return glob in spellings or any(fnmatchcase(text, pattern) for text in spellings for pattern in patterns)


def find_masks(masks: Path, names: Sequence[str]) -> dict[str, Path]:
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
