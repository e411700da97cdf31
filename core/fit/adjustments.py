"""What is learned for each view: its look, and a small correction of its pose."""

from collections.abc import Mapping
from dataclasses import replace

import torch
from torch import Tensor

from ...kernels.rasterize.inputs import Camera
from .schedule import between
from .settings import feature_count
from .table import Table

LOOK_RATES, POSE_RATES = (4e-3, 8e-4), (1e-4, 2e-5)  # Adam's, at the first step and the last
_FEATURE_SPREAD = 0.05


class Adjustments:
    def __init__(
        self, count: int, reference: int | None, distance: float, device: torch.device, seed: int
    ) -> None:
        self._reference, self._distance = reference, distance
        looks = torch.zeros(count, 4 + feature_count(count), 3)
        # Features start at zero, so these must not, or neither would ever have a gradient.
        random = torch.Generator().manual_seed(seed)
        noise = torch.randn(count, feature_count(count), 4, generator=random)
        noise = _FEATURE_SPREAD * (noise[..., :1] + 0.3 * noise[..., 1:])  # brightness, and some hue
        looks[:, 4:] = noise - noise.mean(dim=0)
        if reference is not None:
            looks[reference] = 0
        self._table = Table({"looks": looks.to(device), "nudges": torch.zeros(count, 6, device=device)})
        self._visits = torch.zeros(count, dtype=torch.int64)

    @property
    def looks(self) -> Tensor:
        """[V, 4 + K, 3]"""
        return self._table["looks"]

    def visits(self, view: int) -> int:
        return int(self._visits[view])

    def corrected(self, camera: Camera, view: int) -> Camera:
        """A nudge is half a rotation vector, and a shift in viewing distances, both in the camera's frame."""
        turn, shift = self._table["nudges"][view].split(3)
        eye = torch.eye(3, device=turn.device)
        skew = torch.linalg.cross(eye, turn.expand(3, 3))
        rotation = eye + 2 * (skew + skew @ skew) / (1 + turn @ turn)  # Cayley's
        pose = camera.world_to_camera.to(turn.device)
        moved = torch.cat([rotation, self._distance * shift[:, None]], dim=1) @ pose
        return replace(camera, world_to_camera=torch.cat([moved, pose[3:]]))

    def descend(self, view: int, progress: float) -> None:
        self._visits[view] += 1
        row = torch.arange(len(self._visits), device=self.looks.device) == view
        visit, is_fixed = self.visits(view), view == self._reference
        self._table.descend("looks", 0 if is_fixed else between(LOOK_RATES, progress), row, visit)
        self._table.descend("nudges", between(POSE_RATES, progress), row, visit)
        with torch.no_grad():
            if (
                self._reference is None
            ):  # then the scene has the views' mean look, which is the harmonized one
                self.looks.sub_(self.looks.mean(dim=0))

    def state(self) -> dict[str, Tensor]:
        return self._table.state("views") | {"visits": self._visits}

    def restore(self, state: Mapping[str, Tensor]) -> None:
        self._table.restore(state, "views")
        self._visits = state["visits"].clone()
