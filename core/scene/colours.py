"""The Gaussians' colours, without their view-dependent part."""

from dataclasses import replace

import numpy as np
from torch import Tensor

from ...kernels.rasterize.inputs import SH_DC, Splats
from ..colour import LUMA_64


def base_colours(splats: Splats) -> Tensor:
    """[G, 3]."""
    return SH_DC * splats.sh_dc + 0.5


def colour_bytes(splats: Splats) -> np.ndarray:
    """[G, 3] uint8, of Gaussians on the CPU."""
    return to_bytes(255 * base_colours(splats))


def to_bytes(values: Tensor) -> np.ndarray:
    return values.round().clamp(0, 255).byte().numpy()


def with_colours(splats: Splats, colours: Tensor) -> Splats:
    return replace(splats, sh_dc=(colours - 0.5) / SH_DC)


def luma_of(colours: Tensor) -> Tensor:
    return colours @ colours.new_tensor(LUMA_64)
