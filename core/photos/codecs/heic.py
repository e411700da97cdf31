"""HEIC, through libheif, which turns the pixels upright as the container says."""

import io
from dataclasses import replace
from typing import BinaryIO

import numpy as np
import pillow_heif

from ..formats import PhotoFormat
from ..photo import Header, Metadata, Photo
from ..samples import photo_from_samples, rescale
from . import Unsupported

_PQ_TRANSFER = 16


def read_header(file: BinaryIO) -> Header:
    image = _open(file)
    return Header(*image.size, PhotoFormat.HEIC, image.has_alpha)


def decode(data: bytes) -> Photo:
    """The primary image. Its orientation tags are reset, or viewers would turn it a second time."""
    image = _open(io.BytesIO(data))
    info = dict(image.info)
    pillow_heif.set_orientation(info)
    metadata = Metadata(
        exif=(info.get("exif") or b"").removeprefix(b"Exif\0\0") or None,
        xmp=info.get("xmp"),
        icc_profile=info.get("icc_profile"),
    )
    samples = np.asarray(image)[:, : image.size[0]]  # rows may be padded
    bits = info["bit_depth"]
    samples = rescale(samples, bits, np.uint16) if bits > 8 else samples.copy()
    photo = photo_from_samples(samples, PhotoFormat.HEIC, metadata, premultiplied=image.premultiplied_alpha)
    return replace(photo, chroma_subsampling=str(info.get("chroma") or 420))


def encode(photo: Photo, quality: int) -> bytes:
    raise Unsupported("HEIC is read but not written; choose JPEG, PNG, TIFF or WebP")


def _open(file: BinaryIO) -> pillow_heif.HeifImage:
    container = pillow_heif.open_heif(file, convert_hdr_to_8bit=False, hdr_to_16bit=False)
    image = container[container.primary_index]
    if image.info.get("nclx_profile", {}).get("transfer_characteristics") == _PQ_TRANSFER:
        raise Unsupported("an HDR (PQ) HEIC; export it with standard dynamic range first")
    return image
