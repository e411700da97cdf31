"""A camera's geometry in NumPy, for the work that comes before the first step."""

from dataclasses import dataclass

import numpy as np

from ...kernels.rasterize.inputs import Camera


@dataclass(frozen=True)
class Pinhole:
    intrinsics: np.ndarray  # [3, 3]
    rotation: np.ndarray  # [3, 3], from the world to the camera
    centre: np.ndarray  # [3]
    shape: tuple[int, int]  # height and width

    @classmethod
    def of(cls, camera: Camera) -> "Pinhole":
        intrinsics = np.array([[camera.fx, 0, camera.cx], [0, camera.fy, camera.cy], [0, 0, 1]], np.float32)
        rotation = camera.world_to_camera[:3, :3].numpy()
        return cls(intrinsics, rotation, camera.centre().numpy(), (camera.height, camera.width))

    @property
    def focal(self) -> float:
        return float(self.intrinsics[0, 0])

    def rays(self) -> np.ndarray:
        """[h, w, 3], in the world: from the centre to each pixel's point at depth 1."""
        rows, columns = np.indices(self.shape, np.float32) + 0.5
        pixels = np.dstack([columns, rows, np.ones_like(rows)])
        return pixels @ (np.linalg.inv(self.intrinsics).T @ self.rotation)

    def elevations(self, up: np.ndarray) -> np.ndarray:
        """[h, w]: the sine of each pixel's angle above the horizon."""
        rays = self.rays()
        return rays @ up / np.linalg.norm(rays, axis=2)

    def project(self, points: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """For [P, 3] points: the indices of those in view, their pixels' flat indices, and their depths."""
        x, y, depth = self._homogeneous(points.T)
        height, width = self.shape
        seen = np.flatnonzero((x >= 0) & (y >= 0) & (x < width * depth) & (y < height * depth))
        columns = np.minimum((x[seen] / depth[seen]).astype(np.intp), width - 1)
        rows = np.minimum((y[seen] / depth[seen]).astype(np.intp), height - 1)
        return seen, rows * width + columns, depth[seen]

    def locate(self, points: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """For [3, ...] points: their [2, ...] places as cv2.remap takes them, and their depths."""
        projected = self._homogeneous(points.reshape(3, -1)).reshape(points.shape)
        return projected[:2] / np.maximum(projected[2], 1e-9) - 0.5, projected[2]

    def _homogeneous(self, points: np.ndarray) -> np.ndarray:
        """[3, P] points, to [3, P] pixels times depths, and depths. NumPy is slow along a short last axis."""
        return (self.intrinsics @ self.rotation) @ np.subtract(points, self.centre[:, None], order="C")


def reduced(camera: Camera, long_side: float) -> Camera:
    """With at most `long_side` pixels along its longer side."""
    scale = min(1.0, long_side / max(camera.width, camera.height))
    return camera.resized(max(1, round(camera.width * scale)), max(1, round(camera.height * scale)))
