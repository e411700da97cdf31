"""The one writer of photos."""

from dataclasses import replace

from ..errors import InputError
from .codecs import Unsupported, codec_of
from .formats import DEFAULT_QUALITY, PhotoFormat
from .photo import Photo
from .samples import colour_space
from .xmp import without_video


def encode_photo(photo: Photo, format: PhotoFormat, *, quality: int = DEFAULT_QUALITY) -> bytes:
    """The bytes of a file with the photo's pixels, metadata and profile.

    JPEG and WebP round 16 bits to 8, JPEG has no alpha, and only TIFF has an extra band. A profile for
    another kind of samples than those written is left out. The InputError for a photo that the format
    cannot hold names no file: the caller knows which.
    """
    photo = replace(photo, metadata=without_video(photo.metadata))
    written_space = "GRAY" if photo.grey and format is not PhotoFormat.WEBP else "RGB"
    profile = photo.metadata.icc_profile
    if profile is not None and colour_space(profile) != written_space:
        photo = photo.with_icc_profile(None)
    try:
        return codec_of(format).encode(photo, quality)
    except Unsupported as error:
        raise InputError(str(error)) from error
