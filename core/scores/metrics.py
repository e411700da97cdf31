"""PSNR, SSIM and the colour fit that precedes "colour-corrected" scores.

Pictures are [h, w, 3] float32 in 0..1. `valid` is [h, w] bool, or None if every pixel counts.
"""

from collections.abc import Callable, Sequence
from dataclasses import astuple, dataclass

import cv2
import numpy as np

MAX_PSNR = 100.0  # what equal pictures score, so that a mean stays finite and JSON can hold it
SSIM_WINDOW, _SSIM_SIGMA = 11, 1.5
_C1, _C2 = 0.01**2, 0.03**2

Distance = Callable[[np.ndarray, np.ndarray], float | None]


@dataclass(frozen=True)
class Scores:
    psnr: float
    ssim: float
    lpips: float | None  # None where it could not be had
    psnr_cc: float  # the same three, after a per-channel affine fit to the truth
    ssim_cc: float
    lpips_cc: float | None


def can_score(shape: Sequence[int], valid: np.ndarray | None) -> bool:
    """Whether a pixel that counts has a whole window of SSIM around it."""
    return min(shape[:2]) >= SSIM_WINDOW and (valid is None or bool(_inner(valid).any()))


def score(picture: np.ndarray, truth: np.ndarray, valid: np.ndarray | None, lpips: Distance | None) -> Scores:
    def three(rgb: np.ndarray) -> tuple[float, float, float | None]:
        if valid is not None:  # or what is ignored would reach its neighbours' windows
            rgb = np.where(valid[..., None], rgb, truth)
        return psnr(rgb, truth, valid), ssim(rgb, truth, valid), lpips(rgb, truth) if lpips else None

    return Scores(*three(picture), *three(colour_corrected(picture, truth, valid)))


def mean_scores(scores: Sequence[Scores]) -> Scores:
    """A score that one picture lacks has no mean."""
    columns = zip(*map(astuple, scores), strict=True)
    means: list = [None if None in column else float(np.mean(column)) for column in columns]
    return Scores(*means)


def psnr(picture: np.ndarray, truth: np.ndarray, valid: np.ndarray | None = None) -> float:
    error = _counted(np.square(picture - truth), valid).mean(dtype=np.float64)
    return min(float(-10 * np.log10(error)), MAX_PSNR) + 0.0 if error else MAX_PSNR


def ssim(picture: np.ndarray, truth: np.ndarray, valid: np.ndarray | None = None) -> float:
    """As Wang et al. define it: a Gaussian window, and only where the window lies inside the picture."""

    def local_mean(values: np.ndarray) -> np.ndarray:
        return _inner(cv2.GaussianBlur(values, (SSIM_WINDOW, SSIM_WINDOW), _SSIM_SIGMA))

    def of_channel(x: np.ndarray, y: np.ndarray) -> float:
        mean_x, mean_y = local_mean(x), local_mean(y)
        product, squares = mean_x * mean_y, mean_x**2 + mean_y**2
        covariance, variances = local_mean(x * y) - product, local_mean(x * x + y * y) - squares
        likeness = (2 * product + _C1) * (2 * covariance + _C2) / ((squares + _C1) * (variances + _C2))
        return float(_counted(likeness, None if valid is None else _inner(valid)).mean(dtype=np.float64))

    return float(np.mean([of_channel(picture[..., c], truth[..., c]) for c in range(3)]))


def colour_corrected(picture: np.ndarray, truth: np.ndarray, valid: np.ndarray | None = None) -> np.ndarray:
    """Each channel with the gain and offset that bring it closest to the truth's, clipped to 0..1."""
    corrected = np.empty_like(picture)
    for channel in range(3):
        x, y = (_counted(rgb[..., channel], valid).astype(np.float64).ravel() for rgb in (picture, truth))
        centred = x - x.mean()
        gain = centred @ y / spread if (spread := centred @ centred) > 1e-12 else 0.0
        corrected[..., channel] = gain * picture[..., channel] + (y.mean() - gain * x.mean())
    return corrected.clip(0, 1, out=corrected)


def _counted(values: np.ndarray, valid: np.ndarray | None) -> np.ndarray:
    return values if valid is None else values[valid]


def _inner(values: np.ndarray) -> np.ndarray:
    margin = SSIM_WINDOW // 2
    return values[margin:-margin, margin:-margin]
