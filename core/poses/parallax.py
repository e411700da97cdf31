"""Telling a step from a turn. With a wrong focal length, a turn alone seems to give depth."""

import numpy as np
from scipy.optimize import least_squares
from scipy.spatial.transform import Rotation

from .shots import Shot

MIN_PARALLAX, SHARE_THAT_MOVES = 1.5, 0.15  # pixels that no turn explains, in so many of the matches
EXIF_LEEWAY, GUESS_LEEWAY = 1.2, 3.0  # factors on the focal length; a very long lens would mimic any step
SAMPLES = 300  # matches, about


def from_one_spot(first: Shot, second: Shot, link: np.ndarray) -> bool:
    """Whether turning and zooming the camera explains the link."""
    link = link[:: max(len(link) // SAMPLES, 1)]
    lenses = first.camera(1), second.camera(2)
    ours, theirs = (
        shot.places[rows] - lens.params[1:3]
        for shot, rows, lens in zip((first, second), link.T, lenses, strict=True)
    )
    guess = np.array([lens.focal_length for lens in lenses])

    def errors(numbers: np.ndarray) -> np.ndarray:
        """[2 M] pixels, for a rotation vector and the logarithms of two factors on the focal lengths."""
        focals = guess * np.exp(numbers[3:])
        rays = Rotation.from_rotvec(numbers[:3]).apply(_rays(ours, focals[0]))
        return (focals[1] * rays[:, :2] / rays[:, 2:] - theirs).ravel()

    turn, _ = Rotation.align_vectors(_rays(theirs, guess[1]), _rays(ours, guess[0]))
    leeway = np.log([EXIF_LEEWAY if lens.has_prior_focal_length else GUESS_LEEWAY for lens in lenses])
    limit = np.r_[np.full(3, np.inf), leeway]
    fit = least_squares(
        errors, np.r_[turn.as_rotvec(), 0, 0], bounds=(-limit, limit), loss="soft_l1", max_nfev=60
    )
    return bool((np.linalg.norm(fit.fun.reshape(-1, 2), axis=1) > MIN_PARALLAX).mean() < SHARE_THAT_MOVES)


def _rays(xy: np.ndarray, focal: float) -> np.ndarray:
    """[M, 3], for [M, 2] pixels from the centre."""
    return np.column_stack([xy / focal, np.ones(len(xy))])
