"""The Gaussians that a fit starts from: a dome, and one for each patch of surface that the views show."""

from dataclasses import dataclass

import cv2
import numpy as np
import torch

from ...kernels.rasterize.inputs import SH_DC, Splats
from .survey import DepthMap, Survey

SEED_SHARE = 0.5  # of the budget; the rest grows where the fit finds detail
CELL = 2  # pixels of a depth map per seed, at the finest
SIZE = 0.6
OPACITY = 0.5
_SAME_SURFACE = 0.06  # relative difference of depth
_MOST_VOTERS = 48  # views that have a say in the colours


@dataclass(frozen=True)
class Seeds:
    splats: Splats
    distances: torch.Tensor  # [G]: from the view that placed each


@dataclass(frozen=True)
class DomeSeeds:
    directions: np.ndarray  # [D, 3]
    colours: np.ndarray  # [D, 3]
    seen: np.ndarray  # [D] bool: some view had a colour to give
    sky: np.ndarray  # [D] bool: above the horizon, out of doors


def seed(found: Survey, budget: int) -> Seeds:
    cell, room = CELL, int(SEED_SHARE * budget)
    while len((placed := _place(found.maps, cell))[0]) > room and cell < 128:
        cell = max(cell + 1, int(cell * (len(placed[0]) / room) ** 0.5))
    means, sizes, depths, own_colours = (rows[:room] for rows in placed)
    colours = _agreed_colours(means, own_colours, found.maps, cell)
    splats = Splats(
        means=torch.from_numpy(means),
        quats_wxyz=torch.eye(1, 4).repeat(len(means), 1),
        log_scales=torch.from_numpy(SIZE * sizes).log()[:, None].repeat(1, 3),
        opacity_logits=torch.full((len(means),), OPACITY).logit(),
        sh_dc=torch.from_numpy((colours - 0.5) / SH_DC),
        sh_rest=torch.zeros(len(means), 0, 3),
    )
    return Seeds(splats.map(torch.Tensor.float), torch.from_numpy(depths).float())


def _place(maps: tuple[DepthMap, ...], cell: int) -> tuple[np.ndarray, ...]:
    """Means [S, 3], sizes [S], depths [S] and colours [S, 3] for cells of `cell` pixels.

    Measured depths come first, from the closest views, and a guessed one only fills what is still empty.
    """
    means, rest = np.empty((0, 3), np.float32), []
    order = sorted(maps, key=lambda view: float(np.median(view.depth[::8, ::8])) / view.pinhole.focal)
    for guessing in (False, True):
        for view in reversed(order) if guessing else order:
            _, pixels, depths = view.pinhole.project(means)
            behind = depths / view.depth.flat[pixels] - 1
            taken = np.zeros(view.depth.shape, np.uint8)
            taken.flat[pixels[(behind > -0.5) if guessing else abs(behind) < _SAME_SURFACE]] = 1
            taken = cv2.dilate(taken, np.ones((cell + 1, cell + 1), np.uint8)) > 0
            cells = np.s_[min(cell // 2, len(taken) - 1) :: cell, min(cell // 2, taken.shape[1] - 1) :: cell]
            new = (~taken & view.valid & ~view.sky & (view.measured | guessing))[cells]
            means = np.concatenate([means, view.points()[cells][new]])
            depth = view.depth[cells][new]
            rest.append((depth * cell / view.pinhole.focal, depth, _blurred(view, cell)[cells][new]))
    return means, *map(np.concatenate, zip(*rest, strict=True))


def _agreed_colours(means: np.ndarray, own: np.ndarray, maps: tuple[DepthMap, ...], cell: int) -> np.ndarray:
    """[S, 3]: the median over the views that see each point, which outvotes a passer-by."""
    voters = maps[:: len(maps) // _MOST_VOTERS + 1]
    votes = np.full((len(means), len(voters), 3), np.nan, np.float32)
    for index, view in enumerate(voters):
        seen, pixels, depths = view.pinhole.project(means)
        hidden = view.measured.flat[pixels] & (depths > (1 + _SAME_SURFACE) * view.depth.flat[pixels])
        clear = view.valid.flat[pixels] & ~view.sky.flat[pixels] & ~hidden
        votes[seen[clear], index] = _blurred(view, cell).reshape(-1, 3)[pixels[clear]]
    return np.where(np.isnan(votes).all(axis=1), own, _median(votes))


def seed_dome(found: Survey, count: int) -> DomeSeeds:
    """Above the horizon only the sky counts, if there is one; elsewhere, whatever lies that way."""
    directions = found.dome.directions(count)
    voters = found.maps[:: len(found.maps) // _MOST_VOTERS + 1]
    outdoors = np.quantile([view.sky.mean() for view in voters], 0.7) > 0.05
    needs_sky = outdoors & (directions @ found.dome.up > 0)
    votes = np.full((len(directions), len(voters), 3), np.nan, np.float32)
    for index, view in enumerate(voters):
        seen, pixels, _ = view.pinhole.project(view.pinhole.centre + directions)
        clear = view.valid.flat[pixels] & (view.sky.flat[pixels] | ~needs_sky[seen])
        votes[seen[clear], index] = _blurred(view, 5).reshape(-1, 3)[pixels[clear]]
    colours, known = np.nan_to_num(_median(votes), nan=0.5), ~np.isnan(votes).all(axis=(1, 2))
    return DomeSeeds(directions, colours, known, needs_sky)


def _blurred(view: DepthMap, size: int) -> np.ndarray:
    return cv2.blur(view.rgb, (size - 1 | 1,) * 2).astype(np.float32) / 255


def _median(votes: np.ndarray) -> np.ndarray:
    """[S, 3] from [S, V, 3], passing over NaNs."""
    ordered, count = np.sort(votes, axis=1), (~np.isnan(votes)).sum(axis=1, keepdims=True)
    middle = (np.take_along_axis(ordered, index, axis=1)[:, 0] for index in ((count - 1) // 2, count // 2))
    return sum(middle, np.float32(0)) / 2
