"""Which photos are held out: Photo Tourism's table, a list of names, or every eighth."""

import csv
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from ..collection.pairing import pair_names
from ..errors import InputError
from ..wording import count, first_few

HELD_OUT_EVERY = 8  # as in Mip-NeRF 360, and most papers since
TEST_LIST = "test.txt"


@dataclass(frozen=True)
class Split:
    train: frozenset[str]
    test: frozenset[str]
    source: str  # for the user: what decided it
    notes: tuple[str, ...] = ()


def find_split(folders: Sequence[Path], names: Sequence[str]) -> Split:
    """Of the photos called `names`, by the first split file in `folders`."""
    for folder in folders:
        lists = [path for path in [folder / TEST_LIST] if path.is_file()]
        tables = [path for path in sorted(folder.glob("*.[tT][sS][vV]")) if not path.name.startswith(".")]
        if lists:
            test = [line.strip() for line in _lines(lists[0]) if line.strip() and not line.startswith("#")]
            return _among(names, None, test, lists[0])
        if len(tables) > 1:
            listed = first_few([path.name for path in tables])
            raise InputError(f"{folder}: holds several split files ({listed}); keep only one there")
        if tables:
            return _among(names, *_read_table(tables[0]), tables[0])
    held_out = frozenset(names[::HELD_OUT_EVERY])
    return Split(frozenset(names) - held_out, held_out, f"every {HELD_OUT_EVERY}th photo by name")


def _read_table(path: Path) -> tuple[list[str], list[str]]:
    """The names to train and to test on. A row without an id is no part of either, as in NeRF-W's loaders."""
    try:
        table = [[cell.strip() for cell in row] for row in csv.reader(_lines(path), "excel-tab")]
    except csv.Error as error:
        raise InputError(f"{path}: is no tab-separated table ({error})") from error
    rows = ((number, cells) for number, cells in enumerate(table, 1) if any(cells))
    header = next(([cell.lower() for cell in cells] for _, cells in rows), [])
    if not {"filename", "split"} <= set(header):
        raise InputError(f"{path}: its first line must name the columns filename and split, between tabs")
    parts: dict[str, list[str]] = {"train": [], "test": [], "val": []}
    for number, cells in rows:
        row = dict(zip(header, cells, strict=False))
        if row.get("id") != "":
            part = row.get("split", "").lower()
            if part not in parts or not row.get("filename"):
                raise InputError(f"{path}: line {number} needs a filename, and a split of train, val or test")
            parts[part].append(row["filename"])
    return parts["train"], parts["test"]


def _lines(path: Path) -> list[str]:
    try:
        return path.read_text(encoding="utf-8-sig").splitlines()
    except UnicodeDecodeError as error:
        raise InputError(f"{path}: is not UTF-8 text; save it as that") from error


def _among(names: Sequence[str], train: list[str] | None, test: list[str], path: Path) -> Split:
    """Without `train`, all that is not in `test`."""
    listed = list(dict.fromkeys([*(train or []), *test]))
    found = pair_names(listed, names)
    held_out = frozenset(found[name] for name in test if name in found)
    if not held_out:
        hint = f"none of {first_few(test)} is a photo with a pose" if test else "it names no test photo"
        raise InputError(f"{path}: leaves nothing to score, as {hint}")
    kept = names if train is None else [found[name] for name in train if name in found]
    absent = [name for name in listed if name not in found]
    note = f"{path}: skipped {count(len(absent), 'name')} with no photo or no pose: {first_few(absent)}"
    return Split(frozenset(kept) - held_out, held_out, path.name, (note,) if absent else ())
