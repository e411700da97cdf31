"""From sparse matches to a match for every pixel, so that sky and plain walls count too."""

from dataclasses import dataclass
from functools import lru_cache

import cv2
import numpy as np

from .matches import Matches

WINDOW = (7, 7)  # pixels over which two photos' structure is compared
PLAIN_VARIANCE = 12.0  # in grey levels squared; below it a window shows no structure
MIN_SHARED_PIXELS = 256


@dataclass(frozen=True)
class Alignment:
    """Where each pixel of one picture lies in another."""

    xy: np.ndarray  # [h, w, 2] float32, as cv2.remap takes it: centres at whole numbers
    agreement: np.ndarray  # [h, w] float32 in 0..1: how surely both show the same surface
    structure: np.ndarray  # [h, w] float32 in 0..1: 0 where both are plain


def align(first: np.ndarray, second: np.ndarray, matches: Matches) -> Alignment | None:
    """Align two [h, w] uint8 grey pictures of about one scale, starting from their matches."""
    guess = _interpolate_matches(matches, first.shape)
    if guess is None:
        return None
    shared = _inside(guess, second.shape)
    if shared.sum() < MIN_SHARED_PIXELS:
        return None
    first_tones, second_tones = _common_tones(first[shared], warp(second, guess)[shared])
    first, second = cv2.LUT(first, first_tones), cv2.LUT(second, second_tones)

    flow = _optical_flow(first, np.where(shared, warp(second, guess), first))
    xy = warp(guess, _pixel_grid(first.shape) + flow)
    agreement, structure = _compare(first, warp(second, xy))
    return Alignment(xy, agreement * (shared & _inside(xy, second.shape)), structure)


def warp(picture: np.ndarray, xy: np.ndarray) -> np.ndarray:
    return cv2.remap(picture, xy, None, cv2.INTER_LINEAR, borderMode=cv2.BORDER_REPLICATE)


def _interpolate_matches(matches: Matches, shape: tuple[int, ...]) -> np.ndarray | None:
    """[h, w, 2]: the dominant plane's motion, bent to pass near the matches that lie off it."""
    homography, _ = cv2.findHomography(matches.first_xy, matches.second_xy, cv2.RANSAC, 5.0, maxIters=200)
    if homography is None:
        return None
    height, width = shape
    depth = np.array([[0, 0, 1], [width, 0, 1], [0, height, 1], [width, height, 1]]) @ homography[2]
    if depth.min() < 0.1 * depth.max():  # the plane's horizon is in view, where its motion is boundless
        affine, _ = cv2.estimateAffine2D(matches.first_xy, matches.second_xy, ransacReprojThreshold=10.0)
        if affine is None:
            return None
        homography = np.vstack([affine, [0, 0, 1]])

    few = matches.select(np.arange(0, len(matches), len(matches) // 300 + 1))
    parallax = few.second_xy - cv2.perspectiveTransform(few.first_xy[None], homography)[0]
    nodes = (_pixel_grid((16, 16)).reshape(-1, 1, 2) + 0.5) * np.array([width, height], np.float32) / 16
    distance = (nodes[..., 0] - few.first_xy[:, 0]) ** 2 + (nodes[..., 1] - few.first_xy[:, 1]) ** 2
    weights = 1 / (distance + (max(shape) / 24) ** 2) ** 3
    bend = (weights @ parallax / weights.sum(axis=1, keepdims=True)).reshape(16, 16, 2)
    return (
        cv2.perspectiveTransform(_pixel_grid(shape) + 0.5, homography)
        + cv2.resize(bend, (width, height))
        - 0.5
    )


def _common_tones(first: np.ndarray, second: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Two lookup tables that give two lists of greys one histogram.

    The common contrast is the geometric mean of the two, so tones that either photo clips go plain in both.
    """
    steps = np.linspace(0, 1, 65)
    counts = [np.bincount(greys, minlength=256) / len(greys) for greys in (first, second)]
    totals = [np.cumsum(count) for count in counts]
    spans = [np.diff(np.searchsorted(total, steps.clip(0.002, 0.998))) + 0.2 for total in totals]
    tones = np.concatenate([[0], np.cumsum(np.sqrt(spans[0] * spans[1]))])
    tones *= min(255 / tones[-1], 3)
    first_table, second_table = (
        np.interp(total - count / 2, steps, tones).round().astype(np.uint8)
        for total, count in zip(totals, counts, strict=True)
    )
    return first_table, second_table


def _optical_flow(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """[h, w, 2] float32, by dense inverse search."""
    if min(first.shape) < 32:  # too small for its pyramid
        return np.zeros((*first.shape, 2), np.float32)
    search = cv2.DISOpticalFlow.create(cv2.DISOPTICAL_FLOW_PRESET_FAST)
    search.setFinestScale(1)
    search.setVariationalRefinementIterations(0)
    return search.calc(first, second, None)  # type: ignore[call-overload]


def _compare(first: np.ndarray, second: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Agreement and structure of two aligned pictures, blind to a local change of brightness."""
    a, b = first.astype(np.float32), second.astype(np.float32)
    mean_a, mean_b = cv2.blur(a, WINDOW), cv2.blur(b, WINDOW)
    variance = np.maximum(cv2.blur(a * a + b * b, WINDOW) - mean_a**2 - mean_b**2, 0)
    covariance = cv2.blur(a * b, WINDOW) - mean_a * mean_b
    similarity = (2 * covariance + PLAIN_VARIANCE) / (variance + PLAIN_VARIANCE)
    return np.clip((similarity - 0.6) / 0.3, 0, 1), variance / (variance + 4 * PLAIN_VARIANCE)


@lru_cache(8)
def _pixel_grid(shape: tuple[int, ...]) -> np.ndarray:
    """[h, w, 2], shared between callers."""
    return np.dstack(
        np.meshgrid(np.arange(shape[1], dtype=np.float32), np.arange(shape[0], dtype=np.float32))
    )


def _inside(xy: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
    return cv2.inRange(xy, np.zeros(2), np.array([shape[1] - 1.0, shape[0] - 1.0])) > 0
