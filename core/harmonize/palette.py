"""A few hundred of a photo's colours, which stand for all of them."""

import numpy as np

from ..photos.thumbnail import Thumbnail

PALETTE_SIZE = 448


def palette_of(thumbnail: Thumbnail) -> np.ndarray:
    """[3, PALETTE_SIZE] float32: a sample of the photo's unmasked colours."""
    valid = thumbnail.valid
    pixels = thumbnail.rgb[valid] if valid is not None and valid.any() else thumbnail.rgb.reshape(-1, 3)
    chosen = pixels[np.random.default_rng(0).integers(len(pixels), size=PALETTE_SIZE)]
    return chosen.T * np.float32(1 / np.iinfo(pixels.dtype).max)


def is_in_colour(palette: np.ndarray) -> bool:
    return bool(np.ptp(palette, axis=0).mean() > 0.01 * palette.mean())
