"""WebP. Pillow reads the container and encodes; imagecodecs decodes, straight to numpy."""

import io
import struct
from dataclasses import replace
from typing import BinaryIO

import imagecodecs
from PIL import Image
from PIL.WebPImagePlugin import WebPImageFile

from .. import xmp
from ..formats import PhotoFormat
from ..photo import Header, Metadata, Photo
from ..samples import photo_from_samples, samples_of, to_8_bits
from . import Unsupported

_MAX_SIDE = 16383


def read_header(file: BinaryIO) -> Header:
    container = WebPImageFile(file)
    if container.is_animated:
        raise Unsupported("an animated WebP, not a photo")
    return Header(*container.size, PhotoFormat.WEBP, container.mode == "RGBA")


def decode(data: bytes) -> Photo:
    info = WebPImageFile(io.BytesIO(data)).info
    exif = info.get("exif", b"").removeprefix(b"Exif\0\0") or None
    metadata = Metadata(exif=exif, xmp=info.get("xmp"), icc_profile=info.get("icc_profile"))
    photo = photo_from_samples(imagecodecs.webp_decode(data), PhotoFormat.WEBP, metadata)
    lossless = _is_lossless(data)
    return replace(photo, lossless_webp=lossless, chroma_subsampling="444" if lossless else "420")


def encode(photo: Photo, quality: int) -> bytes:
    if max(photo.rgb.shape) > _MAX_SIDE:
        raise Unsupported(f"WebP holds at most {_MAX_SIDE:,} pixels a side")
    samples = to_8_bits(samples_of(photo))
    file = io.BytesIO()
    Image.fromarray(samples[..., 0] if samples.shape[2] == 1 else samples).save(
        file,
        "WEBP",
        lossless=photo.lossless_webp,
        quality=25 if photo.lossless_webp else quality,  # without loss, this is the effort
        method=1 if photo.lossless_webp else 2,
        exact=True,  # keep the colours under transparent pixels
        exif=photo.metadata.exif or b"",
        xmp=xmp.as_one_packet(photo.metadata) or b"",
        icc_profile=photo.metadata.icc_profile,
    )
    return file.getvalue()


def _is_lossless(data: bytes) -> bool:
    start = 12
    while start + 8 <= len(data):
        kind, size = struct.unpack_from("<4sI", data, start)
        if kind == b"VP8L":
            return True
        start += 8 + size + size % 2
    return False
