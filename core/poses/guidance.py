"""What a few sure matches say about where the other keypoints of a photo lie in a second one."""

import numpy as np
from scipy.spatial import KDTree

NEIGHBOURS = 8  # sure matches behind each local estimate
REACH = 80.0  # pixels from a sure match within which it guides
MIN_RADIUS, MAX_RADIUS = 4.0, 20.0  # pixels


def expected_positions(
    xy: np.ndarray, first_xy: np.ndarray, second_xy: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Where [P, 2] positions should lie, given [M, 2] matches, and [P] how far off that may be; 0 if unknown.

    Each position moves with its nearest match, by the affine map of the matches around that one.
    """
    affine, roughness = local_maps(first_xy, second_xy)
    distance, nearest = KDTree(first_xy).query(xy)
    expected = second_xy[nearest] + np.einsum("pi,pij->pj", xy - first_xy[nearest], affine[nearest])
    radius = np.minimum(MIN_RADIUS + roughness[nearest] + 0.2 * distance, MAX_RADIUS)
    return expected, np.where((distance < REACH) & (roughness[nearest] < MAX_RADIUS / 2), radius, 0)


def local_maps(first_xy: np.ndarray, second_xy: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The [M, 2, 2] affine map around each match, and its roughness: [M] pixels that neighbours are off."""
    around = KDTree(first_xy).query(first_xy, NEIGHBOURS + 1)[1][:, 1:]
    ours, theirs = (ends[around].astype(np.float64) - ends[:, None] for ends in (first_xy, second_xy))
    weights = np.ones((*around.shape, 1))
    for _ in range(3):  # neighbours across a depth edge lose their say
        weighted = (ours * weights).swapaxes(1, 2)
        affine = np.linalg.solve(weighted @ ours + 0.01 * np.eye(2), weighted @ theirs)
        error = np.linalg.norm(ours @ affine - theirs, axis=2, keepdims=True)
        weights = 1 / (1 + (error / 2) ** 2)
    return affine, np.median(error[..., 0], axis=1)


def epipolar_error(fundamental: np.ndarray, first_xy: np.ndarray, second_xy: np.ndarray) -> np.ndarray:
    """[M] pixels: Sampson's distance."""
    in_second = first_xy @ fundamental[:, :2].T + fundamental[:, 2]
    in_first = second_xy @ fundamental[:2] + fundamental[2]
    slope = np.sqrt((in_second[:, :2] ** 2 + in_first[:, :2] ** 2).sum(axis=1))
    return np.abs((in_second[:, :2] * second_xy).sum(axis=1) + in_second[:, 2]) / np.maximum(slope, 1e-30)
