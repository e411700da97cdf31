"""The effects that vary across the frame: vignetting, uneven light and local tone mapping.

They are smooth, so each is worked out on a small map of the whole frame and then enlarged. That is
cheap, gives one look at every resolution, and lets a large photo be processed a band at a time.
"""

from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional

from .colour import log_luminance, to_linear
from .parameters import IspParameters

MAP_SIDE = 32
EDGE_STOPS = 1.0  # local tone mapping treats larger steps as edges, and draws no halo around them


@dataclass(frozen=True)
class Shading:
    light: Tensor  # [N, 3, MAP_SIDE, MAP_SIDE] stops gained on the way to the sensor
    local_tone: Tensor  # [N, 2, MAP_SIDE, MAP_SIDE] (a, b): a pixel gains a * its log luminance + b stops
    height: int  # of the photos, in pixels
    width: int

    @classmethod
    def plan(cls, overview: Tensor, parameters: IspParameters, height: int, width: int) -> "Shading":
        """`overview` is [N, 3, MAP_SIDE, MAP_SIDE]: the photos, area-averaged."""
        size = (MAP_SIDE, MAP_SIDE)
        uneven = functional.interpolate(parameters.light, size, mode="bicubic", align_corners=True)
        squares = torch.linspace(-1, 1, MAP_SIDE).square()
        radius_squared = (squares[:, None] * height**2 + squares * width**2) / (height**2 + width**2)
        light = uneven - parameters.vignetting.view(-1, 1, 1, 1) * radius_squared
        strength = parameters.local_tone.view(-1, 1, 1, 1).to(overview)
        return cls(light.to(overview), -strength * _large_scale_contrast(overview), height, width)

    def enlarge(self, maps: Tensor, rows: range) -> Tensor:
        """Bilinear samples of `maps` at the given rows of pixels: [N, C, rows, width]."""
        down = _tent_weights(rows, self.height, maps)
        return down @ maps @ _tent_weights(range(self.width), self.width, maps).T


def _large_scale_contrast(overview: Tensor) -> Tensor:
    """A guided filter's (a, b): a * log luminance + b is its smooth part, less the photo's mean."""

    def blur(maps: Tensor) -> Tensor:
        return functional.avg_pool2d(maps, 7, stride=1, padding=3, count_include_pad=False)

    stops = log_luminance(to_linear(overview))
    mean = blur(stops)
    variance = (blur(stops.square()) - mean.square()).clamp(min=0)
    slope = variance / (variance + EDGE_STOPS**2)
    return blur(torch.cat([slope, (1 - slope) * mean - stops.mean((2, 3), keepdim=True)], 1))


def _tent_weights(pixels: range, length: int, like: Tensor) -> Tensor:
    """[pixels, MAP_SIDE], with the map's first and last points on the frame's edges."""
    positions = (torch.arange(pixels.start, pixels.stop, device=like.device) + 0.5) * (
        (MAP_SIDE - 1) / length
    )
    distances = positions[:, None] - torch.arange(MAP_SIDE, device=like.device)
    return (1 - distances.abs()).clamp(min=0).to(like.dtype)
