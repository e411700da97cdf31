"""A frame in which a recovered scene opens well: upright, centred and of unit size.

Up is -y and the cameras look along +z on average, as a level COLMAP camera at the origin would have it.
"""

import numpy as np
import pycolmap

from ..scene.vertical import up_from_above

PITCH_PRIOR = 0.004  # the variance of the cameras' headings below which they no longer tell their pitch
USUAL_ROLL = 0.1  # radians; a photo rolled much further says nothing of the horizon


def upright_frame(
    camera_to_world: np.ndarray, ups: np.ndarray, centres: np.ndarray, points: np.ndarray
) -> pycolmap.Sim3d:
    """New from old. Rotations are [V, 3, 3]; `ups` [V, 3] has each picture's top in its camera's frame."""
    forwards = camera_to_world[:, :, 2]
    down = -_up(np.einsum("vij,vj->vi", camera_to_world, ups), forwards)
    # The later terms decide only where the cameras face all ways, or straight down.
    ahead = forwards.mean(axis=0) + 0.05 * forwards[0] + 0.01 * camera_to_world[0] @ ups[0]
    right = np.cross(down, ahead)
    right /= np.linalg.norm(right)
    rotation = np.stack([right, down, np.cross(right, down)])
    middle = np.median(points @ rotation.T, axis=0)
    scale = 1 / np.median(np.linalg.norm(centres @ rotation.T - middle, axis=1))
    return pycolmap.Sim3d(scale, pycolmap.Rotation3d(rotation), -scale * middle)


def _up(tops: np.ndarray, forwards: np.ndarray) -> np.ndarray:
    """[3]. People pitch a camera freely but keep it level, so up is square to every picture's horizon."""
    horizons = np.cross(forwards, tops)
    weights = np.ones(len(tops))
    up, from_above = np.zeros(3), up_from_above(tops, forwards)
    for _ in range(10):
        weights /= weights.sum()
        guess = weights @ (tops - 0.1 * forwards) if from_above is None else from_above.copy()
        guess /= max(np.linalg.norm(guess), 1e-9)
        cost = (horizons.T * weights) @ horizons - PITCH_PRIOR * np.outer(guess, guess)
        if not up.any():
            up = guess
        else:
            up = np.linalg.eigh(cost)[1][:, 0]
            up *= 1 if up @ guess >= 0 else -1
        weights = 1 / (1 + (horizons @ up / USUAL_ROLL) ** 2) ** 2
    return up
