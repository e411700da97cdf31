"""A cautious correction for photos that share nothing with the reference.

Their statistics differ because of what they show as much as how they were taken. So only exposure and white
balance move, hardly at all for a small difference, and never the whole way.
"""

from collections.abc import Callable
from io import BytesIO

import numpy as np
from PIL import Image, ImageCms

from ..colour import to_encoded, to_linear
from .response import OPPONENTS

# Along OPPONENTS, in logarithms: how much well-taken photos of different things differ anyway.
USUAL_DIFFERENCE = np.array([0.6, 0.25, 0.12])
LARGEST_SHARE = np.array([0.9, 0.7, 0.7])

Recolouring = Callable[[np.ndarray], np.ndarray]  # of [..., 3, S] colours


def guess_correction(colours: np.ndarray, target: np.ndarray, *, in_colour: bool) -> Recolouring:
    """Move colours [3, S] towards the statistics of `target` [3, T]."""
    difference = _exposure_and_balance(target) - _exposure_and_balance(colours)
    share = LARGEST_SHARE * difference**2 / (difference**2 + USUAL_DIFFERENCE**2) * [1, in_colour, in_colour]
    gain = np.exp(OPPONENTS @ (share * difference)).astype(np.float32)[:, None]
    return lambda rgb: to_encoded(gain * to_linear(rgb))


def profile_conversion(source: bytes | None, target: bytes | None) -> Recolouring:
    """From one ICC profile's colours to another's. No profile, or one that is not for RGB, means sRGB."""
    if source == target:
        return lambda rgb: rgb
    transform = ImageCms.buildTransform(_rgb_profile(source), _rgb_profile(target), "RGB", "RGB")

    def convert(rgb: np.ndarray) -> np.ndarray:
        pixels = (rgb.swapaxes(-1, -2).clip(0, 1) * 255).round().astype(np.uint8)
        converted = np.asarray(transform.apply(Image.fromarray(pixels.reshape(1, -1, 3)))).reshape(
            pixels.shape
        )
        return rgb + (converted.astype(np.float32) - pixels).swapaxes(-1, -2) / 255

    return convert


def _rgb_profile(profile: bytes | None) -> ImageCms.ImageCmsProfile:
    srgb = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB"))
    try:
        parsed = ImageCms.ImageCmsProfile(BytesIO(profile or b""))
        ImageCms.buildTransform(srgb, parsed, "RGB", "RGB")
    except (OSError, ImageCms.PyCMSError):
        return srgb
    return parsed


def _exposure_and_balance(colours: np.ndarray) -> np.ndarray:
    """[3] along OPPONENTS. A mean of square roots heeds neither deep shadows nor a few lamps too much."""
    levels = np.sqrt(to_linear(colours.clip(0, 1))).mean(axis=1) ** 2
    return np.linalg.solve(OPPONENTS, np.log(levels + 0.002))
