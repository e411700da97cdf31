"""One camera from points whose positions are known."""

from copy import copy

import numpy as np
import pycolmap
from scipy.optimize import least_squares

MAX_ERROR = 3.0  # pixels
FIRST_MAX_ERROR = 8.0  # pixels, while the lens is still a guess
# How far a first guess of the lens is usually off. That holds it where the points say little.
EXIF_FOCAL_SPREAD, GUESSED_FOCAL_SPREAD = 0.02, 0.3  # of the logarithm
CENTRE_SPREAD = 0.01  # long sides; the points overrule it for a cropped photo
DISTORTION_SPREAD = 0.03


def resect(
    guess: pycolmap.Camera, xy: np.ndarray, xyz: np.ndarray, seed: int
) -> tuple[pycolmap.Camera, pycolmap.Rigid3d, np.ndarray] | None:
    """The SIMPLE_RADIAL lens and the pose that see [M, 3] points at [M, 2], and [M] bool: which agree."""
    options = pycolmap.AbsolutePoseEstimationOptions(estimate_focal_length=not guess.has_prior_focal_length)
    options.ransac.max_error, options.ransac.random_seed = FIRST_MAX_ERROR, seed
    middle = np.median(xyz, axis=0)  # a georeferenced model lies far from its origin
    size = np.median(np.linalg.norm(xyz - middle, axis=1))
    xyz, lens = (xyz - middle) / size, copy(guess)
    found = pycolmap.estimate_absolute_pose(xy, xyz, lens, options)
    if not found:
        return None
    pose, agree = found["cam_from_world"], found["inlier_mask"]
    for limit in (FIRST_MAX_ERROR, MAX_ERROR):
        lens, pose = _refine(guess, lens, pose, xy[agree], xyz[agree])
        agree = np.linalg.norm(_errors(lens, pose, xy, xyz), axis=1) < limit
    return lens, pycolmap.Rigid3d(pose.rotation, pose.translation * size - pose.rotation * middle), agree


def _errors(lens: pycolmap.Camera, pose: pycolmap.Rigid3d, xy: np.ndarray, xyz: np.ndarray) -> np.ndarray:
    """[M, 2] pixels; large for a point behind the camera."""
    return np.nan_to_num(lens.img_from_cam(pose * xyz) - xy, nan=lens.width)


def _refine(
    guess: pycolmap.Camera, lens: pycolmap.Camera, pose: pycolmap.Rigid3d, xy: np.ndarray, xyz: np.ndarray
) -> tuple[pycolmap.Camera, pycolmap.Rigid3d]:
    centre_spread = CENTRE_SPREAD * max(guess.width, guess.height)
    focal_spread = EXIF_FOCAL_SPREAD if guess.has_prior_focal_length else GUESSED_FOCAL_SPREAD
    spread = np.array([focal_spread, centre_spread, centre_spread, DISTORTION_SPREAD])
    usual, now = (np.r_[np.log(camera.params[0]), camera.params[1:]] for camera in (guess, lens))

    def unpack(numbers: np.ndarray) -> tuple[pycolmap.Camera, pycolmap.Rigid3d]:
        """A small turn and step, then the lens in spreads from the guess."""
        camera, params = copy(guess), usual + numbers[6:] * spread
        camera.params = np.r_[np.exp(params[0]), params[1:]]
        return camera, pycolmap.Rigid3d(pycolmap.Rotation3d(numbers[:3]), numbers[3:6]) * pose

    def residuals(numbers: np.ndarray) -> np.ndarray:
        return np.r_[_errors(*unpack(numbers), xy, xyz).ravel(), numbers[6:]]

    start = np.r_[np.zeros(6), (now - usual) / spread]
    return unpack(least_squares(residuals, start, loss="soft_l1", x_scale="jac", max_nfev=50).x)
