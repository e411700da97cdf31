"""Blown-out whites, which have lost their true brightness and hue. Colours are [..., 3, S]."""

import numpy as np

FADE = (0.9, 0.99)  # of the lowest channel: from fully trusted to fully blown
MAX_LIFT = 0.1  # a steeper end to the tone curve would show as a contour around the highlight


def lift_highlights(rgb: np.ndarray, mapped: np.ndarray) -> np.ndarray:
    """A blown white was brighter than it shows, so darkening it with the rest would turn it grey."""
    darkened = rgb.max(axis=-2, keepdims=True) - mapped.max(axis=-2, keepdims=True)
    return mapped + _blown(rgb) * darkened.clip(0, MAX_LIFT)


def neutralize_highlights(rgb: np.ndarray, mapped: np.ndarray) -> np.ndarray:
    """White balance would tint a blown white, so it fades to neutral instead."""
    return mapped + _blown(rgb) * (mapped.max(axis=-2, keepdims=True) - mapped)


def _blown(rgb: np.ndarray) -> np.ndarray:
    """[..., 1, S] in 0..1."""
    start, end = FADE
    return ((rgb.min(axis=-2, keepdims=True) - start) / (end - start)).clip(0, 1) ** 2
