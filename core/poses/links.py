"""Matching two shots: a link is an [M, 2] array of rows of their places that show the same points."""

from collections.abc import Iterable

import numpy as np
import pycolmap
from scipy.spatial import KDTree

from .shots import PLAIN, Keypoints, Rendition, Shot

MIN_LINK = 15  # matches
GLANCE_KEYPOINTS = 600
MAX_DISTANCE_RATIO = 0.9  # loose, because the test of neighbours is what removes chance matches
MAX_EPIPOLAR_ERROR = 2.0  # pixels
NEIGHBOURS, KEPT_NEIGHBOURS = 10, 3
_BLOCK = 256  # rows of the similarity matrix at a time, which then stay in the cache

NO_LINK = np.empty((0, 2), np.int64)


def glance(first: Shot, second: Shot) -> int:
    """How many matches the most distinct keypoints give: a cheap measure of overlap."""
    found = _nearest(first.keypoints[PLAIN], second.keypoints[PLAIN], GLANCE_KEYPOINTS)
    return len(_coherent(first, second, _one_to_one(found)))


def link_shots(
    first: Shot,
    second: Shot,
    renditions: Iterable[tuple[Rendition, Rendition]],
    seed: int,
    known: np.ndarray = NO_LINK,
) -> np.ndarray:
    """The matches, among `known` and those of these renditions, that one rigid scene explains."""
    found = [_nearest(first.keypoints[one], second.keypoints[other]) for one, other in renditions]
    link = _coherent(first, second, _one_to_one(np.concatenate([known, *found])))
    link = link[
        ~_overlaid(first.places[link[:, 0]], second.places[link[:, 1]], max(first.size) * first.scale)
    ]
    if len(link) < MIN_LINK:
        return known
    ransac = pycolmap.RANSACOptions(
        max_error=MAX_EPIPOLAR_ERROR,
        confidence=0.999,
        min_num_trials=30,
        max_num_trials=2000,
        random_seed=seed,
    )
    fit = pycolmap.estimate_fundamental_matrix(first.places[link[:, 0]], second.places[link[:, 1]], ransac)
    return link[fit["inlier_mask"]] if fit and fit["num_inliers"] >= max(MIN_LINK, len(known)) else known


def _nearest(first: Keypoints, second: Keypoints, count: int | None = None) -> np.ndarray:
    """A link of mutual nearest neighbours that stand out from the second nearest, the clearest first."""
    ours, theirs = first.features.unit_descriptors(count), second.features.unit_descriptors(count)
    if min(len(ours), len(theirs)) < 2:
        return NO_LINK
    nearest, best, runner_up = np.empty(len(ours), np.int64), *np.empty((2, len(ours)), np.float32)
    their_best = np.zeros(len(theirs), np.float32)
    for start in range(0, len(ours), _BLOCK):
        block = slice(start, start + _BLOCK)
        similarity = ours[block] @ theirs.T
        np.maximum(their_best, similarity.max(axis=0), out=their_best)
        nearest[block] = similarity.argmax(axis=1)
        at = np.arange(len(similarity)), nearest[block]
        best[block] = similarity[at]
        similarity[at] = 0
        runner_up[block] = similarity.max(axis=1)
    ratio_squared = (1 - best) / np.maximum(1 - runner_up, 1e-6)
    kept = np.flatnonzero((best >= their_best[nearest]) & (ratio_squared < MAX_DISTANCE_RATIO**2))
    kept = kept[np.argsort(ratio_squared[kept], kind="stable")]
    return np.column_stack([first.place[kept], second.place[nearest[kept]]])


def _one_to_one(link: np.ndarray) -> np.ndarray:
    """Each place keeps its first match."""
    for side in (0, 1):
        link = link[np.sort(np.unique(link[:, side], return_index=True)[1])]
    return link


def _coherent(first: Shot, second: Shot, link: np.ndarray) -> np.ndarray:
    """A true match has much the same matches around it in both photos. A second pass sees fewer strays."""
    for needed in (KEPT_NEIGHBOURS - 1, KEPT_NEIGHBOURS + 1):
        if len(link) <= NEIGHBOURS:
            return NO_LINK
        ends = first.places[link[:, 0]], second.places[link[:, 1]]
        ours, theirs = (KDTree(xy).query(xy, NEIGHBOURS + 1)[1][:, 1:] for xy in ends)
        link = link[(ours[:, :, None] == theirs[:, None, :]).sum(axis=(1, 2)) >= needed]
    return link


def _overlaid(first_xy: np.ndarray, second_xy: np.ndarray, long_side: float) -> np.ndarray:
    """[M] bool: matches that stay put in a strip of the picture, as a date stamp or a watermark does."""
    still = np.linalg.norm(first_xy - second_xy, axis=1) < 1
    if not still.any():
        return still
    low, high = np.percentile(first_xy[still], [10, 90], axis=0)
    return still & ((high - low).min() < 0.1 * long_side)
