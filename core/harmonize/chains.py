"""Samples that serve near the reference, but whose errors would add up along a chain of photos.

Deep shadows and vivid colours have a channel cut off at zero, which no response undoes. Near the reference
they are still the best evidence for such colours. Further on, each bends the curve a little, the same way.
"""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
from scipy import sparse
from scipy.sparse.csgraph import dijkstra

from ..matching.overlap import Overlap

NEAR_LINKS = 3  # a photo is near if so many overlaps lead from it to its group's anchor
BLACK_MARGIN = 0.08  # a sample with a channel below this counts for less, and below half of it hardly at all
DARK_MARGIN = 0.2  # the same as a share of the photo's level, so that a dark photo keeps its samples


def weighted_for_chains(overlaps: Sequence[Overlap], anchors: np.ndarray) -> list[Overlap]:
    """`anchors` [N] bool marks one photo in each group."""
    pairs = np.array([overlap.pair for overlap in overlaps], int).reshape(-1, 2)
    graph = sparse.csr_array((np.ones(len(pairs)), pairs.T), (len(anchors),) * 2)
    links = dijkstra(graph, directed=False, indices=np.flatnonzero(anchors), min_only=True)
    near = links[pairs].min(axis=1) <= NEAR_LINKS
    return [each if is_near else _above_black(each) for each, is_near in zip(overlaps, near, strict=True)]


def _above_black(overlap: Overlap) -> Overlap:
    levels = np.average(overlap.rgb.max(axis=1), axis=1, weights=overlap.weight)
    margins = np.minimum(BLACK_MARGIN, DARK_MARGIN * levels)[:, None] + 1e-6
    kept = (2 * overlap.rgb.min(axis=1) / margins - 1).clip(0.002, 1).min(axis=0)
    return replace(overlap, weight=overlap.weight * kept)
