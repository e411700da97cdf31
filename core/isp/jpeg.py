"""What baseline JPEG with 4:2:0 chroma does to pixels, on tensors: only the steps that lose something."""

import math

import torch
from torch import Tensor
from torch.nn import functional

from .colour import mix

MACROBLOCK = 16

RGB_TO_YCC = torch.tensor([[0.299, 0.587, 0.114], [-0.168736, -0.331264, 0.5], [0.5, -0.418688, -0.081312]])
YCC_TO_RGB = RGB_TO_YCC.inverse()

# The standard's example tables, which nearly every encoder scales by quality.
LUMA_STEPS = torch.tensor(
    [
        [16, 11, 10, 16, 24, 40, 51, 61],
        [12, 12, 14, 19, 26, 58, 60, 55],
        [14, 13, 16, 24, 40, 57, 69, 56],
        [14, 17, 22, 29, 51, 87, 80, 62],
        [18, 22, 37, 56, 68, 109, 103, 77],
        [24, 35, 55, 64, 81, 104, 113, 92],
        [49, 64, 78, 87, 103, 121, 120, 101],
        [72, 92, 95, 98, 112, 100, 103, 99],
    ]
)
CHROMA_STEPS = functional.pad(
    torch.tensor([[17, 18, 24, 47], [18, 21, 26, 66], [24, 26, 56, 99], [47, 66, 99, 99]]),
    (0, 4, 0, 4),
    value=99,
)

_COSINES = torch.cos(torch.outer(torch.arange(8), torch.arange(8) + 0.5) * (math.pi / 8))
_BASIS = functional.normalize(_COSINES, dim=1)
DCT = torch.kron(_BASIS, _BASIS)  # [64, 64], orthonormal, on flattened blocks


def compress(planes: Tensor, quality: Tensor) -> Tensor:
    """[N, 3, h, w] in 0..1 after a round trip at each photo's quality, [N] in 1..100."""
    height, width = planes.shape[2:]
    padded = functional.pad(planes, (0, -width % MACROBLOCK, 0, -height % MACROBLOCK), mode="replicate")
    ycc = mix(255 * RGB_TO_YCC, padded)
    luma = _quantize(ycc[:, :1] - 128, quantization_steps(LUMA_STEPS, quality)) + 128
    chroma = _quantize(functional.avg_pool2d(ycc[:, 1:], 2), quantization_steps(CHROMA_STEPS, quality))
    restored = mix(YCC_TO_RGB / 255, torch.cat([luma, functional.interpolate(chroma, scale_factor=2)], 1))
    return restored[:, :, :height, :width].clamp(0, 1)


def quantization_steps(table: Tensor, quality: Tensor) -> Tensor:
    """[N, 64]: an [8, 8] table, scaled as libjpeg scales it."""
    percent = torch.where(quality < 50, 5000 // quality, 200 - 2 * quality)
    return ((table.flatten() * percent[:, None] + 50) // 100).clamp(1, 255)


def _quantize(planes: Tensor, steps: Tensor) -> Tensor:
    count, channels, height, width = planes.shape
    blocks = planes.reshape(count, channels * height // 8, 8, width // 8, 8).transpose(2, 3)
    dct, steps = DCT.to(planes), steps[:, None].to(planes)
    levels = (blocks.reshape(count, -1, 64) @ dct.T / steps).round()
    return ((levels * steps) @ dct).view(blocks.shape).transpose(2, 3).reshape(planes.shape)
