"""What the rasterizer gives back."""

from dataclasses import dataclass, field

import torch


@dataclass(frozen=True)
class Rendering:
    rgb: torch.Tensor  # [h, w, 3], over black
    alpha: torch.Tensor  # [h, w]
    depth: torch.Tensor  # [h, w], the sum of blending weight times camera z; divide by alpha for a distance


@dataclass
class Usage:
    """How one view used each Gaussian. Empty until the backward pass fills it."""

    # [G] bool: blended into some pixel, so neither outside the view nor wholly hidden
    visible: torch.Tensor = field(default_factory=lambda: torch.empty(0, dtype=torch.bool))
    # [G]: the length of the 2D mean's gradient, in pixels, with each pixel's share made positive
    screen_gradient: torch.Tensor = field(default_factory=lambda: torch.empty(0))
    # [G]: the sum of blending weights over pixels
    coverage: torch.Tensor = field(default_factory=lambda: torch.empty(0))
