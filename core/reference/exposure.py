"""How well a photo is exposed, judged by L of CIE-LAB on a scale of 0 to 255."""

from dataclasses import dataclass

import cv2
import numpy as np

from ..photos.thumbnail import Thumbnail

CRUSHED, CLIPPED = 5, 250


@dataclass(frozen=True)
class Exposure:
    """Shares and percentiles are of the pixels that count. The defaults describe a photo with none."""

    entropy: float = 0.0  # of L's histogram; 1 when all levels are equally common
    crushed: float = 0.0
    clipped: float = 0.0
    shadows: int = 0  # L's 1st percentile
    highlights: int = 0  # L's 99th percentile
    detail: int = 0  # the 99th percentile of the step in L between nearby pixels
    chroma: int = 0  # the 99th percentile of the distance from grey, in units of a and b
    coverage: float = 0.0  # the share of the frame that counts

    @property
    def score(self) -> float:
        """S_LAB, equation 3 of the CHROMA paper: from -0.5 to 1."""
        return self.entropy - 0.5 * self.clipped - 0.5 * self.crushed


def measure_exposure(preview: Thumbnail) -> Exposure:
    """`preview` has 8 bits. Every other pixel of every other row is enough."""
    rgb = preview.rgb[::2, ::2]
    valid = np.ones(rgb.shape[:2], bool) if preview.valid is None else preview.valid[::2, ::2]
    if not valid.any():
        return Exposure()
    lightness, a, b = cv2.split(cv2.cvtColor(rgb, cv2.COLOR_RGB2LAB))
    shares = _shares(lightness[valid])
    present = shares[shares > 0]
    steps = cv2.morphologyEx(lightness, cv2.MORPH_GRADIENT, np.ones((2, 2), np.uint8))
    chroma = np.hypot(a[valid] - np.float32(128), b[valid] - np.float32(128)).astype(np.uint8)
    return Exposure(
        entropy=float(np.sum(present * np.log2(1 / present)) / 8),
        crushed=float(shares[: CRUSHED + 1].sum()),
        clipped=float(shares[CLIPPED:].sum()),
        shadows=_percentile(shares, 1),
        highlights=_percentile(shares, 99),
        detail=_percentile(_shares(steps[valid]), 99),
        chroma=_percentile(_shares(chroma), 99),
        coverage=float(valid.mean()),
    )


def _shares(levels: np.ndarray) -> np.ndarray:
    """[256] histogram of uint8 values, summing to 1."""
    return np.bincount(levels, minlength=256) / len(levels)


def _percentile(shares: np.ndarray, percent: float) -> int:
    return int(np.searchsorted(shares.cumsum(), percent / 100))
