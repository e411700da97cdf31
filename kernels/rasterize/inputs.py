"""What the rasterizer draws, and from where."""

from collections.abc import Callable
from dataclasses import dataclass, fields, replace

import torch

SH_DC = 0.28209479177387814  # the constant harmonic: colour = SH_DC * sh_dc + 0.5


@dataclass(frozen=True)
class Splats:
    """G Gaussians, float32, encoded as a standard PLY holds them."""

    means: torch.Tensor  # [G, 3]
    quats_wxyz: torch.Tensor  # [G, 4], of any length
    log_scales: torch.Tensor  # [G, 3]
    opacity_logits: torch.Tensor  # [G]
    sh_dc: torch.Tensor  # [G, 3]
    sh_rest: torch.Tensor  # [G, 0 | 3 | 8 | 15, 3], for degree 0 to 3

    def __len__(self) -> int:
        return len(self.means)

    def map(self, change: Callable[[torch.Tensor], torch.Tensor]) -> "Splats":
        return Splats(*(change(getattr(self, field.name)) for field in fields(self)))

    def joined(self, others: "Splats") -> "Splats":
        """Both must have harmonics of one degree."""
        return Splats(*map(torch.cat, zip(vars(self).values(), vars(others).values(), strict=True)))


@dataclass(frozen=True)
class Camera:
    """A pinhole camera as in COLMAP: x right, y down, z forward, pixel centres at +0.5."""

    world_to_camera: torch.Tensor  # [4, 4] float32
    fx: float
    fy: float
    cx: float
    cy: float
    width: int
    height: int

    def centre(self) -> torch.Tensor:
        """[3], in the world."""
        return -self.world_to_camera[:3, :3].T @ self.world_to_camera[:3, 3]

    def resized(self, width: int, height: int) -> "Camera":
        x, y = width / self.width, height / self.height
        return replace(
            self, fx=self.fx * x, fy=self.fy * y, cx=self.cx * x, cy=self.cy * y, width=width, height=height
        )
