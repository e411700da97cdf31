"""Setting a photo beside the scene, and beside the other photos of the same surface."""

from collections.abc import Sequence
from dataclasses import dataclass

import cv2
import numpy as np

from ..render.drawing import Picture
from .filling import fill_in
from .survey import DepthMap

TOLERANCE = 3.0  # in units of the photo's usual error
LEAST_ERROR = 0.08  # a smaller difference of colour always passes
_EXCUSE = (
    0.65  # the share of an error that is forgiven where the pattern is right, or where stereo found a match
)
SUSPICIOUS = 0.6  # an error that is no agreement, though no contradiction either
_ALIKE = (0.35, 0.55)  # the best of several correlations: by chance, and surely not
_DOUBTFUL = (0.55, 0.8)  # the share of unmatched detail nearby: where doubt begins, and is complete
_LEVELS = 24
_MEAN = np.full(3, 1 / 3, np.float32)  # of the channels; far quicker than mean(axis=2)
_WINDOW = (9, 9)
_PLAIN = 2e-5  # the variance of a pattern too faint to match
_HIDDEN = 1.15  # a point this many times as deep as a view's surface is behind it


@dataclass(frozen=True)
class Comparison:
    """All arrays are [h, w], like the depth map's."""

    found: DepthMap
    depth: np.ndarray  # the scene's
    reach: np.ndarray  # the depth up to which this view sees a point
    error: np.ndarray  # above 1, the photo contradicts the scene
    pattern: np.ndarray  # the photo's fine detail, whatever its light


@dataclass(frozen=True)
class Testimony:
    """What the other views say of each of a view's [h, w] pixels."""

    support: np.ndarray  # the share of those that see its surface, that agree with the scene there
    alone: np.ndarray  # bool: none of them sees its surface
    doubt: np.ndarray  # in 0..1: none of them shows this photo's detail


def compare(found: DepthMap, picture: Picture) -> Comparison:
    """A transient is a patch of the wrong colour. Other light is too, but it keeps the scene's pattern."""
    photo, render, judged = found.rgb / np.float32(255), picture.rgb.clip(0, 1), found.valid & ~found.sky
    difference = cv2.GaussianBlur(photo - render, (0, 0), 1.0)
    unlit = difference - _by_level(difference, found.elevations, judged)
    error = np.sqrt(np.minimum(difference**2 @ _MEAN, unlit**2 @ _MEAN)) * judged
    limit = max(LEAST_ERROR, TOLERANCE * float(np.median(error[judged]))) if judged.any() else 1
    pattern = _pattern(photo)
    error *= (
        1 - _EXCUSE * _ramp(_correlation(pattern, _pattern(render), _detail(pattern)), 0.3, 0.7)
    ) / limit
    error *= 1 - _EXCUSE * _matched_by_stereo(found)
    depth = np.where(picture.alpha > 0.5, picture.depth(), found.depth)
    reach = np.where(found.valid, np.where(found.sky, np.inf, _HIDDEN * depth), 0)
    return Comparison(found, depth, reach, error, pattern)


def hear(own: Comparison, others: Sequence[Comparison]) -> Testimony:
    pinhole = own.found.pinhole
    points = pinhole.centre[:, None, None] + np.moveaxis(pinhole.rays(), 2, 0).copy() * own.depth
    detail = _detail(own.pattern)
    agreeing, witnesses, likeness = np.zeros((3, *own.depth.shape), np.float32)
    for other in others:
        (x, y), depth = other.found.pinhole.locate(points)
        clear = (depth > 0) & (depth < cv2.remap(other.reach, x, y, cv2.INTER_NEAREST))
        witnesses += clear
        agreeing += clear & (cv2.remap(other.error, x, y, cv2.INTER_NEAREST) < SUSPICIOUS)
        theirs = cv2.remap(other.pattern, x, y, cv2.INTER_LINEAR)
        np.maximum(likeness, clear * _correlation(own.pattern, theirs, detail), out=likeness)

    unshared = 1 - np.maximum(_ramp(likeness, *_ALIKE), _matched_by_stereo(own.found))
    # Where nobody else looked, or there is nothing to match, the verdict is that of the surroundings.
    heard = _ramp(detail, _PLAIN, 4 * _PLAIN) * ((witnesses > 0) & own.found.valid & ~own.found.sky)
    doubt = _ramp(cv2.GaussianBlur(fill_in(unshared, heard), (0, 0), 3), *_DOUBTFUL)
    return Testimony(
        cv2.blur(agreeing, _WINDOW) / (cv2.blur(witnesses, _WINDOW) + 0.5), witnesses == 0, doubt
    )


def _by_level(difference: np.ndarray, elevations: np.ndarray, judged: np.ndarray) -> np.ndarray:
    """[h, w, 3]: what a whole level of the picture has in common. That is light: a lawn in sun, say."""
    levels = np.digitize(elevations, np.linspace(elevations.min(), elevations.max(), _LEVELS + 1)[1:-1])
    common = np.zeros((_LEVELS, 3), np.float32)
    sample, sample_levels = (values[::2, ::2][judged[::2, ::2]] for values in (difference, levels))
    for level in range(_LEVELS):
        values = np.sort(sample[sample_levels == level], axis=0)
        if len(values) > len(levels) // 2:
            common[level] = np.clip(0, values[int(0.3 * len(values))], values[int(0.7 * len(values))])
    return common.take(levels, axis=0)


def _pattern(picture: np.ndarray) -> np.ndarray:
    grey = cv2.GaussianBlur(cv2.cvtColor(picture, cv2.COLOR_RGB2GRAY), (0, 0), 0.8)
    return grey - cv2.GaussianBlur(grey, (0, 0), 2.5)


def _detail(pattern: np.ndarray) -> np.ndarray:
    return cv2.blur(pattern**2, _WINDOW)


def _correlation(first: np.ndarray, second: np.ndarray, first_detail: np.ndarray) -> np.ndarray:
    return cv2.blur(first * second, _WINDOW) / np.sqrt((first_detail + _PLAIN) * (_detail(second) + _PLAIN))


def _matched_by_stereo(found: DepthMap) -> np.ndarray:
    return _ramp(cv2.blur(found.measured.astype(np.float32), (5, 5)), 0.5, 1)


def _ramp(values: np.ndarray, low: float, high: float) -> np.ndarray:
    return np.clip((values - low) / (high - low), 0, 1)
