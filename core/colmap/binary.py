"""Checking that a model's binary file is whole.

COLMAP's reader does not notice the end of a file: after a cut it invents values, or fills the memory.
Each function here takes the offset of one record and returns that of the next.
"""

import struct
from collections.abc import Callable
from pathlib import Path

import pycolmap

from ..errors import InputError

_POSE = 7 * 8


def check_whole(path: Path) -> None:
    data, skip = path.read_bytes(), _RECORDS[path.stem]
    try:
        end = 8
        for _ in range(_number("<Q", data, 0)):
            end = skip(data, end)
    except (struct.error, ValueError, OverflowError):
        end = len(data) + 1
    if end > len(data):
        raise InputError(f"{path}: damaged or cut short")


def _number(code: str, data: bytes, offset: int) -> int:
    return struct.unpack_from(code, data, offset)[0]


def _camera(data: bytes, start: int) -> int:
    model = pycolmap.CameraModelId(_number("<i", data, start + 4))
    return start + 24 + 8 * len(pycolmap.Camera.create_from_model_id(0, model, 1, 1, 1).params)


def _rig(data: bytes, start: int) -> int:
    end = start + 8
    for sensor in range(_number("<I", data, start + 4)):
        end += 8
        if sensor > 0:  # the first sensor is the rig's origin
            end += 1 + _POSE * _number("<?", data, end)
    return end


def _frame(data: bytes, start: int) -> int:
    count_at = start + 8 + _POSE
    return count_at + 4 + 16 * _number("<I", data, count_at)


def _image(data: bytes, start: int) -> int:
    count_at = data.index(b"\0", start + 8 + _POSE) + 1  # after the name
    return count_at + 8 + 24 * _number("<Q", data, count_at)


def _point(data: bytes, start: int) -> int:
    count_at = start + 43  # after the id, position, colour and error
    return count_at + 8 + 8 * _number("<Q", data, count_at)


_RECORDS: dict[str, Callable[[bytes, int], int]] = {
    "cameras": _camera,
    "rigs": _rig,
    "frames": _frame,
    "images": _image,
    "points3D": _point,
}
