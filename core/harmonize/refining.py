"""The default method: the network's grids are the prior, and matches refine them.

Two estimates of one grid are averaged, each weighted by the inverse square of its expected error. Before
that, the network has a say in where each group of matched photos lies as a whole.
"""

from collections.abc import Iterator, Mapping, Sequence

import numpy as np

from ..colour import LUMA
from ..matching.matches import Pair
from ..photos.thumbnail import Thumbnail
from ..workers import Workers
from .bake import bake_grid, grid_mapping
from .learned import Opinion
from .light import lattice
from .match import Solution
from .palette import is_in_colour, palette_of

MATCH_ERROR = 0.0007  # of two photos that overlap wholly
SHARED_TROUBLE = 0.02  # of the network's variance: clipping and gloss mislead the matches too
UNFORESEEN_ERROR = (
    0.02  # real light differs in ways that the network's training, and so its confidence, omits
)
DRIFT_SHARE = 0.5  # at most, for a photo so unlike the reference that only a chain of matches reaches it
LARGEST_DRIFT = 0.05  # if the two disagree by more than about this, the network is the one at fault
PLACING_PHOTOS = 32  # of a group: more would not move its average


def refine(
    thumbnails: Sequence[Thumbnail], reference: int, opinion: Opinion, solution: Solution, workers: Workers
) -> Opinion:
    """Both must have grids of one shape. A photo that matches nothing keeps the network's."""
    matched = solution.grids.copy()
    _, anchors, sizes = np.unique(solution.groups, return_index=True, return_counts=True)
    anchors[solution.groups[reference]] = reference
    remote = remoteness(solution.pairs, np.isin(np.arange(len(matched)), anchors))
    network_variance = opinion.typical_errors**2 + UNFORESEEN_ERROR**2
    match_variance = MATCH_ERROR**2 * remote + SHARED_TROUBLE * network_variance
    share = (sizes[solution.groups] > 1) / (1 + match_variance / network_variance)  # of the matches
    remaining = np.sqrt(1 - share)  # of the network's error

    # Matches keep neighbours together but let them drift as one, while the network's errors average out.
    drift = np.where(solution.guessed, 1, DRIFT_SHARE * opinion.typical_errors**2 / network_variance)
    for group in np.flatnonzero(sizes > 1):
        members = np.setdiff1d(np.flatnonzero(solution.groups == group), reference)
        placed, distance = _placed(members.tolist(), thumbnails, opinion, solution, workers)
        credible = 1 if solution.guessed[members[0]] else 1 / (1 + (distance / LARGEST_DRIFT) ** 4)
        for index, grid in zip(members, placed, strict=True):
            matched[index] += credible * drift[index] * (grid - matched[index])
    remaining[solution.guessed] = 1  # they agree with each other now, but no better with the reference

    def each(values: np.ndarray) -> np.ndarray:
        return values.astype(np.float32).reshape(-1, 1, 1, 1, 1)

    grids = opinion.grids + each(share) * (matched - opinion.grids)
    return Opinion(grids, each(remaining) * opinion.errors, remaining * opinion.typical_errors)


def remoteness(extents: Mapping[Pair, float], is_anchor: np.ndarray) -> np.ndarray:
    """[N] each photo's variance against its group's anchor, if a pair that overlaps wholly measures with 1.

    It is the resistance of a circuit: it adds up along a chain, and falls with every other way round.
    """
    laplacian = np.zeros((len(is_anchor),) * 2)
    for pair, extent in extents.items():
        laplacian[np.ix_(pair, pair)] += max(extent, 1e-6) * np.array([[1, -1], [-1, 1]])
    result = np.zeros(len(is_anchor))
    result[~is_anchor] = np.linalg.inv(laplacian[np.ix_(~is_anchor, ~is_anchor)]).diagonal()
    return result


def _placed(
    members: list[int],
    thumbnails: Sequence[Thumbnail],
    opinion: Opinion,
    solution: Solution,
    workers: Workers,
) -> tuple[Iterator[np.ndarray], float]:
    """A group's matched grids, after the one affine map that takes all of them nearest to the network's.

    Also how far that map moves their colours, as a root mean square.
    """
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

    change = affine - np.eye(3, 4)
    return workers.map(moved, members), float(np.sqrt(np.trace(change @ normal @ change.T) / 3))
