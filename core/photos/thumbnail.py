"""The small copy of a photo that every estimate works on."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np

from ..errors import InputError
from .formats import DEFAULT_MAX_PIXELS
from .photo import Header
from .reading import read_photo, read_reduced

_OVERSAMPLING = 1.5  # decoded pixels per thumbnail pixel, at least: averaging fewer only blurs
_SHAPE_TOLERANCE = 1.0  # pixels by which a resized mask's sides may have been rounded


@dataclass(frozen=True)
class Thumbnail:
    """The whole photo, area-averaged, in the pixel order of `read_photo`."""

    rgb: np.ndarray  # [h, w, 3], uint8 or uint16 like the photo; grey is repeated
    valid: np.ndarray | None = None  # [h, w] bool, False where masked or transparent; None if all count
    orientation: int = 1  # the EXIF orientation, 1 to 8, that shows `rgb` upright
    icc_profile: bytes | None = None

    def unit_rgb(self) -> np.ndarray:
        """[h, w, 3] float32 in 0..1."""
        return self.rgb * np.float32(1 / np.iinfo(self.rgb.dtype).max)


def read_thumbnail(
    path: Path, long_side: int, mask: Path | None = None, max_pixels: int = DEFAULT_MAX_PIXELS
) -> Thumbnail:
    """The photo with its longer side reduced to `long_side`; a smaller photo keeps its size.

    A pixel is valid only if all that it averages is opaque and unmasked, so nothing bleeds into it.
    """
    photo, header, reduction = read_reduced(path, _OVERSAMPLING * long_side, max_pixels)
    scale = min(1.0, long_side / max(header.width, header.height))
    size = max(1, round(header.width * scale)), max(1, round(header.height * scale))
    extent = header.width / reduction, header.height / reduction

    ignored = []
    if photo.alpha is not None:
        # Mattes are often a few levels short of opaque where they mean opaque.
        ignored.append(photo.alpha < 0.9 * np.iinfo(photo.alpha.dtype).max)
    if mask is not None:
        masked = _read_mask(mask, path, header, max_pixels)
        if reduction > 1:
            masked = _grow_to_blocks(masked, header, reduction)
        ignored.append(masked)
    touched = [_any_in_area(pixels, size) for pixels in ignored if pixels.any()]
    valid = ~np.logical_or.reduce(touched) if touched else None
    metadata = photo.metadata
    return Thumbnail(
        _area_average(photo.rgb, extent, size), valid, metadata.orientation, metadata.icc_profile
    )


def _area_average(image: np.ndarray, extent: tuple[float, float], size: tuple[int, int]) -> np.ndarray:
    """The top-left `extent` (width, height; fractions count) of [h, w, 3], averaged down to `size`."""
    import cv2

    width, height = size
    averaged = cv2.resize(
        image, None, fx=width / extent[0], fy=height / extent[1], interpolation=cv2.INTER_AREA
    )
    return np.ascontiguousarray(averaged[:height, :width])


def _any_in_area(flags: np.ndarray, size: tuple[int, int]) -> np.ndarray:
    """[h, w] bool to `size` (width, height): True where a cell overlaps any True pixel, however little."""
    for cells in reversed(size):
        edges = np.arange(cells + 1) * len(flags)
        starts, ends = edges[:-1] // cells, -(-edges[1:] // cells)
        flags = np.stack(
            [flags[start:end].any(axis=0) for start, end in zip(starts, ends, strict=True)], axis=1
        )
    return flags


def _grow_to_blocks(masked: np.ndarray, header: Header, reduction: int) -> np.ndarray:
    """A reduced JPEG's pixels already mix squares of that side, so masked pixels reach that much further."""
    import cv2

    reach = -(-(reduction - 1) * masked.shape[1] // header.width)
    return cv2.dilate(masked.view(np.uint8), np.ones((2 * reach + 1,) * 2, np.uint8)).view(bool)


def _read_mask(mask: Path, photo: Path, header: Header, max_pixels: int) -> np.ndarray:
    """[h, w] bool, True where black or transparent. It may be a resized copy, as for `images_4/`."""
    image = read_photo(mask, max_pixels)
    height, width, _ = image.rgb.shape
    skew = abs(width * header.height - height * header.width)
    if skew > _SHAPE_TOLERANCE * (max(width, header.width) + max(height, header.height)):
        raise InputError(
            f"{mask}: a mask of {width} x {height} does not fit {photo.name}, "
            f"which is stored as {header.width} x {header.height}"
        )
    red, green, blue = np.moveaxis(image.rgb, 2, 0)
    masked = (red if image.grey else red | green | blue) == 0
    return masked if image.alpha is None else masked | (image.alpha == 0)
