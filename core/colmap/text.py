"""Text models as people and other programs save them, respelt for COLMAP's strict reader.

That reader splits on single spaces and ends an image's name at the first, so names are percent-encoded.
"""

import math
import re
from collections.abc import Iterator
from pathlib import Path
from urllib.parse import quote

from ..errors import InputError

_FIELDS_BEFORE_NAME = 9
_LAST_IS_NUMBER = re.compile(r"-?[0-9]+")
_NUMBER = re.compile(r"[-+]?([0-9]+\.?[0-9]*|\.[0-9]+)([eE][-+]?[0-9]+)?")


def respell(path: Path) -> str:
    """The content of one of a model's text files."""
    lines = path.read_text(encoding="utf-8-sig", errors="surrogateescape").split("\n")
    if "\0" in lines[0]:
        raise InputError(f"{path}: is not UTF-8 text; save it as that")
    rows = [(number, row) for number, line in enumerate(lines, 1) if (row := line.strip()) and row[0] != "#"]
    if path.name == "images.txt":
        tidy = _image_lines(rows, path)
    else:
        respelt = _camera_line if path.name == "cameras.txt" else _plain_line
        tidy = (respelt(row, f"{path}: line {number}") for number, row in rows)
    return "".join(f"{line}\n" for line in tidy)


def _plain_line(row: str, where: str) -> str:
    """COLMAP would end a number at a decimal comma, and drop the rest of the line without a word."""
    if "," in row:
        _check_numbers([field for field in row.split() if "," in field], where)
    return " ".join(row.split())


def _camera_line(row: str, where: str) -> str:
    """Scripts often write the width and height as `1920.0`."""
    fields = row.split()
    if len(fields) < 5:
        raise InputError(f"{where} should hold a camera's id, model, width, height and parameters")
    _check_numbers([fields[0], *fields[2:]], where)
    fields[2:4] = [re.sub(r"\.0*$", "", side) for side in fields[2:4]]
    return " ".join(fields)


def _check_numbers(fields: list[str], where: str) -> None:
    for field in fields:
        if not _NUMBER.fullmatch(field):
            raise InputError(f"{where} has {field[:30]!r} where a number such as 0.25 belongs")


def _image_lines(rows: list[tuple[int, str]], path: Path) -> Iterator[str]:
    """Two lines per image. The second, its points, may be empty or absent, and ends in a whole number."""
    awaiting_points = False
    for number, row in rows:
        if awaiting_points and _LAST_IS_NUMBER.fullmatch(row.rsplit(maxsplit=1)[-1]) and not _is_image(row):
            yield _plain_line(row, f"{path}: line {number}")
            awaiting_points = False
            continue
        if awaiting_points:
            yield ""
        *fields, name = row.split(maxsplit=_FIELDS_BEFORE_NAME)
        if len(fields) < _FIELDS_BEFORE_NAME:
            raise InputError(f"{path}: line {number} should hold an image's id, pose, camera and name")
        _check_numbers(fields, f"{path}: line {number}")
        yield " ".join([*fields, quote(name, errors="surrogateescape")])
        awaiting_points = True
    if awaiting_points:
        yield ""


def _is_image(row: str) -> bool:
    """Whether a row that ends in a whole number is an image with such a name, and not a row of points.

    Points come in threes. Where the count fits both, a rotation of unit length tells.
    """
    *head, _ = row.split(maxsplit=_FIELDS_BEFORE_NAME)
    if len(head) < _FIELDS_BEFORE_NAME or not (head[0].isdigit() and head[-1].isdigit()):
        return False
    if not all(map(_NUMBER.fullmatch, head)):
        return False
    return len(row.split()) % 3 != 0 or math.isclose(math.hypot(*map(float, head[1:5])), 1, abs_tol=0.01)
