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
    awaiting_points, omits_points, image_line = False, False, 0
    for number, row in rows:
        in_place = number == image_line + 1 and not omits_points  # where COLMAP would read points
        if awaiting_points and _is_points(row, in_place):
            yield _plain_line(row, f"{path}: line {number}")
            awaiting_points = False
            continue
        if awaiting_points:
            omits_points |= in_place
            yield ""
        image_line = number
        *fields, name = row.split(maxsplit=_FIELDS_BEFORE_NAME)
        if len(fields) < _FIELDS_BEFORE_NAME:
            raise InputError(f"{path}: line {number} should hold an image's id, pose, camera and name")
        _check_numbers(fields, f"{path}: line {number}")
        yield " ".join([*fields, quote(name, errors="surrogateescape")])
        awaiting_points = True
    if awaiting_points:
        yield ""


def _is_points(row: str, in_place: bool) -> bool:
    """Whether a row is points, and not an image whose name ends in a number.

    Points come in threes, and an image's rotation has unit length. Where both fit, the row's place tells.
    """
    fields = row.split()
    head, name = fields[:_FIELDS_BEFORE_NAME], fields[_FIELDS_BEFORE_NAME:]
    if not _LAST_IS_NUMBER.fullmatch(fields[-1]):
        return False
    if not (name and head[0].isdigit() and head[-1].isdigit() and all(map(_NUMBER.fullmatch, head))):
        return True
    is_unit = math.isclose(math.hypot(*map(float, head[1:5])), 1, abs_tol=0.01)
    return len(fields) % 3 == 0 and (not is_unit or (in_place and all(map(_NUMBER.fullmatch, name))))
