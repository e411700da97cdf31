"""The `transforms.json` of nerfstudio, instant-ngp and the Blender scenes: the files that it names."""

import json
import os
import re
import unicodedata
from collections.abc import Iterator, Mapping, Set
from dataclasses import dataclass
from itertools import product
from pathlib import Path
from typing import Any

from ..collection.walking import is_photo_name, portable_name
from ..errors import InputError

TRANSFORMS = re.compile(r"transforms(_\w+)?\.json")
_SPLITS = ("train_filenames", "val_filenames", "test_filenames")
_IMPLIED_SUFFIXES = ("", ".png", ".jpg", ".jpeg", ".PNG", ".JPG", ".JPEG")


@dataclass(frozen=True)
class Transforms:
    """Paths are relative to the data set, with forward slashes, and only those inside it count."""

    name: str
    photos: dict[str, str | None]  # each frame's photo, to its mask
    side_files: frozenset[str]  # masks, depths, the point cloud
    strays: tuple[str, ...]  # frames whose photo is missing or lies elsewhere, as they are spelt


def read_transforms(path: Path) -> Transforms | None:
    """None for a file of that name that lists no frames."""
    content = _load(path)
    if not isinstance(content, dict) or "frames" not in content:
        return None
    frames, root = content["frames"], path.parent
    if not isinstance(frames, list):
        raise InputError(f"{path}: damaged (frames should be a list)")
    photos, strays = {}, []
    for number, frame in enumerate(frames):
        if not isinstance(frame, dict) or not isinstance(frame.get("file_path"), str):
            raise InputError(f"{path}: damaged (frame {number} has no file_path)")
        if photo := _photo(root, frame["file_path"]):
            photos[photo] = _inside(root, frame.get("mask_path"))
        else:
            strays.append(frame["file_path"])
    side_files = {_inside(root, holder[key]) for holder, key in _side_paths(content)}
    return Transforms(
        path.name, photos, frozenset(filter(None, side_files)).difference(photos), tuple(strays)
    )


def edit_transforms(path: Path, moved: Mapping[str, str], dropped: Set[str]) -> tuple[bytes, set[str]]:
    """The file for a copy of the data set, and the side files that it names. `moved` gives new paths."""
    root, content, original = path.parent, _load(path), _load(path)

    def follow(text: str, found: str | None) -> str:
        if found is None:  # the copy may be anywhere, so a way out of the data set must not be relative
            target = root / portable_name(text)
            return str(target.resolve()) if ".." in target.parts and os.path.exists(target) else text  # noqa: PTH110
        if Path(text).is_absolute():  # it would lead back to the original
            return moved.get(found, found)
        if moved.get(found, found) == found:
            return text
        return ("./" if text.startswith("./") else "") + moved[found]

    content["frames"] = [f for f in content["frames"] if _photo(root, f["file_path"]) not in dropped]
    for frame in content["frames"]:
        frame["file_path"] = follow(frame["file_path"], _photo(root, frame["file_path"]))
    for split in _SPLITS:
        if isinstance(content.get(split), list):
            listed = [(text, _photo(root, text)) for text in content[split] if isinstance(text, str)]
            content[split] = [follow(text, photo) for text, photo in listed if photo not in dropped]
    named = set()
    for holder, key in _side_paths(content):
        found = _inside(root, holder[key])
        holder[key] = follow(holder[key], found)
        named |= {found} if found else set()
    edited = path.read_bytes() if content == original else json.dumps(content, indent=4).encode() + b"\n"
    return edited, named


def _load(path: Path) -> Any:
    try:
        return json.loads(path.read_bytes())
    except OSError as error:
        raise InputError(f"{path}: {error.strerror}") from error
    except (ValueError, RecursionError) as error:
        raise InputError(f"{path}: damaged ({error})") from error


def _side_paths(content: dict[str, Any]) -> Iterator[tuple[dict[str, Any], str]]:
    """`mask_path`, `depth_file_path`, `ply_file_path`, and whatever else a tool has added in that style."""
    for holder in (content, *content["frames"]):
        for key, value in holder.items():
            if key.endswith("_path") and key != "file_path" and isinstance(value, str):
                yield holder, key


def _photo(root: Path, text: str) -> str | None:
    found = (_inside(root, text + suffix) for suffix in _IMPLIED_SUFFIXES if is_photo_name(text + suffix))
    return next(filter(None, found), None)


def _inside(root: Path, text: object) -> str | None:
    """The relative path of a file in `root`. It may be a link, as `images/` often is."""
    if not isinstance(text, str):
        return None
    bases = os.path.abspath(root), os.path.realpath(root)  # noqa: PTH100
    spellings = text, *(unicodedata.normalize(form, text) for form in ("NFC", "NFD"))  # macOS splits accents
    for base, spelling in product(dict.fromkeys(bases), dict.fromkeys(spellings)):
        path = Path(os.path.normpath(Path(base, spelling.replace("\\", "/"))))
        if path.is_relative_to(base) and os.path.isfile(path):  # noqa: PTH113 (a name may be too long)
            return path.relative_to(base).as_posix()
    return None
