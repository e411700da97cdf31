"""Equations 4 and 5 of the CHROMA paper. Their sums are taken as means, so a weight suits any size."""

import torch
from torch import Tensor

from ...kernels.slicing.autograd import slice_grid
from ..network.architecture import CONFIDENCE_BETA

MAX_PSNR = 50.0  # dB, about what 8 bits hold: an untouched frame must not swamp a mean


def slice_frames(grids: Tensor, frames: Tensor) -> Tensor:
    """[B, N, 12 or 1, D, H, W] at [B, N, S, S, 3] gives [B, N, S, S, 3 or 1]."""
    return slice_grid(grids.flatten(0, 1), frames.flatten(0, 1)).unflatten(0, frames.shape[:2])


def confidence_loss(corrected: Tensor, targets: Tensor, confidence: Tensor) -> Tensor:
    """Eq. 4 for each scene, [B], from [B, N, S, S, 3] colours and [B, N, S, S, 1] positive confidences."""
    error = (corrected - targets).abs().mean(-1, keepdim=True)
    return (confidence * error - CONFIDENCE_BETA * confidence.log()).flatten(1).mean(1)


def total_variation(grids: Tensor) -> Tensor:
    """Eq. 5 for each scene, [B], from [B, N, 12, D, H, W]."""
    steps = [grids.diff(dim=axis) for axis in (3, 4, 5) if grids.shape[axis] > 1]
    return sum((step.square().flatten(1).mean(1) for step in steps), grids.new_zeros(len(grids)))


def psnr(frames: Tensor, targets: Tensor) -> Tensor:
    """[B, N] in dB, from [B, N, S, S, 3]."""
    squared = (frames.clamp(0, 1) - targets).square().flatten(2).mean(2)
    return (-10 * torch.log10(squared)).clamp(max=MAX_PSNR)
