"""Telling which photos belong together without a neural network: by the keypoints they share."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache

import cv2
import numpy as np

from .preview import Preview

MIN_INLIERS = 14
CONVINCING_GROUP = 8  # more photos than a burst of strays holds


@dataclass(frozen=True)
class Keypoints:
    xy: np.ndarray  # [K, 2] float32, in pixels
    descriptors: np.ndarray  # [K, 128] float32 unit vectors


def find_keypoints(preview: Preview) -> Keypoints:
    """RootSIFT, on equalized levels so that exposure does not matter."""
    grey = cv2.equalizeHist(cv2.cvtColor(preview.rgb, cv2.COLOR_RGB2GRAY))
    points, descriptors = cv2.SIFT.create(600).detectAndCompute(grey, preview.valid.astype(np.uint8))
    if not points:
        return Keypoints(np.zeros((0, 2), np.float32), np.zeros((0, 128), np.float32))
    rooted = np.sqrt(descriptors / descriptors.sum(1, keepdims=True).clip(1))
    return Keypoints(np.array([point.pt for point in points], np.float32), rooted)


def overlap(first: Keypoints, second: Keypoints) -> bool:
    """Whether the two photos show some of the same things, in a consistent arrangement."""
    if min(len(first.xy), len(second.xy)) < MIN_INLIERS:
        return False
    cosines = first.descriptors @ second.descriptors.T
    rows, nearest = np.arange(len(cosines)), cosines.argmax(1)
    best = cosines[rows, nearest]
    mutual = best >= cosines.max(0)[nearest]
    cosines[rows, nearest] = 0
    kept = mutual & (1 - best < 0.85**2 * (1 - cosines.max(1)))
    if kept.sum() < MIN_INLIERS:
        return False
    # A loose homography passes real parallax; a fundamental matrix would pass chance matches too.
    _, inliers = cv2.findHomography(first.xy[kept], second.xy[nearest[kept]], cv2.RANSAC, 6.0, maxIters=500)
    return inliers is not None and int(inliers.sum()) >= MIN_INLIERS


def group_sizes(
    candidates: Sequence[int], photos: Sequence[int], sample: Sequence[int], preview: Callable[[int], Preview]
) -> dict[int, int]:
    """How many photos each candidate is chained to by overlaps, counting itself.

    Photos are tried against their neighbours in `photos` and against `sample`. Counting stops at a
    convincing size, and the first candidate that reaches it is the last one to be examined.
    """
    keypoints = cache(lambda photo: find_keypoints(preview(photo)))
    enough = min(CONVINCING_GROUP, len(photos) // 2 + 1)

    def grow(group: list[int]) -> list[int]:
        for member in group:  # also visits the members that are added on the way
            at = photos.index(member)
            for other in dict.fromkeys([*photos[max(at - 2, 0) : at + 3], *sample]):
                if len(group) == enough:
                    return group
                if other not in group and overlap(keypoints(member), keypoints(other)):
                    group.append(other)
        return group

    known: dict[int, int] = {}
    sizes = {}
    for candidate in candidates:
        if candidate not in known:
            group = grow([candidate])
            known |= dict.fromkeys(group, len(group))
        sizes[candidate] = known[candidate]
        if sizes[candidate] == enough:
            break
    return sizes
