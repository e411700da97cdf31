"""The photo formats, their suffixes, and the limits that the command line shows. Light to import."""

import re
from enum import StrEnum

DEFAULT_QUALITY = 95  # of JPEG and lossy WebP, 1 to 100
DEFAULT_MAX_PIXELS = 250_000_000  # admits the 200 MP sensors of phones


class PhotoFormat(StrEnum):
    JPEG = "jpeg"
    PNG = "png"
    TIFF = "tiff"
    WEBP = "webp"
    HEIC = "heic"  # read, never written

    @property
    def suffixes(self) -> tuple[str, ...]:
        """In lower case, the usual one first."""
        return _SUFFIXES[self]

    @property
    def suffix(self) -> str:
        """The suffix of a file converted to this format."""
        return self.suffixes[0]


_SUFFIXES = {
    PhotoFormat.JPEG: (".jpg", ".jpeg", ".jpe", ".jfif", ".mpo"),
    PhotoFormat.PNG: (".png",),
    PhotoFormat.TIFF: (".tif", ".tiff"),
    PhotoFormat.WEBP: (".webp",),
    PhotoFormat.HEIC: (".heic", ".heif", ".hif"),
}
PHOTO_SUFFIXES = frozenset(suffix for suffixes in _SUFFIXES.values() for suffix in suffixes)

SIGNATURE_LENGTH = 12
_SIGNATURES = {
    PhotoFormat.JPEG: rb"\xff\xd8\xff",
    PhotoFormat.PNG: rb"\x89PNG\r\n\x1a\n",
    PhotoFormat.TIFF: rb"II[*+]\0|MM\0[*+]",
    PhotoFormat.WEBP: rb"RIFF....WEBP",
    PhotoFormat.HEIC: rb"....ftyp(he[iv][cxms]|m[is]f1)",
}


def format_of(start: bytes) -> PhotoFormat | None:
    """The format of a file that begins with these bytes, whatever its name says."""
    return next((format for format, magic in _SIGNATURES.items() if re.match(magic, start, re.DOTALL)), None)


def default_output_format(format: PhotoFormat, has_alpha: bool = False) -> PhotoFormat:
    """A photo keeps its format, except HEIC, which few photogrammetry tools read."""
    if format is PhotoFormat.HEIC:
        return PhotoFormat.PNG if has_alpha else PhotoFormat.JPEG
    return format
