"""Correspondences that a workspace already knows: where its photos see its 3D points."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from scipy import sparse

from .matches import MIN_MATCHES, Matches, Pair


@dataclass(frozen=True)
class Tracks:
    """One row per sighting of a 3D point in a photo."""

    photo: np.ndarray  # [M] int, an index into the photos
    point: np.ndarray  # [M] int, any id
    xy: np.ndarray  # [M, 2] float32, in 0..1 of the stored image's width and height


class TrackIndex:
    """Answers which photos share points, and where."""

    def __init__(self, tracks: Tracks, sizes: Sequence[tuple[int, int]]) -> None:
        """`sizes` holds the (width, height) at which each photo's matches are wanted."""
        ids, point = np.unique(tracks.point, return_inverse=True)
        order = np.argsort(tracks.photo, kind="stable")
        rows = np.split(order, np.searchsorted(tracks.photo[order], np.arange(1, len(sizes))))
        self._points = [point[row] for row in rows]
        self._xy = [(tracks.xy[row] * size).astype(np.float32) for row, size in zip(rows, sizes, strict=True)]
        sees = sparse.csr_array(
            (np.ones(len(point), np.float32), (tracks.photo, point)), (len(sizes), len(ids))
        )
        self.shared_points: np.ndarray = (sees @ sees.T).toarray()  # [N, N]

    def matches(self, pair: Pair) -> Matches | None:
        first, second = pair
        _, in_first, in_second = np.intersect1d(
            self._points[first], self._points[second], return_indices=True
        )
        if len(in_first) < MIN_MATCHES:
            return None
        return Matches(self._xy[first][in_first], self._xy[second][in_second])
