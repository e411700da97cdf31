"""Eq. 6 as in the CHROMA paper: a frozen feed-forward network finds the geometry in the corrected frames."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from ...kernels.rasterize.outputs import Rendering
from ...kernels.rasterize.render import rasterize
from ..feedforward.model import Network
from ..feedforward.pictures import picture_of
from ..photos.thumbnail import read_thumbnail
from .geometry import Views
from .sampling import SOURCE_SIDES
from .scenes import Scene


@dataclass(frozen=True)
class UnposedGeometry:
    """A capture with no known geometry. Its views are upright and square, as the network expects."""

    scene: Scene
    side: int

    def __len__(self) -> int:
        return len(self.scene.photos)

    def views(self, indices: Sequence[int]) -> Views:
        count, side = len(indices), self.side
        return Views(
            rgb=torch.from_numpy(np.stack([self._square(self.scene.photos[index]) for index in indices])),
            depth=torch.zeros(count, side, side),
            world_to_camera=torch.eye(4).repeat(count, 1, 1),
            intrinsics=torch.tensor([side, side, side / 2, side / 2]).repeat(count, 1),
        )

    def _square(self, name: str) -> np.ndarray:
        photo = read_thumbnail(self.scene.folder / name, SOURCE_SIDES * self.side)
        return picture_of(photo, self.side).rgb


def render_with_network(network: Network, frames: Tensor, device: torch.device) -> Rendering:
    """The Gaussians of all `frames` [1 + N, S, S, 3] but the first, at the first's camera, drawn on `device`.

    Gradients reach the frames through the Gaussians' colours, shapes and places, and through the cameras.
    """
    prediction = network(_resized(frames.clamp(0, 1), network.sizes.side)[None])
    rig = prediction.rig()
    splats = network.splats(prediction, rig, views=slice(1, None)).map(lambda tensor: tensor.to(device))
    drawn = rasterize(splats, rig.cameras()[0])  # at the size that the splats were made for
    layers = torch.cat([drawn.rgb, drawn.alpha[..., None], drawn.depth[..., None]], 2)
    small = _resized(layers[None], frames.shape[1])[0]
    return Rendering(small[..., :3], small[..., 3], small[..., 4])


def _resized(squares: Tensor, side: int) -> Tensor:  # [N, s, s, channels]
    planes = functional.interpolate(
        squares.permute(0, 3, 1, 2), (side, side), mode="bilinear", antialias=True
    )
    return planes.permute(0, 2, 3, 1)
