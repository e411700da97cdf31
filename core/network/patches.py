"""For each patch of a frame, the most alike patch of the reference. Nothing here is learned.

Every patch gets a partner, right or wrong, with cues from which the network learns whom to believe.
Pictures are [S, S, 3] float32. Q counts a frame's patches, four to a token, and K the reference's candidates.
"""

from dataclasses import dataclass
from functools import cache

import cv2
import numpy as np

from ..colour import LUMA
from .architecture import Architecture

CUES = 9
ZOOMS = ((1.0, 1), (0.7, 1), (1.4, 2))  # of the reference, each with the step between its candidates
CELL_SPACING = 3  # between a descriptor's 3 x 3 cells, in its lattice of 2 x 2 pixels
PLAIN = 0.12  # gradients this weak, against the picture's contrast, describe nothing
# A score is a cosine, less these times a squared distance.
COLOUR_COST = 0.02  # in standard deviations of each picture's channels
MOTION_COST = 0.05  # in picture sides, as is the next
DETOUR_COST = 8.0  # from where a patch's neighbours went, if they all agree

_ANGLES = np.arange(8) * np.pi / 4
_DIRECTIONS = np.array([np.cos(_ANGLES), np.sin(_ANGLES)], np.float32)


@dataclass(frozen=True)
class Partners:
    own: np.ndarray  # [Q, 2, 3] the mean colours of each patch's darker and brighter half
    theirs: np.ndarray  # [Q, 2, 3] the same of its partner
    cues: np.ndarray  # [Q, CUES], the first being the share of its neighbours that moved as it did


@cache
def patch_centres(architecture: Architecture) -> np.ndarray:
    """[Q, 2] positions in 0..1. Tokens go row by row, and each one's four patches are together."""
    row, column, down, across = np.indices((architecture.columns,) * 2 + (2, 2)).reshape(4, -1)
    cells = np.column_stack([2 * column + across, 2 * row + down])
    return ((cells + 0.5) / (2 * architecture.columns)).astype(np.float32)


class Candidates:
    """The reference's patches, at every position and a few sizes."""

    def __init__(self, reference: np.ndarray, architecture: Architecture) -> None:
        self._reference, self._window = reference, architecture.patch // 2
        self._centres = patch_centres(architecture)
        descriptors, positions, zooms = [], [], []
        for zoom, step in ZOOMS:
            half = max(round(architecture.side * zoom / 2), 1)
            cells = np.indices((half, half))[::-1, ::step, ::step].reshape(2, -1).T
            positions.append(((cells + 0.5) / half).astype(np.float32))
            descriptors.append(_describe(cv2.resize(reference, (2 * half, 2 * half)), positions[-1]))
            zooms.append(np.full(len(cells), zoom, np.float32))
        self._xy, self._zoom = np.concatenate(positions), np.concatenate(zooms)
        self._descriptors = np.concatenate(descriptors)
        self._keys = _with_square(self._descriptors).T.copy()
        self._places = _with_square(self._xy).T.copy()
        apart = _squared_distances(self._centres)
        self._near = np.exp(-apart / np.float32(2 * 0.13**2)) * (apart > 0)
        self._near /= self._near.sum(axis=1, keepdims=True)
        self._slack = 0.03**2 + 0.3**2 * apart  # a turn, a zoom or parallax moves far patches differently

    def colours(self) -> np.ndarray:
        """[Q, 2, 3]: the halves of the reference's own patches."""
        return _halves(self._reference, self._centres, np.ones(len(self._centres), np.float32), self._window)

    def partners(self, frame: np.ndarray) -> Partners:
        """A first search is free. A second one stays near where each patch's neighbours agreed to go."""
        descriptors = _describe(frame, self._centres)
        scores = _with_one(descriptors) @ self._keys  # [Q, K], less a constant in each row
        first = scores.argmax(axis=1)
        first_support = self._support(first)
        expected, sureness = self._expected(self._xy[first], first_support)
        scores += (_with_one(expected) * (2 * DETOUR_COST * sureness[:, None])) @ self._places
        best = scores.argmax(axis=1)

        def unlikeness(chosen: np.ndarray) -> np.ndarray:
            return np.log(np.square(descriptors - self._descriptors[chosen]).sum(axis=1) + 0.01) + 1.5

        cues = [
            self._support(best),
            3 * first_support,
            2 * sureness,
            unlikeness(best),
            unlikeness(first),
            np.tanh(15 * np.linalg.norm(self._xy[best] - expected, axis=1)),
            np.tanh(15 * (abs(expected - 0.5).max(axis=1) - 0.5)),  # it has left the reference's view
            2 * descriptors[:, 0],
            3 * np.log(self._zoom[best]),
        ]
        return Partners(
            _halves(frame, self._centres, np.ones(len(best), np.float32), self._window),
            _halves(self._reference, self._xy[best], self._zoom[best], self._window),
            np.column_stack(cues),
        )

    def _support(self, chosen: np.ndarray) -> np.ndarray:
        """[Q] in 0..1."""
        differences = _squared_distances(self._xy[chosen] - self._centres)
        return (self._near * np.maximum(1 - differences / (3 * self._slack), 0)).sum(axis=1)

    def _expected(self, found: np.ndarray, support: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Where patches should be [Q, 2], by one affine motion bent locally, and how surely [Q] in 0..1."""
        motion, trust = found - self._centres, support**3
        design, weight = _with_one(self._centres - 0.5), trust
        for _ in range(4):
            normal = (design.T * weight) @ design + np.float32(0.002) * np.eye(3, dtype=np.float32)
            overall = design @ np.linalg.solve(normal, (design.T * weight) @ motion)
            weight = trust / (1 + np.square(motion - overall).sum(axis=1) / 0.1**2) ** 2
        nearby = self._near @ weight
        bend = self._near @ (weight[:, None] * (motion - overall)) / (nearby[:, None] + 0.002)
        evidence = (nearby + weight.mean()) ** 2
        return self._centres + overall + bend, evidence / (evidence + 0.04**2)


def _describe(picture: np.ndarray, xy: np.ndarray) -> np.ndarray:
    """[len(xy), 78]: plainness, histograms of gradients as in SIFT, colour and position.

    Half the squared distance between two of them is what a match costs.
    """
    half = len(picture) // 2
    luma = picture @ LUMA
    luma = np.sqrt(luma.clip(0) + 0.1 * luma.mean() + 1e-4)  # evens out contrast in shade and in light
    luma /= luma.std() + 0.01
    slopes = np.dstack([cv2.Sobel(luma, cv2.CV_32F, *order, scale=1 / 8) for order in ((1, 0), (0, 1))])
    along = slopes.reshape(-1, 2) @ _DIRECTIONS
    binned = np.maximum(along - 0.7 * np.hypot(slopes[..., 0], slopes[..., 1]).reshape(-1, 1), 0)
    lattice = cv2.resize(binned.reshape(*luma.shape, -1), (half, half), interpolation=cv2.INTER_AREA)
    lattice = np.sqrt(cv2.GaussianBlur(lattice, (5, 5), 1.1))

    x, y = (xy * half).astype(int).T
    down, across = (np.indices((3, 3)).reshape(2, -1) - 1) * CELL_SPACING
    cells = lattice[(y[:, None] + down).clip(0, half - 1), (x[:, None] + across).clip(0, half - 1)]
    shape = cells.reshape(len(xy), -1)
    shape = shape - 0.7 * shape.mean(axis=1, keepdims=True)
    shape = np.column_stack([np.full(len(xy), PLAIN, np.float32), shape])
    shape /= np.linalg.norm(shape, axis=1, keepdims=True)

    colours = cv2.blur(cv2.resize(picture, (half, half), interpolation=cv2.INTER_AREA), (3, 3))
    mean, spread = (moment.ravel().astype(np.float32) for moment in cv2.meanStdDev(colours))
    colours = (colours[y, x] - mean) / (spread + 0.01)
    return np.column_stack([shape, (2 * COLOUR_COST) ** 0.5 * colours, (2 * MOTION_COST) ** 0.5 * xy])


def _halves(picture: np.ndarray, xy: np.ndarray, zoom: np.ndarray, window: int) -> np.ndarray:
    """[Q, 2, 3]. Sorting forgives a small shift, and reaches further into the tones than one mean does."""
    side = len(picture)
    offsets = (np.arange(window) - (window - 1) / 2) / zoom[:, None]
    x, y = (xy.T[..., None] * side + offsets).astype(int).clip(0, side - 1)
    pixels = picture.reshape(-1, 3).take((y[:, :, None] * side + x[:, None]).reshape(len(xy), -1), axis=0)
    luma = pixels @ LUMA
    # Soft, so that in a plain patch both halves are the mean, and noise is not taken for contrast.
    lean = np.tanh(
        (luma - luma.mean(axis=1, keepdims=True)) / (0.1 * luma.mean(axis=1, keepdims=True) + 0.004)
    )
    shares = np.stack([1 - lean, 1 + lean], axis=1)
    return shares @ pixels / shares.sum(axis=2, keepdims=True)


def _with_one(points: np.ndarray) -> np.ndarray:
    return np.column_stack([points, np.ones(len(points), np.float32)])


def _with_square(points: np.ndarray) -> np.ndarray:
    """Its product with `_with_one(other)` is minus half the squared distance, but for a term in `other`."""
    return np.column_stack([points, -0.5 * np.square(points).sum(axis=1)])


def _squared_distances(xy: np.ndarray) -> np.ndarray:
    x, y = np.ascontiguousarray(xy.T)
    return np.square(x[:, None] - x) + np.square(y[:, None] - y)
