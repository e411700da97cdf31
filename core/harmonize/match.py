"""The `match` method: grids solved jointly from what the photos share."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from ..matching.graph import find_overlaps
from ..matching.pairs import connected_groups
from ..matching.tracks import Tracks
from ..photos.thumbnail import Thumbnail
from ..workers import Workers
from .bake import PHOTO_COLOURS, bake_grid, identity_grid
from .light import modes_at
from .response import Response
from .solve import solve_responses


@dataclass(frozen=True)
class Solution:
    grids: np.ndarray  # [N, 12, D, H, W] float32, photo to reference
    guessed: np.ndarray  # [N] bool: no chain of overlaps joins the photo to the reference


def thumbnail_side(photo_count: int) -> int:
    """The long side to estimate at."""
    return 800 if photo_count <= 32 else int(np.clip(np.sqrt(3.5e8 / photo_count), 320, 640))


def match_grids(
    thumbnails: Sequence[Thumbnail], reference: int, *, tracks: Tracks | None, workers: Workers, seed: int
) -> Solution:
    overlaps = find_overlaps(thumbnails, reference, tracks, workers, seed)
    groups = connected_groups(len(thumbnails), [overlap.pair for overlap in overlaps])
    guessed = groups != groups[reference]
    anchors = np.zeros(len(thumbnails), bool)
    anchors[np.unique(groups, return_index=True)[1]] = True
    anchors &= guessed
    anchors[reference] = True
    parameters = solve_responses(overlaps, anchors, np.ones(len(thumbnails), bool), workers)

    def bake(index: int) -> np.ndarray:
        if index == reference:
            return identity_grid()
        pixels = thumbnails[index].unit_rgb().reshape(-1, 3)
        colours = pixels[np.random.default_rng(seed).integers(len(pixels), size=PHOTO_COLOURS)].T
        back = Response.of(parameters[reference]).from_shared
        return bake_grid(lambda rgb, xy: back(Response.of(parameters[index], modes_at(xy)).to_shared(rgb)), colours)

    return Solution(np.stack(list(workers.map(bake, range(len(thumbnails))))), guessed)
