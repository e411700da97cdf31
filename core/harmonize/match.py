"""The `match` method: grids solved jointly from what the photos share."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from ..colour import LUMA
from ..matching.graph import find_overlaps
from ..matching.matches import Pair
from ..matching.overlap import Overlap
from ..matching.pairs import connected_groups
from ..matching.tracks import Tracks
from ..photos.thumbnail import Thumbnail
from ..workers import Workers
from .bake import bake_grid, identity_grid
from .chains import weighted_for_chains
from .guess import Recolouring, guess_correction, profile_conversion
from .highlights import lift_highlights
from .light import modes_at
from .palette import is_in_colour, palette_of
from .polish import fit_polish
from .response import Response
from .solve import solve_responses

MIRRORED_ORIENTATIONS = (2, 4, 5, 7)


@dataclass(frozen=True)
class Solution:
    grids: np.ndarray  # [N, 12, D, H, W] float32, photo to reference
    guessed: np.ndarray  # [N] bool: no chain of overlaps joins the photo to the reference
    groups: np.ndarray  # [N] a number that photos share if such a chain joins them
    pairs: dict[Pair, float]  # the photos that match, to the overlap's extent


def thumbnail_side(photo_count: int) -> int:
    """The long side to estimate at. It falls as photos are added, to keep them all in about a gigabyte."""
    return 800 if photo_count <= 32 else int(np.clip(np.sqrt(3.5e8 / photo_count), 320, 640))


def match_grids(
    thumbnails: Sequence[Thumbnail], reference: int, *, tracks: Tracks | None, workers: Workers, seed: int
) -> Solution:
    # Keypoints match under any turn, but not in a mirror.
    mirrored = np.array([thumbnail.orientation in MIRRORED_ORIENTATIONS for thumbnail in thumbnails])
    thumbnails = [
        _flipped(photo) if flip else photo for photo, flip in zip(thumbnails, mirrored, strict=True)
    ]
    if tracks is not None:
        tracks = replace(tracks, xy=abs(np.outer(mirrored[tracks.photo], [1, 0]) - tracks.xy))
    overlaps = find_overlaps(thumbnails, reference, tracks, workers, seed)
    solution = grids_from_overlaps(thumbnails, reference, overlaps, workers)
    solution.grids[mirrored] = solution.grids[mirrored, ..., ::-1]
    return solution


def grids_from_overlaps(
    thumbnails: Sequence[Thumbnail], reference: int, overlaps: Sequence[Overlap], workers: Workers
) -> Solution:
    palettes = list(workers.map(palette_of, thumbnails))
    in_colour = np.array([is_in_colour(palette) for palette in palettes])
    groups = connected_groups(len(thumbnails), [overlap.pair for overlap in overlaps])
    members = [np.flatnonzero(groups == group) for group in range(groups.max() + 1)]
    anchors = [reference if reference in group else _most_typical(group, palettes) for group in members]
    is_anchor = np.isin(np.arange(len(thumbnails)), anchors)
    overlaps = weighted_for_chains(overlaps, is_anchor)
    parameters = solve_responses(overlaps, is_anchor, in_colour, workers)
    anchor_responses = [Response.of(parameters[anchor]) for anchor in anchors]

    def to_anchor(photos: int | np.ndarray, rgb: np.ndarray, xy: np.ndarray | None = None) -> np.ndarray:
        """For one photo, or an array of photos of one group."""
        own = Response.of(parameters[photos], None if xy is None else modes_at(xy))
        return lift_highlights(rgb, own.to_photo(anchor_responses[groups[photos].max()], rgb))

    def pooled_colours(group: int) -> np.ndarray:
        few = members[group][:: len(members[group]) // 32 + 1]
        return np.concatenate([to_anchor(index, palettes[index]) for index in few], axis=1)

    def anchor_to_reference(group: int) -> Recolouring:
        if anchors[group] == reference:
            return lambda rgb: rgb
        convert = profile_conversion(
            thumbnails[anchors[group]].icc_profile, thumbnails[reference].icc_profile
        )
        both_in_colour = in_colour[anchors[group]] and in_colour[reference]
        correct = guess_correction(convert(pooled_colours(group)), target, in_colour=both_in_colour)
        return lambda rgb: correct(convert(rgb))

    def bake(index: int) -> np.ndarray:
        if index == reference:
            return identity_grid()
        polish = fit_polish(index, overlaps_of[index], reference, to_anchor)

        def mapping(rgb: np.ndarray, xy: np.ndarray) -> np.ndarray:
            mapped = onward[groups[index]](polish(to_anchor(index, rgb, xy), xy))
            return mapped if in_colour[index] else (LUMA @ mapped)[:, None].repeat(3, axis=1)

        return bake_grid(mapping, palettes[index])

    overlaps_of: list[list[Overlap]] = [[] for _ in thumbnails]
    for overlap in overlaps:
        for index, other in (overlap.pair, overlap.pair[::-1]):
            if in_colour[other] or not in_colour[index]:
                overlaps_of[index].append(overlap)
    target = pooled_colours(groups[reference])
    onward = [anchor_to_reference(group) for group in range(len(members))]
    grids = np.stack(list(workers.map(bake, range(len(thumbnails)))))
    pairs = {overlap.pair: overlap.extent for overlap in overlaps}
    return Solution(grids, groups != groups[reference], groups, pairs)


def _flipped(thumbnail: Thumbnail) -> Thumbnail:
    valid = None if thumbnail.valid is None else thumbnail.valid[:, ::-1].copy()
    return replace(thumbnail, rgb=thumbnail.rgb[:, ::-1].copy(), valid=valid)


def _most_typical(group: np.ndarray, palettes: Sequence[np.ndarray]) -> int:
    """The photo of middling brightness."""
    return int(group[np.argsort([palettes[index].mean() for index in group])[len(group) // 2]])
