"""What the rendering loss must know of a real capture, whoever works it out.

It is recorded (recorded.py), fitted once (fitted.py), or found by a network in each step (unposed.py).
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol

from torch import Tensor

from ...kernels.rasterize.inputs import Camera


@dataclass(frozen=True)
class Views:
    """V undistorted photos in their own colours, squeezed to the network's square."""

    rgb: Tensor  # [V, S, S, 3] uint8
    depth: Tensor  # [V, S, S] float32: z in the camera's frame, or 0 where it is unknown
    world_to_camera: Tensor  # [V, 4, 4] float32
    intrinsics: Tensor  # [V, 4] float32: fx, fy, cx, cy, in pixels of the square

    def camera(self, view: int) -> Camera:
        fx, fy, cx, cy = self.intrinsics[view].tolist()
        side = self.depth.shape[1]
        return Camera(self.world_to_camera[view], fx, fy, cx, cy, side, side)


class Geometry(Protocol):
    """One scene's. It travels to the loading processes, so it holds little and reads on demand."""

    def __len__(self) -> int:
        """How many views there are, in the order of their capture."""

    def views(self, indices: Sequence[int]) -> Views:
        """Raises InputError if one of them cannot be read."""
