"""Looks: changes to the Gaussians' colours, so that every one can be baked into a PLY.

Each Gaussian has K features, which say how it takes the light: in sun or shade, sky or stone. A look is a
[4 + K, 3] matrix. It adds `[r, g, b, 1, *features] @ look` to the base colour, so all zeros changes nothing.
Rendering is linear in the colours, and so it is linear in the look.
"""

from dataclasses import replace

import torch

from ...kernels.rasterize.inputs import SH_DC, Splats
from ...kernels.training.mixing import mix_colours


def with_look(splats: Splats, features: torch.Tensor | None, look: torch.Tensor) -> Splats:
    """`features` is [G, K], or None for K = 0."""
    linear = look[:3] + torch.eye(3, device=look.device)
    offset = look[3:4] + 0.5 * look[:3].sum(dim=0)  # a base colour is SH_DC * sh_dc + 0.5
    sh_dc = mix_colours(splats.sh_dc, features, torch.cat([linear, offset / SH_DC, look[4:] / SH_DC]))
    if not splats.sh_rest.numel():
        return replace(splats, sh_dc=sh_dc)
    sh_rest = mix_colours(splats.sh_rest, None, torch.cat([linear, torch.zeros_like(offset)]))
    return replace(splats, sh_dc=sh_dc, sh_rest=sh_rest)
