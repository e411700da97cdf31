"""The camera of a photo that may be cropped anywhere, from pixels whose 3D points are known."""

import cv2
import numpy as np
import torch
from scipy.optimize import least_squares
from scipy.spatial.transform import Rotation

from ...kernels.rasterize.inputs import Camera

INLIER_ERROR = 2.5  # pixels
# Points on one wall leave the camera open: a step sideways looks like a turn and another crop. These costs,
# in pixels per unit, settle that in favour of the first guess. They are small beside any real evidence.
_COST_OF_MOVING = 8.0  # per viewing distance
_COST_OF_TURNING = 2.0  # per radian


def resect(
    xy: np.ndarray, points: np.ndarray, near: Camera, size: tuple[int, int], *, keep_pose: bool = False
) -> tuple[Camera, np.ndarray]:
    """The camera of `size` (width, height) that sees the [M, 3] points at [M, 2], and the [M] inliers.

    `near` sees them too, and is the first guess. Focal length and principal point are both unknown.
    """
    pose = near.world_to_camera.double().numpy()
    local = points @ pose[:3, :3].T + pose[:3, 3]
    distance = np.median(local[:, 2])
    local /= distance

    # The unknowns: a rotation vector and a centre, in the frame of `near`; log focal length; principal point.
    def project(unknowns: np.ndarray) -> np.ndarray:
        seen = Rotation.from_rotvec(unknowns[:3]).apply(local - unknowns[3:6])
        return np.exp(unknowns[6]) * seen[:, :2] / np.maximum(seen[:, 2:], 1e-3) + unknowns[7:]

    def residuals(free: np.ndarray, weights: np.ndarray) -> np.ndarray:
        unknowns = np.r_[np.zeros(9 - len(free)), free]
        errors = (project(unknowns) - xy) * weights[:, None]
        return np.r_[errors.ravel(), _COST_OF_TURNING * unknowns[:2], _COST_OF_MOVING * unknowns[3:6]]

    unknowns = _as_a_crop(xy, local[:, :2] / local[:, 2:])
    free = slice(6 if keep_pose else 0, 9)
    unknowns[: free.start] = 0
    for tolerance in (16, 8, 4, 2, 1.5):  # pixels
        weights = (1 + ((project(unknowns) - xy) ** 2).sum(axis=1) / tolerance**2) ** -0.5
        unknowns[free] = least_squares(
            residuals, unknowns[free], args=(weights,), method="lm", max_nfev=200
        ).x

    change = np.eye(4)
    change[:3, :3] = Rotation.from_rotvec(unknowns[:3]).as_matrix()
    change[:3, 3] = -change[:3, :3] @ unknowns[3:6] * distance
    focal, cx, cy = float(np.exp(unknowns[6])), float(unknowns[7]), float(unknowns[8])
    camera = Camera(torch.from_numpy(change @ pose).float(), focal, focal, cx, cy, *size)
    return camera, np.linalg.norm(project(unknowns) - xy, axis=1) < INLIER_ERROR


def _as_a_crop(xy: np.ndarray, rays: np.ndarray) -> np.ndarray:
    """[9] unknowns: the zoom, roll and shift that best take the first guess's [M, 2] rays to the pixels."""
    similarity, _ = cv2.estimateAffinePartial2D(rays, xy, method=cv2.LMEDS)
    if similarity is None or not similarity[:, 0].any():
        similarity = np.eye(2, 3)
    cosine, sine = similarity[:, 0]
    return np.r_[0, 0, np.arctan2(sine, cosine), 0, 0, 0, np.log(np.hypot(cosine, sine)), similarity[:, 2]]
