"""The camera head's nine numbers, and the points that depths and cameras give.

A pose is the translation (3) and the quaternion (x, y, z, w; of any length) of `world_to_camera`, then the
vertical and the horizontal field of view in radians. V is a number of views.
"""

from dataclasses import dataclass

import torch
from scipy.spatial.transform import Rotation
from torch import Tensor
from torch.nn import functional

from ...kernels.rasterize.inputs import Camera

TANGENT_FLOOR = 0.001  # AnySplat's: a field of view of 0 still has a focal length
MAX_FIELD_OF_VIEW = 3.0  # radians; from pi on, the focal length would be negative


@dataclass(frozen=True)
class Rig:
    """V pinhole cameras of one size."""

    world_to_camera: Tensor  # [V, 4, 4]
    intrinsics: Tensor  # [V, 4]: fx, fy, cx, cy
    width: int
    height: int

    @classmethod
    def from_poses(cls, poses: Tensor, width: int, height: int) -> "Rig":
        """From [V, 9]. The rasterizer has no gradient for focal lengths, so they pass none on to points."""
        upper = torch.cat([rotations(poses[:, 3:7]), poses[:, :3, None]], 2)
        matrices = torch.cat([upper, poses.new_tensor([0, 0, 0, 1]).expand(len(poses), 1, 4)], 1)
        centre = poses.new_tensor([width / 2, height / 2]).expand(len(poses), 2)
        angles = poses.detach()[:, [8, 7]].clamp(max=MAX_FIELD_OF_VIEW)
        focals = centre / ((angles / 2).tan() + TANGENT_FLOOR)
        return cls(matrices, torch.cat([focals, centre], 1), width, height)

    def poses(self) -> Tensor:
        """[V, 9], with w >= 0. A pose cannot say where the principal point is."""
        matrices = self.world_to_camera
        quats = Rotation.from_matrix(matrices[:, :3, :3].cpu().numpy()).as_quat(canonical=True)
        tangents = matrices.new_tensor([self.height, self.width]) / 2 / self.intrinsics[:, [1, 0]]
        angles = 2 * (tangents - TANGENT_FLOOR).atan()
        return torch.cat([matrices[:, :3, 3], matrices.new_tensor(quats), angles], 1)

    def cameras(self) -> list[Camera]:
        return [
            Camera(matrix, fx, fy, cx, cy, self.width, self.height)
            for matrix, (fx, fy, cx, cy) in zip(self.world_to_camera, self.intrinsics.tolist(), strict=True)
        ]

    def points(self, depth: Tensor) -> Tensor:
        """[V, h, w, 3] in the world, from z [V, h, w].

        Pixels count from 0 and not from 0.5, as they did when the checkpoints were trained.
        """
        fx, fy, cx, cy = self.intrinsics.T[..., None, None]
        x, y = torch.arange(self.width, device=depth.device), torch.arange(self.height, device=depth.device)
        seen = torch.stack([(x - cx) / fx * depth, (y[:, None] - cy) / fy * depth, depth], -1)
        rotation, translation = self.world_to_camera[:, :3, :3], self.world_to_camera[:, None, :3, 3]
        return ((seen.flatten(1, 2) - translation) @ rotation).view_as(seen)


def rotations(quats_xyzw: Tensor) -> Tensor:
    """[N, 4] to [N, 3, 3]."""
    axis, w = functional.normalize(quats_xyzw, dim=1).split([3, 1], 1)
    identity = torch.eye(3).to(axis)
    skew = torch.linalg.cross(identity[None], axis[:, None])
    return identity + 2 * w[..., None] * skew + 2 * skew @ skew
