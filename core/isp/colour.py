"""Colour arithmetic on batches of planes, [N, 3, h, w]."""

import torch
from torch import Tensor

from ..colour import LUMINANCE


def power(base: Tensor, exponent: Tensor | float) -> Tensor:
    """For bases in 0..1. On a CPU this is faster than `torch.pow`."""
    return (base.clamp(min=1e-12).log() * exponent).exp()


def to_linear(encoded: Tensor) -> Tensor:
    """The sRGB curve, undone."""
    return torch.where(encoded > 0.04045, power((encoded + 0.055) / 1.055, 2.4), encoded / 12.92)


def to_encoded(linear: Tensor) -> Tensor:
    return torch.where(linear > 0.0031308, 1.055 * power(linear, 1 / 2.4) - 0.055, linear * 12.92)


def mix(matrices: Tensor, planes: Tensor) -> Tensor:
    """Multiply each pixel by [C, 3] or [N, C, 3] matrices: [N, C, h, w]."""
    batched = matrices.to(planes).expand(len(planes), -1, -1)
    return torch.bmm(batched, planes.flatten(2)).unflatten(2, planes.shape[2:])


def log_luminance(linear: Tensor) -> Tensor:
    """[N, 1, h, w] in stops, levelling off in the deepest shadows."""
    return (mix(torch.tensor(LUMINANCE[None]), linear) + 0.01).log2()
