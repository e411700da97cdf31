"""Text models as people and other programs save them, respelt for COLMAP's strict reader.

That reader splits on single spaces and ends an image's name at the first, so names are percent-encoded.
"""

import re
from collections.abc import Iterator
from pathlib import Path
from urllib.parse import quote

from ..errors import InputError

_FIELDS_BEFORE_NAME = 9
_LAST_IS_NUMBER = re.compile(r"-?[0-9]+")


def respell(path: Path) -> str:
    """The content of one of a model's text files."""
    lines = path.read_text(encoding="utf-8-sig", errors="surrogateescape").split("\n")
    rows = [(number, row) for number, line in enumerate(lines, 1) if (row := line.strip()) and row[0] != "#"]
    tidy = _image_lines(rows, path) if path.name == "images.txt" else (" ".join(r.split()) for _, r in rows)
    return "".join(f"{line}\n" for line in tidy)


def _image_lines(rows: list[tuple[int, str]], path: Path) -> Iterator[str]:
    """Two lines per image. The second, its points, may be empty or absent, and ends in a whole number."""
    awaiting_points = False
    for number, row in rows:
        if awaiting_points and _LAST_IS_NUMBER.fullmatch(row.rsplit(maxsplit=1)[-1]):
            yield " ".join(row.split())
            awaiting_points = False
            continue
        if awaiting_points:
            yield ""
        *fields, name = row.split(maxsplit=_FIELDS_BEFORE_NAME)
        if len(fields) < _FIELDS_BEFORE_NAME:
            raise InputError(f"{path}: line {number} should hold an image's id, pose, camera and name")
        yield " ".join([*fields, quote(name, errors="surrogateescape")])
        awaiting_points = True
    if awaiting_points:
        yield ""
