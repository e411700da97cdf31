"""The small copy of a photo that every estimate works on."""

from dataclasses import dataclass

import numpy as np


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
