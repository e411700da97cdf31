"""Where a scene's subject is, how large it is, and which way is up."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch

from ...kernels.rasterize.inputs import Camera, Splats
from .vertical import top_of, up_from_above

_SAMPLE = 20_000
_STEEP = 0.95  # the sine of a pitch at which a picture no longer has an up
_QUARTER_TURNS = np.array(
    [[[c, -s, 0], [s, c, 0], [0, 0, 1]] for c, s in ((1, 0), (0, 1), (-1, 0), (0, -1))], np.float64
)


def subject_points(splats: Splats) -> np.ndarray:
    """[P, 3] float64: a sample of the smaller, more solid Gaussians, which leaves out sky and haze."""
    sample = splats.map(lambda rows: rows[:: len(splats) // _SAMPLE + 1].cpu())
    solid = sample.opacity_logits >= sample.opacity_logits.quantile(0.3)
    sizes = sample.log_scales[solid].amax(dim=1)
    return sample.means[solid][sizes <= sizes.quantile(0.7)].double().numpy()


def poses_of(cameras: Sequence[Camera]) -> tuple[np.ndarray, np.ndarray]:
    """The rotations from world to camera, [V, 3, 3], and the centres, [V, 3]."""
    matrices = np.array([camera.world_to_camera.tolist() for camera in cameras])
    return matrices[:, :3, :3], -np.einsum("vij,vi->vj", matrices[:, :3, :3], matrices[:, :3, 3])


def upright_turns(rotations: np.ndarray, up: np.ndarray | None = None) -> np.ndarray:
    """[V, 3, 3]: the quarter turn that stands each view up, since portraits may lie sideways.

    Without the world's [3] `up`, most of the views are taken to be upright.
    """
    down = rotations[:, 1].mean(axis=0)
    if up is not None and np.median(abs(rotations[:, 2] @ up)) < _STEEP:
        down = -up
    if np.linalg.norm(down) < 0.3:  # as from a drone that looks straight down, and flies to and fro
        down = rotations[0, 1]
    return _QUARTER_TURNS[(_QUARTER_TURNS[:, 1] @ rotations @ down).argmax(axis=1)]


def up_direction(cameras: Sequence[Camera], orientations: Sequence[int] | None = None) -> np.ndarray:
    """[3]. People tilt a camera up and down, but they keep its rows level.

    Without the photos' EXIF `orientations`, most of them are taken to be stored upright.
    """
    rotations, _ = poses_of(cameras)
    roughly = None
    if orientations is not None:
        tops = np.array([top_of(orientation) for orientation in orientations])
        rotations = _QUARTER_TURNS[(tops @ _QUARTER_TURNS[:, 1].T).argmin(axis=1)] @ rotations
        roughly = up_from_above(-rotations[:, 1], rotations[:, 2])
    if roughly is None:
        rotations = upright_turns(rotations) @ rotations
        roughly = -rotations[:, 1].mean(axis=0)
    rows = rotations[:, 0]
    up = np.linalg.solve(rows.T @ rows / len(rows) + 0.01 * np.eye(3), roughly)
    return up / np.linalg.norm(up)


def viewing_distance(points: np.ndarray, centres: np.ndarray) -> float:
    """How far the cameras at [V, 3] usually stand from the [P, 3] points."""
    offsets = points[:: len(points) // 500 + 1, None] - centres
    return float(np.median(np.linalg.norm(offsets, axis=2))) or 1.0


@dataclass(frozen=True)
class Layout:
    """The answers of the functions above, for one scene."""

    points: np.ndarray  # [P, 3], of the subject
    middle: np.ndarray  # [3], of the subject
    centres: np.ndarray  # [V, 3], of the cameras
    up: np.ndarray  # [3]
    distance: float

    @classmethod
    def of(cls, splats: Splats, views: Sequence[Camera], up: np.ndarray | None = None) -> "Layout":
        points, centres = subject_points(splats), poses_of(views)[1]
        distance = viewing_distance(points, centres)
        up = up_direction(views) if up is None else up / np.linalg.norm(up)
        return cls(points, np.median(points, axis=0), centres, up, distance)

    def size(self) -> float:
        """The radius, about `middle`, that holds the cameras and most of the subject."""
        subject, cameras = (np.linalg.norm(at - self.middle, axis=1) for at in (self.points, self.centres))
        return max(float(np.quantile(subject, 0.9)), float(np.quantile(cameras, 0.9)), self.distance)

    def elevations(self, means: torch.Tensor) -> torch.Tensor:
        """[G]: the sines of the angles at which the cameras see [G, 3] positions above the horizon."""
        away = means - means.new_tensor(self.centres.mean(axis=0))
        return torch.nn.functional.normalize(away) @ means.new_tensor(self.up)
