"""A bilateral grid for each view, learned during the fit: how splat trainers absorb a camera's changes."""

from collections.abc import Mapping
from dataclasses import replace

import torch
from torch import Tensor

from ...kernels.rasterize.outputs import Rendering
from ...kernels.slicing.autograd import slice_grid
from .schedule import between
from .table import Table

SHAPE, SMOOTHNESS = (8, 16, 16), 10.0  # as in gsplat
RATES = (1e-2, 2e-3)  # higher than gsplat's, as a view has tens of turns here and not hundreds
_LEAST_ALPHA = 0.05


class Grading:
    """These grids map a render to its photo, and are dropped when the fit ends."""

    def __init__(self, count: int, device: torch.device) -> None:
        identity = torch.eye(3, 4, device=device).reshape(12, 1, 1, 1)
        self._table = Table({"grids": identity.repeat(count, 1, *SHAPE)})

    def applied(self, rendering: Rendering, view: int) -> Rendering:
        """Only the Gaussians are graded: what shows through them is the view's own sky already."""
        alpha = rendering.alpha.detach().clamp(min=_LEAST_ALPHA)[..., None]
        graded = slice_grid(self._table["grids"][view, None], (rendering.rgb / alpha)[None])[0]
        return replace(rendering, rgb=alpha * graded)

    def roughness(self, view: int) -> Tensor:
        grid = self._table["grids"][view]
        return SMOOTHNESS * torch.stack([grid.diff(dim=axis).square().mean() for axis in (1, 2, 3)]).sum()

    def descend(self, view: int, turn: int, progress: float) -> None:
        """`turn` counts this view's steps, from 1."""
        row = torch.arange(len(self._table), device=self._table["grids"].device) == view
        self._table.descend("grids", between(RATES, progress), row, turn)

    def state(self) -> dict[str, Tensor]:
        return self._table.state("grading")

    def restore(self, state: Mapping[str, Tensor]) -> None:
        self._table.restore(state, "grading")
