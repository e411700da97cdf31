"""Running stereo over all the views, from first guesses that the sparse points give."""

from collections.abc import Sequence

import cv2
import numpy as np
from scipy.spatial import KDTree

from ..workers import Workers
from .filling import fill_in
from .stereo import Eye, choose_neighbours, confirmed, sweep, transferred

ROUNDS = 2
COMPARED = 4  # neighbours that a view's sweep looks at
_AMPLE = 0.6  # the share of a view's pixels that, once measured, spares it another round
_FEW = 8  # points that say nothing of a surface


def measure(
    eyes: Sequence[Eye], distance: float, workers: Workers
) -> tuple[list[np.ndarray], list[list[int]]]:
    """Each view's [h, w] nearness, zero where unknown, and its neighbours.

    A view that finds little tries again, with hints from what its neighbours found.
    """
    anchors = [_without_strays(eye.anchors) for eye in eyes]
    neighbours: list[list[int]] = [[] for _ in eyes]
    swept = [np.zeros_like(known) for known in anchors]
    measured = anchors

    def search(index: int) -> None:
        hints = measured[index]
        for other in neighbours[index][:COMPARED]:
            hints = np.where(hints > 0, hints, transferred(eyes[other], measured[other], eyes[index]))
        guess, reach = _first_guess(hints, distance)
        neighbours[index] = choose_neighbours(eyes[index], guess, eyes)
        swept[index] = sweep(
            eyes[index], guess, reach, [eyes[other] for other in neighbours[index][:COMPARED]]
        )

    def confirm(index: int) -> np.ndarray:
        others = [(eyes[other], swept[other]) for other in neighbours[index]]
        nearness = confirmed(eyes[index], swept[index], others)
        return np.where(nearness > 0, nearness, anchors[index])

    for _ in range(ROUNDS):
        wanting = [index for index, found in enumerate(measured) if (found > 0).mean() < _AMPLE]
        list(workers.map(search, wanting, "Measuring depth"))
        measured = list(workers.map(confirm, range(len(eyes))))
    return measured, neighbours


def _first_guess(known: np.ndarray, distance: float) -> tuple[np.ndarray, float]:
    """A smooth [h, w] nearness through the known ones, and how far from it the truth may lie."""
    if np.count_nonzero(known) < _FEW:
        return np.full_like(known, 1 / distance), 1.5 / distance
    low, middle, high = np.quantile(known[known > 0], [0.02, 0.5, 0.98])
    return cv2.GaussianBlur(interpolated(known, distance), (0, 0), 3), float(max(high - low, 0.5 * middle))


def interpolated(known: np.ndarray, distance: float) -> np.ndarray:
    """[h, w] nearness for every pixel. Beyond the known ones it follows their main plane."""
    weights = (known > 0).astype(np.float32)
    if weights.sum() < _FEW:
        return np.where(known > 0, known, np.float32(1 / distance))
    rows, columns = np.indices(known.shape, np.float32)
    pixels = np.dstack([rows, columns, np.ones_like(rows)])
    stride = int(weights.sum()) // 2000 + 1
    design, values = pixels[known > 0][::stride], known[known > 0][::stride]
    middle = np.median(values)
    trust = np.ones_like(values)
    for _ in range(6):
        plane = np.linalg.lstsq(design * trust[:, None], values * trust)[0]
        trust = (1 + ((design @ plane - values) / (0.03 * middle)) ** 2) ** -0.5
    flat = np.clip(pixels @ plane, 0.5 * np.quantile(values, 0.02), 1.5 * np.quantile(values, 0.98))
    return flat * fill_in(known / flat, weights)


def _without_strays(anchors: np.ndarray, neighbours: int = 6) -> np.ndarray:
    """A point at a depth that none of those around it shares is a false match."""
    where = np.argwhere(anchors)
    if len(where) <= neighbours:
        return anchors
    values = anchors[anchors > 0]
    around = values[KDTree(where).query(where, neighbours + 1)[1][:, 1:]]
    kept = anchors.copy()
    kept[anchors > 0] *= (abs(around / values[:, None] - 1) < 0.15).sum(axis=1) >= 2
    return kept
