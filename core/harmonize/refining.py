"""The default method: the network's grids are the prior, and matches refine them.

Two estimates of one grid are averaged, each weighted by the inverse square of its expected error.
"""

from collections.abc import Sequence

import numpy as np

from ..photos.thumbnail import Thumbnail
from .bake import bake_grid, grid_mapping
from .learned import Opinion
from .light import lattice
from .match import Solution
from .palette import is_in_colour, palette_of
from .response import LUMA

MATCH_ERROR = 0.005  # of a photo that others cover many times over
WEAK_COVER = 0.3  # a photo of which this share is found in others has twice that variance
PLACING_PHOTOS = 32  # of a group: more would not move its average


def refine(thumbnails: Sequence[Thumbnail], opinion: Opinion, solution: Solution) -> Opinion:
    """Both must have grids of one shape. A photo that matches nothing keeps the network's."""
    matched = solution.grids.copy()
    with np.errstate(divide="ignore"):
        match_variance = MATCH_ERROR**2 * (1 + WEAK_COVER / solution.cover)
    share = 1 / (1 + match_variance / np.maximum(opinion.typical_errors**2, 1e-12))  # of the matches
    remaining = np.sqrt(1 - share)  # of the network's error

    for group in np.unique(solution.groups[solution.guessed]):
        members = np.flatnonzero(solution.groups == group)
        if len(members) > 1:
            matched[members] = _placed(members, thumbnails, opinion, solution)
            remaining[members] = 1  # they agree with each other now, but no better with the reference

    def each(values: np.ndarray) -> np.ndarray:
        return values.astype(np.float32).reshape(-1, 1, 1, 1, 1)

    grids = opinion.grids + each(share) * (matched - opinion.grids)
    return Opinion(grids, each(remaining) * opinion.errors, remaining * opinion.typical_errors)


def _placed(
    members: np.ndarray, thumbnails: Sequence[Thumbnail], opinion: Opinion, solution: Solution
) -> list[np.ndarray]:
    """Grids for a group with no link to the reference: one affine map takes it to the network's colours."""
    palettes = {index: palette_of(thumbnails[index]) for index in members}
    places = 0.25 + 0.5 * lattice(2, 2).T[..., None]
    pull = 1e-4 * np.eye(4)  # towards no change, in directions that the group's colours do not span
    normal, right = pull.copy(), pull[:, :3].copy()
    few = members[:: len(members) // PLACING_PHOTOS + 1]
    trust = opinion.typical_errors[few] ** -2.0
    for index, weight in zip(few, trust / trust.sum(), strict=True):
        solved, wanted = (
            grid_mapping(grids[index])(palettes[index], places).mean(axis=0).clip(0, 1)
            for grids in (solution.grids, opinion.grids)
        )
        design = np.vstack([solved, np.ones(solved.shape[1])])
        normal += weight * design @ design.T / design.shape[1]
        right += weight * design @ wanted.T / design.shape[1]
    affine = np.linalg.solve(normal, right).T.astype(np.float32)

    def moved(index: int) -> np.ndarray:
        own = affine if is_in_colour(palettes[index]) else np.tile(LUMA @ affine, (3, 1))
        solved = grid_mapping(solution.grids[index])
        return bake_grid(lambda rgb, xy: own[:, :3] @ solved(rgb, xy) + own[:, 3:], palettes[index])

    return [moved(index) for index in members]
