"""Eq. 6 of the CHROMA paper: corrected views, seen from the reference's camera, should look as it does."""

from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional

from ...kernels.rasterize.inputs import SH_DC, Splats
from ...kernels.rasterize.outputs import Rendering
from ...kernels.rasterize.render import rasterize
from ..feedforward.model import Network
from .features import Features
from .geometry import Views
from .unposed import render_with_network

SPREAD = 0.5  # a Gaussian's deviation, in pixels of its own view: the least that leaves no holes
OPACITY = 0.3  # one view then covers two thirds of a pixel, so those behind it get gradients too


@dataclass(frozen=True)
class RenderingLoss:
    features: Features
    device: torch.device  # the rasterizer's, which is the CPU where gsplat cannot run
    network: Network | None = None  # frozen. It finds the geometry, in place of the views' own

    def __call__(self, views: Views, reference: Tensor, corrected: Tensor) -> Tensor:
        """A scalar, from the first view's colours [S, S, 3] and the corrected others [N, S, S, 3]."""
        if self.network:
            rendering = render_with_network(
                self.network, torch.cat([reference[None], corrected]), self.device
            )
        else:
            rendering = render_others(views, corrected.to(self.device))
        target = _softened(reference)
        rgb, alpha = rendering.rgb.to(target), rendering.alpha.to(target)
        # What no other view sees is filled from the reference, and so costs nothing.
        picture = rgb + (1 - alpha[..., None]) * target
        return self.features.distance(picture[None], target[None])[0]


def render_others(views: Views, colours: Tensor) -> Rendering:
    """All views but the first, a Gaussian for each pixel of `colours` [N, S, S, 3], at the first's camera."""
    depth, intrinsics, poses = (
        tensor[1:].to(colours.device) for tensor in (views.depth, views.intrinsics, views.world_to_camera)
    )
    fx, fy, cx, cy = intrinsics.T[..., None, None]
    centres = torch.arange(depth.shape[1], device=depth.device) + 0.5
    seen = torch.stack([(centres - cx) / fx * depth, (centres[:, None] - cy) / fy * depth, depth], -1)
    means = (seen.flatten(1, 2) - poses[:, None, :3, 3]) @ poses[:, :3, :3]
    known = (depth > 0).flatten()
    sizes = (SPREAD * depth / (fx * fy).sqrt()).flatten()[known]
    count = len(sizes)
    splats = Splats(
        means=means.flatten(0, 1)[known],
        quats_wxyz=sizes.new_tensor([1, 0, 0, 0]).repeat(count, 1),
        log_scales=sizes.log()[:, None].repeat(1, 3),
        opacity_logits=torch.full_like(sizes, OPACITY).logit(),
        sh_dc=(colours.reshape(-1, 3)[known] - 0.5) / SH_DC,
        sh_rest=sizes.new_zeros(count, 0, 3),
    )
    return rasterize(splats, views.camera(0))


def _softened(image: Tensor) -> Tensor:
    """[S, S, 3], blurred as much as splatting blurs. Against a sharp target, more contrast would pay."""
    padded = functional.pad(image.permute(2, 0, 1), (1, 1, 1, 1), mode="replicate")
    return functional.avg_pool2d(functional.avg_pool2d(padded, 2, stride=1), 2, stride=1).permute(1, 2, 0)
