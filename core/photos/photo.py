"""A decoded photo, and what is known of one before decoding."""

from dataclasses import dataclass, field, replace

import numpy as np

from .formats import PhotoFormat, default_output_format
from .orientation import read_orientation


@dataclass(frozen=True)
class Header:
    """The size is that of `Photo.rgb`."""

    width: int
    height: int
    format: PhotoFormat
    has_alpha: bool = False

    @property
    def output_format(self) -> PhotoFormat:
        """What this photo is written as, unless the user asks for another format."""
        return default_output_format(self.format, self.has_alpha)


@dataclass(frozen=True)
class Metadata:
    """What travels with the pixels, as the bytes that were read."""

    exif: bytes | None = None  # from its byte-order mark on, without JPEG's "Exif" prefix
    xmp: bytes | None = None
    extended_xmp: bytes | None = None  # the second packet of a JPEG whose XMP exceeds one segment
    icc_profile: bytes | None = None
    jpeg_segments: tuple[tuple[int, bytes], ...] = ()  # (marker, payload): IPTC, comments, makers' own
    dpi: tuple[float, float] | None = None  # across and down, from JFIF or PNG's pHYs; EXIF has its own

    @property
    def orientation(self) -> int:
        """The EXIF orientation, 1 to 8, that shows the pixels upright."""
        return read_orientation(self.exif, self.xmp)


@dataclass(frozen=True)
class Photo:
    """Pixels in stored order: the EXIF orientation is not applied."""

    rgb: np.ndarray  # [h, w, 3] uint8 or uint16, C-contiguous, not premultiplied; grey is repeated
    alpha: np.ndarray | None = None  # [h, w], of the same dtype
    grey: bool = False  # written as one channel, the luma of `rgb`
    format: PhotoFormat = PhotoFormat.PNG  # of the file it came from
    metadata: Metadata = field(default_factory=Metadata)
    chroma_subsampling: str = "444"  # "444", "422", "440" or "420": what a JPEG of it uses
    lossless_webp: bool = False
    extra_band: np.ndarray | None = None  # [h, w]: a TIFF's band that is no alpha, such as near infrared

    def with_icc_profile(self, icc_profile: bytes | None) -> "Photo":
        """The same pixels, declared to be in another colour space (None means sRGB)."""
        return replace(self, metadata=replace(self.metadata, icc_profile=icc_profile))
