"""Telling what is in one photo only, by comparing it with the scene that the photos agree on."""

from collections.abc import Sequence
from dataclasses import dataclass

import cv2
import numpy as np

from ..render.drawing import Picture
from .pinhole import Pinhole
from .survey import DepthMap

TOLERANCE = 3.0  # in units of the photo's usual error
LEAST_ERROR = 0.08  # a smaller difference of colour is never a transient
LOW = 0.6
GROW = 3
STRUCT = 0.6
SPECK = 5
MEASURED = 0.7
DOUBT = 0.5
SHARE0 = 0.3


@dataclass(frozen=True)
class Comparison:
    """A photo beside the scene, as the same camera sees it."""

    pinhole: Pinhole
    depth: np.ndarray  # [h, w], the scene's
    error: np.ndarray  # [h, w]; 1 is the most that the photo's usual error explains
    judged: np.ndarray  # [h, w] bool: neither masked nor sky


def compare(found: DepthMap, picture: Picture) -> Comparison:
    """A transient is a patch of the wrong colour. Other light is too, but it keeps the scene's pattern."""
    photo, render, judged = found.rgb / np.float32(255), picture.rgb.clip(0, 1), found.valid & ~found.sky
    error = np.sqrt((cv2.GaussianBlur(photo - render, (0, 0), 1.0) ** 2).mean(axis=2)) * judged
    limit = max(LEAST_ERROR, TOLERANCE * float(np.median(error[judged]))) if judged.any() else 1
    error *= 1 - STRUCT * _same_pattern(photo, render)
    error *= 1 - MEASURED * np.clip(2 * cv2.blur(found.measured.astype(np.float32), (5, 5)) - 1, 0, 1)
    return Comparison(found.pinhole, np.where(picture.alpha > 0.5, picture.depth(), found.depth), error / limit, judged)


def find_transients(own: Comparison, others: Sequence[Comparison]) -> np.ndarray:
    """[h, w] bool: the patches where this photo contradicts the scene, and the other photos bear the scene out."""
    error = own.error * _borne_out(own, others)
    sure = cv2.morphologyEx((error > 1).astype(np.uint8), cv2.MORPH_OPEN, _disc(SPECK))
    likely = cv2.morphologyEx((error > LOW).astype(np.uint8), cv2.MORPH_OPEN, _disc(3))
    likely &= cv2.dilate(sure, _disc(21))
    count, labels = cv2.connectedComponents(likely)
    joined = (np.bincount(labels[sure > 0], minlength=count) > 0)[labels] & (labels > 0)
    closed = cv2.morphologyEx(joined.astype(np.uint8), cv2.MORPH_CLOSE, _disc(9))
    return cv2.dilate(closed, _disc(2 * GROW + 1)) > 0


def _borne_out(own: Comparison, others: Sequence[Comparison]) -> np.ndarray:
    """[h, w] in 0..1. Where every photo differs from the scene, the scene is wrong, and must not be shielded."""
    sample = np.s_[1::3, 1::3] if min(own.depth.shape) > 3 else np.s_[:, :]
    points = own.pinhole.centre + own.pinhole.rays()[sample] * own.depth[sample][..., None]
    agreeing, witnesses = np.zeros((2, *points.shape[:2]), np.float32)
    for other in others:
        seen, pixels, depths = other.pinhole.project(points.reshape(-1, 3))
        clear = other.judged.flat[pixels] & (depths < 1.15 * other.depth.flat[pixels])
        witnesses.flat[seen[clear]] += 1
        agreeing.flat[seen[clear]] += other.error.flat[pixels[clear]] < LOW
    share = cv2.blur(agreeing, (3, 3)) / (cv2.blur(witnesses, (3, 3)) + DOUBT)
    return cv2.resize(np.clip((share - SHARE0) / 0.2, 0, 1), own.depth.shape[::-1])


def _same_pattern(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """[h, w] in 0..1: how well their greys correlate nearby. Plain areas do not."""
    a, b = (cv2.GaussianBlur(picture.mean(axis=2), (0, 0), 0.8) for picture in (first, second))
    a, b = (grey - cv2.GaussianBlur(grey, (0, 0), 2.5) for grey in (a, b))
    ab, aa, bb = (cv2.blur(product, (9, 9)) for product in (a * b, a * a, b * b))
    return np.clip((ab / np.sqrt((aa + 2e-5) * (bb + 2e-5)) - 0.3) / 0.4, 0, 1)


def _disc(diameter: int) -> np.ndarray:
    return cv2.getStructuringElement(cv2.MORPH_ELLIPSE, (diameter, diameter))
