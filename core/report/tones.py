"""A photo's exposure and colour in three numbers, and charts of them."""

from dataclasses import dataclass

import cv2
import numpy as np

from ..colour import LUMINANCE_64

CHART_WIDTH, CHART_HEIGHT = 1000, 96
_AXES = (("Exposure", "darker", "brighter"), ("Warmth", "bluer", "redder"), ("Tint", "magenta", "greener"))
_SMALLEST_RANGES = (0.5, 0.25, 0.25)  # so that a steady set looks steady
_ROOT_OF_LIGHT = (np.arange(256, dtype=np.float32) / 255) ** 1.1


@dataclass(frozen=True)
class Tone:
    stops: np.ndarray  # [3]: log2 of the luminance, of red over blue, and of green over those two
    clipped: float  # the share of pixels that are black, or at the top of a channel's range


@dataclass(frozen=True)
class Chart:
    """Paths are in SVG's notation, on a sheet of CHART_WIDTH x CHART_HEIGHT with zero in the middle."""

    title: str
    lower: str
    higher: str
    limit: float  # the value at the top
    before: str
    after: str
    changes: str
    median_change: float
    largest_change: float


def measure_tone(rgb: np.ndarray, valid: np.ndarray | None) -> Tone:
    """`rgb` is [h, w, 3] uint8. A mean of square roots heeds neither shadows nor a few lamps too much."""
    mask = valid.view(np.uint8) if valid is not None and valid.any() else None
    levels = np.array(cv2.mean(cv2.LUT(rgb, _ROOT_OF_LIGHT), mask)[:3]) ** 2 + 1e-3
    red, green, blue = np.log2(levels)
    brightest = np.maximum(np.maximum(rgb[..., 0], rgb[..., 1]), rgb[..., 2])
    clipped = cv2.mean(((brightest >= 254) | (brightest <= 1)).view(np.uint8), mask)[0]
    return Tone(np.array([np.log2(LUMINANCE_64 @ levels), red - blue, green - (red + blue) / 2]), clipped)


def tone_charts(before: np.ndarray, after: np.ndarray) -> list[Chart]:
    """Both are [N, 3] stops from the reference, with NaN for a photo that failed."""
    shown = np.flatnonzero(np.isfinite(before[:, 0]))
    x = (shown + 0.5) * CHART_WIDTH / len(before)
    charts = []
    for axis, (words, smallest) in enumerate(zip(_AXES, _SMALLEST_RANGES, strict=True) if len(shown) else ()):
        values = np.stack([before[shown, axis], after[shown, axis]])
        limit = float(np.ceil(max(abs(values).max(), smallest) * 4) / 4)
        old, new = CHART_HEIGHT / 2 * (1 - values / limit)
        changes = "".join(f"M{at:.1f} {a:.1f}V{b:.1f}" for at, a, b in zip(x, old, new, strict=True))
        sizes = abs(values[1] - values[0])
        charts.append(
            Chart(*words, limit, _dots(x, old), _dots(x, new), changes, np.median(sizes), sizes.max())
        )
    return charts


def _dots(x: np.ndarray, y: np.ndarray) -> str:
    return "".join(f"M{across:.1f} {down:.1f}h0" for across, down in zip(x, y, strict=True))
