"""Smoothing a path tracer's noise: the light is averaged within each surface, and its texture is kept."""

import numpy as np

from ..colour import LUMINANCE

CONVERGED = 256  # samples per pixel from which pictures are left as they were traced
_DARKEST = 0.04
_NORMAL, _ALBEDO, _LIGHT, _SPACE = 0.4, 1.0, 1.0, 4.0  # squared distances at which a weight falls to 1/e


class Denoiser:
    """For one view under any light. `guides` is [s, s, 6]: albedo and normal, both zero in the sky."""

    def __init__(self, guides: np.ndarray, samples: int) -> None:
        self._albedo, normal = guides[..., :3] + _DARKEST, guides[..., 3:]
        self._samples, self._is_sky = samples, ~normal.any(-1, keepdims=True)
        features = np.dstack([normal / _NORMAL**0.5, np.log(self._albedo @ LUMINANCE) / _ALBEDO**0.5])
        steps = np.arange(-2, 3) ** 2
        unlike = ((_windows(features) - features[..., None, None]) ** 2).sum(2)
        self._weights = np.exp(-unlike - (steps + steps[:, None]) / _SPACE, dtype=np.float32)  # [s, s, 5, 5]

    def __call__(self, radiance: np.ndarray) -> np.ndarray:
        light = radiance / self._albedo
        brightness = (light @ LUMINANCE)[..., None] + 1e-9
        pilot = (brightness + _average(brightness, self._weights))[..., 0]
        around, own = _windows(pilot), pilot[..., None, None]
        contrast = ((around - own) / (around + own)) ** 2  # beyond the noise, this is a shadow's edge
        smooth = _average(light, self._weights * np.exp(-contrast * (self._samples / _LIGHT)))
        return np.where(self._is_sky, radiance, smooth * self._albedo)


def _windows(image: np.ndarray) -> np.ndarray:
    """[s, s, ..., 5, 5]"""
    padded = np.pad(image, [(2, 2), (2, 2)] + [(0, 0)] * (image.ndim - 2), "reflect")
    return np.lib.stride_tricks.sliding_window_view(padded, (5, 5), (0, 1))


def _average(image: np.ndarray, weights: np.ndarray) -> np.ndarray:
    return np.einsum("hwcij,hwij->hwc", _windows(image), weights) / weights.sum((2, 3))[..., None]
