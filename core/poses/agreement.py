"""Whether a model's poses explain the matches, including those that the mapper chose not to use.

A low reprojection error proves little: a photo placed by the wrong one of two like towers has one too.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import pycolmap

from ..matching.matches import Pair
from .guidance import epipolar_error
from .links import MAX_EPIPOLAR_ERROR
from .model import camera_of
from .shots import Shot

PROOF = 300  # explained matches that vouch for a pose, whatever else the photo seems to match


@dataclass(frozen=True)
class Agreement:
    matches: np.ndarray  # [N, N] int: between placed shots
    explained: np.ndarray  # [N, N] int: those of them that lie on their epipolar lines

    @property
    def share(self) -> float:
        return float(self.explained.sum() / max(self.matches.sum(), 1))

    def explaining_less_than(self, limit: float) -> list[int]:
        """Shots without proof, by the share explained of their matches or of their strongest link."""
        matches, explained = self.matches.sum(axis=1), self.explained.sum(axis=1)
        shots = np.flatnonzero((matches > 0) & (explained < PROOF))
        strongest = shots, self.matches[shots].argmax(axis=1)
        share = np.minimum(
            explained[shots] / matches[shots], self.explained[strongest] / self.matches[strongest]
        )
        return [int(shots[row]) for row in np.argsort(share, kind="stable") if share[row] < limit]


def measure_agreement(
    model: pycolmap.Reconstruction, shots: Sequence[Shot], links: Mapping[Pair, np.ndarray]
) -> Agreement:
    poses, rays, focals = {}, {}, {}
    for image in map(model.image, model.reg_image_ids()):
        index, lens = image.image_id - 1, camera_of(image)
        poses[index], focals[index] = image.cam_from_world(), lens.focal_length
        rays[index] = lens.cam_from_img(shots[index].places)
    matches, explained = np.zeros((2, len(shots), len(shots)), int)
    for (first, second), link in links.items():
        if len(link) and first in poses and second in poses:
            essential = pycolmap.essential_matrix_from_pose(poses[second] * poses[first].inverse())
            ours, theirs = focals[first], focals[second]
            fundamental = essential / np.outer([theirs, theirs, 1], [ours, ours, 1])
            error = epipolar_error(
                fundamental, rays[first][link[:, 0]] * ours, rays[second][link[:, 1]] * theirs
            )
            matches[first, second] = len(link)
            explained[first, second] = np.count_nonzero(error < MAX_EPIPOLAR_ERROR)
    return Agreement(matches + matches.T, explained + explained.T)
