"""Pictures inside the page, which together stay within a budget however many photos there are."""

import base64
from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache

import cv2
import numpy as np

from ..harmonize.guess import profile_conversion
from ..photos.samples import to_8_bits

BUDGET = 15_000_000  # bytes of WebP for the photos; base64 adds a third
MOST_SHOWN = 2500  # photos: more would get pictures too small to judge
_LARGE = 24  # photos, the first on the page, that get a larger share
_LONGEST_SIDE = 960
_BYTES_PER_SQUARED_SIDE = 0.11  # of an ordinary photo at this quality
_QUALITY = 72
_conversion = lru_cache(maxsize=8)(profile_conversion)


@dataclass(frozen=True)
class Picture:
    uri: str
    width: int
    height: int


def allowances(photos: int, pictures_each: int) -> list[int]:
    """Bytes for each picture of each photo, in the page's order; 0 for a photo that gets none."""
    large, small = min(photos, _LARGE), max(min(photos, MOST_SHOWN) - _LARGE, 0)
    even = BUDGET / pictures_each / max(large + small, 1)
    ample = max(even, BUDGET / 8 / pictures_each / _LARGE)
    sizes = [int(ample)] * large + [0] * (photos - large)
    for index in np.linspace(large, photos - 1, small).round().astype(int):
        sizes[index] = int((BUDGET / pictures_each - large * ample) / small)
    return sizes


def side_for(allowance: int) -> int:
    return min(round((allowance / _BYTES_PER_SQUARED_SIDE) ** 0.5), _LONGEST_SIDE)


def embed(pictures: Sequence[np.ndarray], allowance: int) -> list[Picture]:
    """[h, w, 3] uint8 pictures of one shape. They stay of one size, so that they can be compared."""
    height, width, _ = pictures[0].shape
    scale = min(1, side_for(allowance) / max(height, width))
    while True:
        size = max(1, round(width * scale)), max(1, round(height * scale))
        files = [_webp(cv2.resize(rgb, size, interpolation=cv2.INTER_AREA)) for rgb in pictures]
        excess = sum(map(len, files)) / (allowance * len(files))
        if excess <= 1 or max(size) <= 16:
            return [Picture(f"data:image/webp;base64,{base64.b64encode(f).decode()}", *size) for f in files]
        scale *= 0.95 / excess**0.6


def in_srgb(rgb: np.ndarray, icc_profile: bytes | None) -> np.ndarray:
    """[h, w, 3] uint8 or uint16 as uint8, in the colours that a browser assumes."""
    rgb = to_8_bits(rgb)
    if icc_profile is None:
        return rgb
    converted = _conversion(icc_profile, None)(rgb.reshape(-1, 3).T / np.float32(255))
    return (converted.T * 255).round().clip(0, 255).astype(np.uint8).reshape(rgb.shape)


def _webp(rgb: np.ndarray) -> bytes:
    from imagecodecs import webp_encode

    return bytes(webp_encode(rgb, level=_QUALITY, lossless=False, method=2))
