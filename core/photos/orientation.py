"""Which way up a photo is shown: EXIF's orientations 1 to 8."""

import re

import numpy as np

from . import exif

_IN_XMP = re.compile(rb"""tiff:Orientation(?:\s*=\s*["']|>)\s*([1-8])\b""")

# What shows a photo upright: whether to transpose it, then the axes to flip.
_TURNS = {
    1: (False, ()), 2: (False, (-1,)), 3: (False, (-2, -1)), 4: (False, (-2,)),
    5: (True, ()), 6: (True, (-1,)), 7: (True, (-2, -1)), 8: (True, (-2,)),
}  # fmt: skip


def read_orientation(exif_block: bytes | None, xmp: bytes | None) -> int:
    """EXIF's, or XMP's where EXIF has no such field, as in Pillow."""
    tree = exif.parse(exif_block)
    if exif.ORIENTATION not in tree.root and (found := _IN_XMP.search(xmp or b"")):
        return int(found[1])
    return tree.orientation


def upright(pixels: np.ndarray, orientation: int) -> np.ndarray:
    """[h, w, ...] as a viewer shows it, C-contiguous."""
    planes = upright_planes(np.moveaxis(pixels, (0, 1), (-2, -1)), orientation)
    return np.ascontiguousarray(np.moveaxis(planes, (-2, -1), (0, 1)))


def upright_planes(planes: np.ndarray, orientation: int) -> np.ndarray:
    """A view of [..., h, w] as a viewer shows it."""
    transposed, flips = _TURNS[orientation]
    return np.flip(planes.swapaxes(-1, -2) if transposed else planes, flips)


def stored_planes(planes: np.ndarray, orientation: int) -> np.ndarray:
    """The inverse of `upright_planes`."""
    transposed, flips = _TURNS[orientation]
    return np.flip(planes, flips).swapaxes(-1, -2) if transposed else np.flip(planes, flips)
