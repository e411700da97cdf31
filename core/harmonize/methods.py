"""The three ways to harmonize, behind one function."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from ..matching.matches import Pair
from ..matching.tracks import Tracks
from ..network.architecture import CONFIDENCE_BETA
from ..network.weights import Weights
from ..photos.thumbnail import Thumbnail
from ..workers import Workers
from .bake import WIDTH
from .learned import network_grids
from .match import match_grids
from .refining import refine


@dataclass(frozen=True)
class Harmonized:
    grids: np.ndarray  # [N, 12, D, H, W] float32, photo to reference
    guessed: np.ndarray  # [N] bool: matches were sought, and no chain of them leads to the reference
    confidence: np.ndarray | None  # [N, 1, d, h, w] float32 grids in 0..1, or None without a network
    pairs: dict[Pair, float] | None = None  # as in `Solution`; None if no matches were sought


def harmonize_grids(
    thumbnails: Sequence[Thumbnail],
    reference: int,
    weights: Weights | None,
    *,
    matching: bool = True,
    tracks: Tracks | None = None,
    workers: Workers,
    seed: int = 0,
    device: str = "cpu",
) -> Harmonized:
    """By the network if there are `weights`, by matches if there are none or `matching` is on."""
    if weights is None:
        solution = match_grids(thumbnails, reference, tracks=tracks, workers=workers, seed=seed)
        return Harmonized(solution.grids, solution.guessed, None, solution.pairs)
    columns = WIDTH if matching else None
    opinion = network_grids(thumbnails, reference, weights, workers=workers, device=device, columns=columns)
    guessed, pairs = np.zeros(len(thumbnails), bool), None
    if matching:
        solution = match_grids(thumbnails, reference, tracks=tracks, workers=workers, seed=seed)
        opinion = refine(thumbnails, reference, opinion, solution, workers)
        guessed, pairs = solution.guessed, solution.pairs
    return Harmonized(opinion.grids, guessed, 1 / (1 + opinion.errors / CONFIDENCE_BETA), pairs)
