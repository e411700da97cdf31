"""The one reader of photos. Whatever goes wrong with a file is an InputError that names it."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO

from ..errors import InputError
from .codecs import Unsupported, codec_of
from .formats import DEFAULT_MAX_PIXELS, SIGNATURE_LENGTH, PhotoFormat, format_of
from .photo import Header, Photo

__all__ = ["DEFAULT_MAX_PIXELS", "Header", "read_header", "read_photo", "read_reduced"]


def read_header(path: Path, max_pixels: int | None = None) -> Header:
    """Size and format, without decoding. Any size is accepted unless there is a `max_pixels`."""
    with _opened(path, max_pixels) as (_, header):
        return header


def read_photo(path: Path, max_pixels: int = DEFAULT_MAX_PIXELS) -> Photo:
    """The photo at full size and depth. A larger one than `max_pixels` is refused before decoding."""
    with _opened(path, max_pixels) as (file, header):
        return codec_of(header.format).decode(file.read())


def read_reduced(path: Path, long_side: float, max_pixels: int) -> tuple[Photo, Header, int]:
    """The photo as small as its format decodes cheaply, but no smaller than `long_side`.

    Also returns the full-size header, and how many stored pixels make one side of a decoded pixel.
    The last row and column may reach past the photo's edge.
    """
    with _opened(path, max_pixels) as (file, header):
        if header.format is not PhotoFormat.JPEG:
            return codec_of(header.format).decode(file.read()), header, 1

        from .codecs import jpeg

        short, long = sorted((header.width, header.height))
        reduction = next((n for n in (8, 4, 2) if long >= n * long_side and short >= 8 * n), 1)
        return jpeg.decode(file.read(), reduction), header, reduction


@contextmanager
def _opened(path: Path, max_pixels: int | None) -> Iterator[tuple[BinaryIO, Header]]:
    """The file at its start, and its header."""
    try:
        file = path.open("rb")
        start = file.read(SIGNATURE_LENGTH)
    except OSError as error:
        raise InputError(f"{path}: {error.strerror}") from error
    with file:
        format = format_of(start)
        if format is None:
            cause = "not a JPEG, PNG, TIFF, WebP or HEIC image" if start else "the file is empty"
            raise InputError(f"{path}: {cause}")
        codec = codec_of(format)
        try:
            file.seek(0)
            header = codec.read_header(file)
            _check_size(header, max_pixels)
            file.seek(0)
            yield file, header
        except Unsupported as error:
            raise InputError(f"{path}: {error}") from error
        except MemoryError as error:
            raise InputError(f"{path}: not enough memory to decode it") from error
        except Exception as error:  # on a damaged file, decoders raise errors of every class
            cause = " ".join(str(error).split()) or type(error).__name__
            raise InputError(f"{path}: damaged or unreadable {format.name} ({cause})") from error


def _check_size(header: Header, max_pixels: int | None) -> None:
    pixels = header.width * header.height
    if pixels == 0:
        raise ValueError("it has no pixels")
    if max_pixels is not None and pixels > max_pixels:
        raise Unsupported(
            f"{header.width} x {header.height} is {pixels:,} pixels, over the limit of {max_pixels:,}; "
            "--max-pixels raises it"
        )
