"""From radiance to a photo: metering, a partial white balance, and a tone curve with a shoulder."""

import numpy as np

from ..colour import LUMINANCE, to_encoded
from .shapes import Random

_MIDDLE_GREY = 0.2
_WHITE_BALANCE = 0.35  # the share of the cast that is taken out; evening should still look warm
_KNEE = 0.5


def meter(random: Random, radiance: np.ndarray) -> np.ndarray:
    """[3] gains, from [..., 3] samples of the scene under one light, with a photographer's error."""
    pixels = radiance.reshape(-1, 3)
    brightness = pixels @ LUMINANCE + 1e-9
    pixels = pixels * np.minimum(1, np.quantile(brightness, 0.8) / brightness)[:, None]  # skies may burn out
    average = pixels.mean(0) + 1e-9
    grey = average @ LUMINANCE
    return _MIDDLE_GREY / grey * (grey / average) ** _WHITE_BALANCE * 2 ** random.uniform(-0.6, 0.4)


def develop(radiance: np.ndarray, gains: np.ndarray) -> np.ndarray:
    """[h, w, 3] uint8 sRGB."""
    exposed = np.nan_to_num(radiance * gains).clip(0)
    exposed *= (exposed + 0.012) / (exposed + 0.024)  # a toe, for a camera's deeper blacks
    shoulder = _KNEE + (1 - _KNEE) * np.tanh((exposed - _KNEE) / (1 - _KNEE))
    toned = np.where(exposed < _KNEE, exposed, shoulder)
    return (255 * to_encoded(toned)).round().astype(np.uint8)
