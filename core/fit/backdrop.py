"""The sky and far background: a dome of Gaussians around the scene, of which only the colours are learned."""

from collections.abc import Mapping
from dataclasses import replace
from functools import lru_cache

import numpy as np
import torch
from torch import Tensor

from ...kernels.rasterize.inputs import SH_DC, Camera, Splats
from ...kernels.rasterize.render import Usage, rasterize
from ..scene.looks import with_look
from .seeding import DomeSeeds
from .sky import Dome
from .table import Table

COLOUR_RATE, FEATURE_RATE = 2e-2, 3e-2
_PIXELS_PER_DEVIATION = 3  # the dome is smooth, so it is drawn this small and then enlarged


class Backdrop:
    def __init__(self, dome: Dome, seeds: DomeSeeds, feature_count: int, device: torch.device) -> None:
        self._dome, self._seeds = dome, seeds
        count, (x, y, z) = len(seeds.directions), seeds.directions.T
        self._splats = Splats(
            means=torch.from_numpy(dome.centre + dome.radius * seeds.directions),
            quats_wxyz=torch.from_numpy(np.c_[1 + z, -y, x, 0 * z]),  # turns z to face outwards
            log_scales=(dome.deviation(count) * torch.tensor([1, 1, 0.01])).log().repeat(count, 1),
            opacity_logits=torch.full((count,), 6),
            sh_dc=torch.from_numpy((self._continued(seeds.colours) - 0.5) / SH_DC),
            sh_rest=torch.zeros(count, 0, 3),
        ).map(lambda rows: rows.to(device, torch.float32))
        features = torch.zeros(count, feature_count, device=device)
        self._table = Table({"sh_dc": self._splats.sh_dc.clone(), "features": features})
        self._usage = Usage()

    def __len__(self) -> int:
        return len(self._splats)

    def picture(self, camera: Camera, look: Tensor) -> Tensor:
        """[h, w, 3]. The look may be cut short, to leave the features out."""
        splats = replace(self._splats, sh_dc=self._table["sh_dc"])
        splats = with_look(splats, self._table["features"][:, : len(look) - 4], look)
        deviation = camera.fx * self._dome.deviation(len(self)) / self._dome.radius
        width, height = (
            min(side, int(side * _PIXELS_PER_DEVIATION / deviation) + 2) for side in (camera.width, camera.height)
        )
        small = replace(camera, world_to_camera=camera.world_to_camera.detach()).resized(width, height)
        rgb = rasterize(splats, small, usage=self._usage).rgb
        wide = _enlarging(width, camera.width, rgb.device) @ rgb
        return (_enlarging(height, camera.height, rgb.device) @ wide.flatten(1)).unflatten(1, (-1, 3))

    def descend(self, step: int, ease: float) -> None:
        """Spend the gradients of the last picture."""
        self._table.descend("sh_dc", COLOUR_RATE * ease, self._usage.visible, step)
        self._table.descend("features", FEATURE_RATE * ease, self._usage.visible, step)

    def completed(self) -> tuple[Splats, Tensor]:
        """The splats and their features, on the CPU."""
        learned = torch.cat([self._table["sh_dc"], self._table["features"]], dim=1).detach().cpu().numpy()
        sh_dc, features = torch.from_numpy(self._continued(learned)).tensor_split([3], dim=1)
        return replace(self._splats.map(Tensor.cpu), sh_dc=sh_dc), features

    def state(self) -> dict[str, Tensor]:
        return self._table.state("backdrop")

    def restore(self, state: Mapping[str, Tensor]) -> None:
        self._table.restore(state, "backdrop")

    def _continued(self, values: np.ndarray) -> np.ndarray:
        """[D, C] values, continued smoothly into the directions that no view saw, but not across the horizon."""
        directions, values = self._seeds.directions, values.copy()
        for part in (self._seeds.sky, ~self._seeds.sky):
            known, unknown = part & self._seeds.seen, part & ~self._seeds.seen
            if known.any():
                weights = (1 - directions[unknown] @ directions[known].T + 1e-3) ** -2
                values[unknown] = weights @ values[known] / weights.sum(axis=1, keepdims=True)
        return values


@lru_cache(maxsize=1024)
def _enlarging(before: int, after: int, device: torch.device) -> Tensor:
    """[after, before]: linear interpolation as a matrix, whose gradient is far quicker than `interpolate`'s."""
    eye = torch.eye(before, device=device)
    return torch.nn.functional.interpolate(eye[None], after, mode="linear")[0].T.contiguous()
