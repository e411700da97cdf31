"""Looks: changes to the Gaussians' colours, so that every one can be baked into a PLY.

Each Gaussian has K features, which say how it takes the light: in sun or shade, sky or stone. A look is a
[4 + K, 3] matrix. It adds `[r, g, b, 1, *features] @ look` to the base colour, so all zeros changes nothing.
Rendering is linear in the colours, and so it is linear in the look.
"""

from dataclasses import replace

import torch

from ...kernels.rasterize.inputs import SH_DC, Splats


def with_look(splats: Splats, features: torch.Tensor, look: torch.Tensor) -> Splats:
    """`features` is [G, K]."""
    change = (SH_DC * splats.sh_dc + 0.5) @ look[:3] + look[3] + features @ look[4:]
    return replace(
        splats, sh_dc=splats.sh_dc + change / SH_DC, sh_rest=splats.sh_rest + splats.sh_rest @ look[:3]
    )
