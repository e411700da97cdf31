"""Sparse points and tracks such as a matcher would find, but from exact depth."""

from collections.abc import Iterator
from dataclasses import dataclass

import cv2
import numpy as np
from scipy.ndimage import map_coordinates

from .dataset import SKY, CityScene

_CORNERS = 400  # from each view
_SAME_SURFACE = 0.01  # relative difference of depth
_WIDEST_BASELINE = np.cos(np.radians(45))


@dataclass(frozen=True)
class Sight:
    """One view's geometry."""

    world_to_camera: np.ndarray  # [3, 4]
    focal: float
    depth: np.ndarray  # [s, s]
    covered: np.ndarray  # [s, s] bool, by transients

    @classmethod
    def of(cls, scene: CityScene, view: int) -> "Sight":
        record = scene.manifest.views[view]
        return cls(
            np.array(record.world_to_camera), record.focal, scene.depth(view), scene.transient_mask(view)
        )

    @property
    def centre(self) -> np.ndarray:
        return -self.world_to_camera[:, 3] @ self.world_to_camera[:, :3]

    def lift(self, columns: np.ndarray, rows: np.ndarray) -> np.ndarray:
        """[P, 3]: what these pixels' centres show."""
        xy = (np.stack([columns, rows], 1) + 0.5 - len(self.depth) / 2) / self.focal
        rays = np.c_[xy, np.ones(len(xy))] @ self.world_to_camera[:, :3]
        return self.centre + self.depth[rows, columns, None] * rays

    def project(self, points: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Positions [P, 2] and depths [P]."""
        local = points @ self.world_to_camera[:, :3].T + self.world_to_camera[:, 3]
        return self.focal * local[:, :2] / np.maximum(local[:, 2:], 1e-9) + len(self.depth) / 2, local[:, 2]

    def disagreement(self, points: np.ndarray) -> np.ndarray:
        """[P]: how far each point is from the surface at its pixel, relative to depth; NaN out of sight."""
        xy, z = self.project(points)
        # Inverse depth is linear across a plane, so it interpolates exactly.
        inverse = np.divide(1, self.depth, np.zeros_like(self.depth), where=self.depth != SKY)
        return np.abs(z * map_coordinates(inverse, xy.T[::-1] - 0.5, order=1, cval=np.nan) - 1)


@dataclass(frozen=True)
class Tracks:
    points: np.ndarray  # [P, 3]
    colours: np.ndarray  # [P, 3] uint8
    seen: np.ndarray  # [P, V] bool


def find_tracks(sights: list[Sight], photos: list[np.ndarray]) -> Tracks:
    """Each photo's corners, in every view that sees them uncovered and from a similar direction."""
    return Tracks(*(np.concatenate(part) for part in zip(*_by_view(sights, photos), strict=True)))


def _by_view(sights: list[Sight], photos: list[np.ndarray]) -> Iterator[tuple[np.ndarray, ...]]:
    for sight, photo in zip(sights, photos, strict=True):
        usable = ((sight.depth != SKY) & ~sight.covered).astype(np.uint8)
        grey = cv2.cvtColor(photo, cv2.COLOR_RGB2GRAY)
        corners = cv2.goodFeaturesToTrack(grey, _CORNERS, 0.003, max(2, len(photo) / 50), mask=usable)
        columns, rows = np.reshape([] if corners is None else corners, (-1, 2)).T.astype(int)
        points = sight.lift(columns, rows)
        seen = np.stack([_sees(other, points, sight.centre) for other in sights], 1)
        shared = seen.sum(1) >= 2
        yield points[shared], photo[rows, columns][shared], seen[shared]


def _sees(sight: Sight, points: np.ndarray, first_seen_from: np.ndarray) -> np.ndarray:
    rays = points - np.array([[sight.centre], [first_seen_from]])
    cosines = (rays / np.linalg.norm(rays, axis=2, keepdims=True)).prod(0).sum(1)
    columns, rows = sight.project(points)[0].clip(0, len(sight.depth) - 1).T.astype(int)
    on_surface = sight.disagreement(points) < _SAME_SURFACE
    return on_surface & (cosines > _WIDEST_BASELINE) & ~sight.covered[rows, columns]
