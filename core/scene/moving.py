"""Putting a scene into another frame, so that it looks the same from cameras that move with it."""

from dataclasses import dataclass, field, replace

import numpy as np
import torch
from scipy.spatial.transform import Rotation

from ...kernels.rasterize.inputs import Camera, Splats
from ...kernels.rasterize.twin import harmonics
from .layout import Layout

_ANTICLOCKWISE = torch.tensor([[0.0, 1, 0, 0], [-1, 0, 0, 0], [0, 0, 1, 0], [0, 0, 0, 1]])


@dataclass(frozen=True)
class Move:
    """A position `p` becomes `scale * rotation @ (p - origin)`."""

    origin: np.ndarray = field(default_factory=lambda: np.zeros(3))
    rotation: np.ndarray = field(default_factory=lambda: np.eye(3))
    scale: float = 1.0

    @classmethod
    def ending_in(cls, rotation: np.ndarray, scale: float, shift: np.ndarray) -> "Move":
        """That takes `p` to `scale * rotation @ p + shift`."""
        return cls(-shift @ rotation / scale, rotation, scale)

    @classmethod
    def upright(cls, layout: Layout, view: Camera) -> "Move":
        """To the subject at the origin and -y up, with `view` looking along z."""
        _, down, forward = view.world_to_camera[:3, :3].double().numpy()
        # A camera that looks straight down has no heading but its picture's top.
        heading = forward if abs(forward @ layout.up) < 0.95 else np.sign(forward @ layout.up) * down
        right = np.cross(heading, layout.up)
        right /= np.linalg.norm(right)
        return cls(layout.middle, np.array([right, -layout.up, np.cross(layout.up, right)]))

    def points(self, positions: np.ndarray) -> np.ndarray:
        """[..., 3]."""
        return self.scale * (positions - self.origin) @ self.rotation.T

    def camera(self, camera: Camera) -> Camera:
        pose = np.eye(4)
        pose[:3, :3] = camera.world_to_camera[:3, :3].numpy() @ self.rotation.T
        pose[:3, 3] = -pose[:3, :3] @ self.points(camera.centre().numpy())
        return replace(camera, world_to_camera=torch.from_numpy(pose).float())

    def splats(self, splats: Splats) -> Splats:
        splats = splats.map(torch.Tensor.cpu)
        means = torch.from_numpy(self.points(splats.means.numpy())).float()
        splats = replace(splats, means=means, log_scales=splats.log_scales + float(np.log(self.scale)))
        if np.array_equal(self.rotation, np.eye(3)):
            return splats
        w, x, y, z = Rotation.from_matrix(self.rotation).as_quat()[[3, 0, 1, 2]]
        product = torch.tensor([[w, -x, -y, -z], [x, w, -z, y], [y, z, w, -x], [z, -y, x, w]]).float()
        count = splats.sh_rest.shape[1]
        return replace(
            splats,
            quats_wxyz=splats.quats_wxyz @ product.T,
            sh_rest=_harmonic_turn(self.rotation)[:count, :count] @ splats.sh_rest,
        )


def turned(camera: Camera, quarters: int) -> Camera:
    """The camera of the picture that `np.rot90` turns by so many quarters, anticlockwise."""
    for _ in range(quarters % 4):
        pose = _ANTICLOCKWISE.to(camera.world_to_camera) @ camera.world_to_camera
        cx, cy = camera.cy, camera.width - camera.cx
        camera = Camera(pose, camera.fy, camera.fx, cx, cy, camera.height, camera.width)
    return camera


def drawn_in(splats: Splats, centre: np.ndarray, radius: float) -> Splats:
    """With nothing further than twice `radius` from the [3] `centre`, and the same picture from there.

    What lies beyond `radius` comes closer and shrinks, and keeps its order in depth.
    """
    offsets = splats.means.double() - torch.from_numpy(centre)
    nearness = (radius / offsets.norm(dim=1, keepdim=True)).clamp(max=1)
    shrinking = nearness * (2 - nearness)
    means = (torch.from_numpy(centre) + shrinking * offsets).float()
    log_scales = (splats.log_scales + shrinking.log().float()).clamp(max=float(np.log(radius)))
    return replace(splats, means=means, log_scales=log_scales)


def _harmonic_turn(rotation: np.ndarray) -> torch.Tensor:
    """[15, 15]. A turn mixes the harmonics of each degree linearly, so a few directions fix it exactly."""
    directions = torch.randn(64, 3, dtype=torch.float64, generator=torch.Generator().manual_seed(0))
    directions = torch.nn.functional.normalize(directions)
    turned = directions @ torch.from_numpy(rotation).double().T
    return torch.linalg.lstsq(harmonics(turned), harmonics(directions)).solution.float()
