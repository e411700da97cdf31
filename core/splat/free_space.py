"""Free space: clearing the depth maps of what would hang in the air, as seen from other views.

Beside an outline, both stereo and interpolation give a plain background the depth of the thing before it.
Neighbouring views make the same mistake, and the fit keeps it, as a fringe that has the background's colour.
It shows only from the side or from behind, so the *witnesses* of a view come from all round.

Maps are [h, w] float32 inverse depth, with 0 for unknown, as in `mvs`.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import cv2
import numpy as np
from scipy import ndimage

from ..filters import WindowStatistics, erode, ramp
from ..runtime import Workers
from .mvs import StereoConfig, StereoView, complete_depth, semi_global_costs

_3X3 = np.ones((3, 3), np.uint8)


@dataclass(frozen=True)
class FreeSpaceConfig:
    """What counts as evidence that a place is empty. Margins of depth are relative, and colours in 0..1."""

    near_witnesses: int = 16
    far_witnesses: int = 8  # an even sample of the other views
    margin: float = 0.12  # a point so far before a surface would have hidden it

    # Measured depths
    plain_range: float = 0.05  # among 3 x 3 pixels that show nothing to match
    fattening: int = 16  # pixels that the coarse round's window and its smoothing reach
    other_colour: float = 0.15
    colour_votes: int = 6  # of a view that shows another colour further back, where one that agrees has 1

    # Interpolated depths
    side: int = 64  # pixels, at which they are carved
    clearance: float = 0.8  # of the way from a camera to the nearest known thing: nothing is guessed nearer
    max_push: float = 4.0  # a factor of depth
    push_cost: float = 0.5  # for a factor of e, where one photo's conflict costs 1
    colour_conflict: tuple[float, float] = (0.05, 0.2)  # differences that cost nothing, and 1


class DepthMap(NamedTuple):
    """What is known of a view's inverse depth, and what is guessed for every pixel."""

    measured: np.ndarray
    guess: np.ndarray


def carve_depth_maps(
    views: Sequence[StereoView],
    measured: Sequence[np.ndarray],
    typical_depth: float,
    config: FreeSpaceConfig,
    stereo: StereoConfig,
    workers: Workers,
    *,
    by_colour: bool,
) -> list[DepthMap]:
    """Drop the measured depths that lie in free space, and interpolate the rest so as to stay out of it.

    Args:
        by_colour: Whether a surface has one colour in all the photos.
    """
    trimmed = [trim_fattening(*both, config) for both in zip(views, measured, strict=True)]
    witnesses = [choose_witnesses(view, views, config) for view in views]

    def interpolate(index: int) -> DepthMap:
        others = [(views[other], trimmed[other]) for other in witnesses[index]]
        kept = filter_by_visibility(views[index], trimmed[index], others, config, stereo, by_colour=by_colour)
        return DepthMap(kept, complete_depth(kept, typical_depth, stereo))

    maps = list(workers.map(interpolate, range(len(views))))

    def carve(index: int) -> DepthMap:
        view, others = views[index], [(views[other], maps[other]) for other in witnesses[index]]
        guess = carve_guess(view, maps[index].guess, others, config, stereo, by_colour=by_colour)
        return DepthMap(maps[index].measured, view.above_ground(guess))

    return list(workers.map(carve, range(len(views))))


def choose_witnesses(view: StereoView, views: Sequence[StereoView], config: FreeSpaceConfig) -> list[int]:
    """List the nearest views of other photos, and then an even sample of the rest."""
    distances = [np.linalg.norm(other.camera.position - view.camera.position) for other in views]
    others = [
        int(other) for other in np.argsort(distances, kind="stable") if views[other].photo != view.photo
    ]
    near, far = others[: config.near_witnesses], others[config.near_witnesses :]
    parts = np.array_split(far, config.far_witnesses)
    return near + [int(part[-1]) for part in parts if len(part)]


def trim_fattening(view: StereoView, inverse_depth: np.ndarray, config: FreeSpaceConfig) -> np.ndarray:
    """Drop the depths that a plain area only borrowed from an outline beside it.

    A window that reaches the outline matches at its depth, which is known as foreground fattening. So what is
    unknown and plain grows on through plain pixels, as far as a window reaches.
    """
    is_plain = cv2.morphologyEx(view.rgb, cv2.MORPH_GRADIENT, _3X3).max(axis=2) < 255 * config.plain_range
    seeds = erode(is_plain & (inverse_depth == 0), 3)
    is_borrowed = ndimage.binary_dilation(seeds, iterations=config.fattening, mask=is_plain)
    return np.where(is_borrowed & (view.sparse_depth == 0), 0, inverse_depth)


def filter_by_visibility(
    view: StereoView,
    inverse_depth: np.ndarray,
    others: Sequence[tuple[StereoView, np.ndarray]],
    config: FreeSpaceConfig,
    stereo: StereoConfig,
    *,
    by_colour: bool,
) -> np.ndarray:
    """Drop the depths that more views see through than confirm (Merrell et al. 2007).

    Stereo misses thin things, so to measure a surface behind a point is weak evidence against it. To show
    another colour there as well is strong evidence.
    """
    known, points = np.flatnonzero(inverse_depth), view.points(inverse_depth)
    colours, votes = view.rgb.reshape(-1, 3)[known].astype(np.int16), np.ones(len(known), np.int32)
    for other, measured in others:
        seen, pixels, depths = other.camera.project(points)
        ratios, nearest = (each.flat[pixels] * depths for each in (measured, cv2.dilate(measured, _3X3)))
        votes[seen] += abs(ratios - 1) < stereo.consistency_tolerance
        votes[seen] -= (ratios > 0) & (nearest < 1 - config.margin)
        if by_colour:
            before = (ratios > 0) & (nearest < 1 - stereo.consistency_tolerance)
            seen, pixels = seen[before], pixels[before]
            low, high = (f(other.rgb, _3X3).reshape(-1, 3)[pixels] for f in (cv2.erode, cv2.dilate))
            outside = np.maximum(low - colours[seen], colours[seen] - high).max(axis=1, initial=0)
            votes[seen] -= config.colour_votes * (outside > 255 * config.other_colour)
    kept = inverse_depth.copy()
    kept.flat[known[votes < 0]] = 0
    return kept


def carve_guess(
    view: StereoView,
    guess: np.ndarray,
    others: Sequence[tuple[StereoView, DepthMap]],
    config: FreeSpaceConfig,
    stereo: StereoConfig,
    *,
    by_colour: bool,
) -> np.ndarray:
    """Push an interpolated inverse depth back, until it hides nothing that the other photos show.

    This is space carving (Kutulakos and Seitz 2000). A point is in the way of a photo if it stands before a
    surface that the photo measured, or right beside its camera or, with `by_colour`, if the photo has another
    colour there. From afar something else may hide the point, so there it must stand before the guess too.
    A photo that measured a surface at the point makes up for one conflict.

    Args:
        others: The witnesses, the nearest first.
    """
    camera = view.camera.downscaled(config.side)
    size, factors = (camera.width, camera.height), np.geomspace(1, config.max_push, 16, dtype=np.float32)
    depths = factors[:, None, None] / cv2.resize(guess, size, interpolation=cv2.INTER_AREA)
    rays = np.moveaxis(camera.rays(), 2, 0)[:, None]
    points = (camera.position[:, None, None, None] + rays * depths).reshape(3, -1, camera.width)
    colours = np.tile(cv2.resize(view.rgb, size, interpolation=cv2.INTER_AREA), (len(factors), 1, 1))
    grey = cv2.cvtColor(view.rgb, cv2.COLOR_RGB2GRAY) / np.float32(255)
    contrast = cv2.resize(
        np.sqrt(abs(WindowStatistics.of(grey, 9).variance)), size, interpolation=cv2.INTER_AREA
    )
    allowance = np.tile(2 * contrast, (len(factors), 1))  # a texture differs from itself, a little displaced
    conflicts = np.zeros(points.shape[1:], np.float32)
    for rank, (other, known) in enumerate(others):
        (x, y), depth = other.camera.remap_coordinates(points)
        surface = cv2.remap(np.where(other.valid, known.measured + 1e-20, 0), x, y, cv2.INTER_NEAREST) * (
            depth > 0
        )
        conflicts += (surface > 1e-19) & (surface * depth < 1 - config.margin)
        conflicts -= abs(surface * depth - 1) < stereo.consistency_tolerance
        offsets = points - other.camera.position[:, None, None]
        conflicts += np.einsum("cij,cij->ij", offsets, offsets) < (config.clearance * other.clearance) ** 2
        if by_colour:
            is_shown = (surface > 0) & (surface < 1e-19)
            if rank >= config.near_witnesses:
                is_shown &= cv2.remap(known.guess, x, y, cv2.INTER_NEAREST) * depth < 1 - config.margin
            theirs = cv2.remap(cv2.blur(other.rgb, (5, 5)), x, y, cv2.INTER_NEAREST)
            error = cv2.cvtColor(cv2.absdiff(theirs, colours), cv2.COLOR_RGB2GRAY) / np.float32(255)
            conflicts += is_shown * ramp(error - allowance, *config.colour_conflict)
    costs = conflicts.clip(0, 3).reshape(depths.shape) + config.push_cost * np.log(factors)[:, None, None]
    chosen = factors[semi_global_costs(costs, stereo).argmin(axis=0)]
    return guess / cv2.resize(chosen, guess.shape[::-1])
