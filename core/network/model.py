"""The network as a torch module: for training, and for predicting on a GPU."""

from contextlib import nullcontext
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from .architecture import Architecture
from .layers import NORM_EPSILON, Layers
from .transformer import Prediction, forward, weight_shapes

__all__ = ["Harmonizer", "Prediction"]


class Harmonizer(nn.Module):
    """Untrained, it predicts the identity with a confidence of 1."""

    def __init__(self, architecture: Architecture) -> None:
        super().__init__()
        self.architecture = architecture
        for name, shape in weight_shapes(architecture).items():
            self.register_parameter(name, nn.Parameter(_initial(name, shape)))

    def forward(self, frames: Tensor, reference: Tensor, *, guarded: bool = False) -> Prediction:
        """Frames are [B, N, 3, S, S] and the reference [B, 3, S, S], in 0..1."""
        layers = _TorchLayers(dict(self.named_parameters()))
        # Normal equations do not survive half precision.
        with torch.autocast(frames.device.type, enabled=False) if self.architecture.fits else nullcontext():
            return forward(layers, self.architecture, frames.float(), reference.float(), guarded=guarded)


def _initial(name: str, shape: tuple[int, ...]) -> Tensor:
    if name.endswith("/gain"):
        return torch.ones(shape)
    if name.endswith(("/bias", "/opening", "head/out/weight")):
        return torch.zeros(shape)
    return torch.randn(shape) * (0.5 * shape[1] ** -0.5 if name.endswith("/weight") else 0.1)


class _TorchLayers(Layers):
    xp = torch

    def from_numpy(self, array: np.ndarray) -> Tensor:
        return torch.from_numpy(array).to(self.weights["positions"].device)

    def to_numpy(self, array: Tensor) -> np.ndarray:
        return array.detach().cpu().numpy()

    def linear(self, x: Tensor, name: str) -> Tensor:
        return functional.linear(x, self.weights[f"{name}/weight"], self.weights[f"{name}/bias"])

    def norm(self, x: Tensor, name: str) -> Tensor:
        gain, bias = self.weights[f"{name}/gain"], self.weights[f"{name}/bias"]
        return functional.layer_norm(x, x.shape[-1:], gain, bias, NORM_EPSILON)

    def sigmoid(self, x: Tensor) -> Tensor:
        return x.sigmoid()

    def silu(self, x: Tensor) -> Tensor:
        return functional.silu(x)

    def attend(self, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        return functional.scaled_dot_product_attention(query, key, value)

    def solve(self, design: Tensor, precision: Tensor, stiffness: Tensor, right: Tensor) -> Tensor:
        return _Solve.apply(design, precision, stiffness, right)


class _Solve(torch.autograd.Function):
    """`Layers.solve` for a fixed design. Its gradient takes two thin products, and autograd's a full one."""

    @staticmethod
    def forward(ctx: Any, design: Tensor, precision: Tensor, stiffness: Tensor, right: Tensor) -> Tensor:
        # Frame by frame, so that the weighted copy stays in the cache.
        grams = [(rows * weights[:, None]).T @ rows for rows, weights in zip(design, precision, strict=True)]
        factors, pivots, _ = torch.linalg.lu_factor_ex(torch.stack(grams) + stiffness.diag_embed())
        solution = torch.linalg.lu_solve(factors, pivots, right[..., None])[..., 0]
        ctx.save_for_backward(design, factors, pivots, solution)
        return solution

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[None, Tensor, Tensor, Tensor]:
        design, factors, pivots, solution = ctx.saved_tensors
        adjoint = torch.linalg.lu_solve(factors, pivots, gradient[..., None])[..., 0]
        both = torch.stack([adjoint, solution], 1) @ design.mT
        return None, -both[:, 0] * both[:, 1], -adjoint * solution, adjoint
