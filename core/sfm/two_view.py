"""Two-view verification: which matches can one rigid scene explain, and where do they put other keypoints?

Every function takes the [M, 2] positions of M matches in the first image and in the second, in pixels.
"""

from dataclasses import dataclass

import cv2
import numpy as np
from scipy.spatial import KDTree


@dataclass(frozen=True)
class TwoViewConfig:
    """The tests that a match must pass."""

    neighbours: int = 10  # matches around a match
    # Of those, in both images, in each pass. The second pass sees fewer outliers.
    min_shared_neighbours: tuple[int, ...] = (2, 4)
    watermark_width: float = 0.1  # long sides: matches that stay put within so narrow a strip are dropped
    max_error: float = 2.0  # pixels of Sampson distance
    ransac_iterations: int = 2000
    # COLMAP's LO-RANSAC keeps a few more matches of a weak pair, but only poses can afford to import it.
    colmap_ransac: bool = False
    refits: int = 3  # of the fundamental matrix, to its inliers
    affine_neighbours: int = 8  # inliers behind each local affine map


def keeps_neighbours(first_xy: np.ndarray, second_xy: np.ndarray, config: TwoViewConfig) -> np.ndarray:
    """Return the rows of the matches that have much the same matches around them in both images.

    A true match does, and a chance one does not.
    """
    rows = np.arange(len(first_xy))
    for needed in config.min_shared_neighbours:
        if len(rows) <= config.neighbours:
            return rows[:0]
        first, second = (_neighbours(xy[rows], config.neighbours) for xy in (first_xy, second_xy))
        rows = rows[(first[:, :, None] == second[:, None, :]).sum(axis=(1, 2)) >= needed]
    return rows


def is_watermark(
    first_xy: np.ndarray, second_xy: np.ndarray, long_side: float, config: TwoViewConfig
) -> np.ndarray:
    """Flag the matches that stay put in a strip of the image, as a date stamp or a watermark does."""
    still = np.linalg.norm(first_xy - second_xy, axis=1) < 1
    if not still.any():
        return still
    low, high = np.percentile(first_xy[still], [10, 90], axis=0)
    return still & ((high - low).min() < config.watermark_width * long_side)


def estimate_fundamental(
    first_xy: np.ndarray, second_xy: np.ndarray, config: TwoViewConfig
) -> tuple[np.ndarray, np.ndarray]:
    """Fit a [3, 3] fundamental matrix to at least 8 matches, by USAC and refits. Also flags the inliers.

    An exact plane or a pure rotation leaves the matrix open. It is then one of those that fit the homography.
    """

    if config.colmap_ransac:
        return _lo_ransac(first_xy, second_xy, config)

    def with_inliers(fundamental: np.ndarray | None) -> tuple[np.ndarray, np.ndarray]:
        if fundamental is None:
            return np.zeros((3, 3)), np.zeros(len(first_xy), bool)
        return fundamental[:3], sampson_distance(fundamental[:3], first_xy, second_xy) < config.max_error

    try:
        limits = config.max_error, 0.999, config.ransac_iterations
        fundamental, inliers = with_inliers(
            cv2.findFundamentalMat(first_xy, second_xy, cv2.USAC_FAST, *limits)[0]
        )
    except cv2.error:  # USAC fails an assertion on some exact planes
        fundamental, inliers = with_inliers(None)
    if inliers.mean() < 0.5:  # a plane that holds more than that is found in few trials
        homography, on_plane = cv2.findHomography(
            first_xy, second_xy, cv2.RANSAC, 2 * config.max_error, maxIters=50
        )
        if homography is not None and on_plane.sum() > inliers.sum():
            return np.cross([1, 0, 0], homography, axisb=0, axisc=0), on_plane.ravel() > 0
    for _ in range(config.refits if inliers.sum() >= 8 else 0):
        refit, held = with_inliers(
            cv2.findFundamentalMat(first_xy[inliers], second_xy[inliers], cv2.FM_8POINT)[0]
        )
        gain = int(held.sum()) - int(inliers.sum())
        if gain >= 0:
            fundamental, inliers = refit, held
        if gain <= 0:
            break
    return fundamental, inliers


def _lo_ransac(
    first_xy: np.ndarray, second_xy: np.ndarray, config: TwoViewConfig
) -> tuple[np.ndarray, np.ndarray]:
    import pycolmap

    options = pycolmap.RANSACOptions(max_error=config.max_error, confidence=0.999, random_seed=0)
    options.min_num_trials, options.max_num_trials = 30, config.ransac_iterations
    fit = pycolmap.estimate_fundamental_matrix(first_xy, second_xy, options)
    return (fit["F"], fit["inlier_mask"]) if fit else (np.zeros((3, 3)), np.zeros(len(first_xy), bool))


def sampson_distance(fundamental: np.ndarray, first_xy: np.ndarray, second_xy: np.ndarray) -> np.ndarray:
    """Approximate, to first order, the [M] pixels by which matches miss their epipolar lines."""
    in_second = first_xy @ fundamental[:, :2].T + fundamental[:, 2]
    in_first = second_xy @ fundamental[:2] + fundamental[2]
    slope = np.sqrt((in_second[:, :2] ** 2 + in_first[:, :2] ** 2).sum(axis=1))
    return np.abs((in_second[:, :2] * second_xy).sum(axis=1) + in_second[:, 2]) / np.maximum(slope, 1e-30)


def fit_local_affine(
    first_xy: np.ndarray, second_xy: np.ndarray, config: TwoViewConfig
) -> tuple[np.ndarray, np.ndarray]:
    """Fit an [M, 2, 2] affine map around each match. Also returns its neighbours' [M] median error."""
    around = _neighbours(first_xy, config.affine_neighbours)
    source, target = (xy[around].astype(np.float64) - xy[:, None] for xy in (first_xy, second_xy))
    weights = np.ones((*around.shape, 1))
    for _ in range(3):  # reweighted, so that neighbours across a depth edge drop out
        weighted = (source * weights).swapaxes(1, 2)
        affine = np.linalg.solve(weighted @ source + 0.01 * np.eye(2), weighted @ target)
        error = np.linalg.norm(source @ affine - target, axis=2, keepdims=True)
        weights = 1 / (1 + (error / 2) ** 2)
    return affine, np.median(error[..., 0], axis=1)


def _neighbours(xy: np.ndarray, count: int) -> np.ndarray:
    """List, as [M, count] rows, the other points that are nearest to each."""
    return KDTree(xy).query(xy, count + 1)[1][:, 1:]
