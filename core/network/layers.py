"""The few operations that differ between numpy and torch. The network is written once, on top of them.

Importing torch takes longer than `small` needs for a hundred photos, so a CPU predicts with numpy.
"""

from collections.abc import Mapping
from types import ModuleType
from typing import Any

import numpy as np

Array = Any  # a numpy array or a torch tensor
Shapes = dict[str, tuple[int, ...]]

NORM_EPSILON = 1e-5
LOGITS_AT_ONCE = 2**22  # bounds attention's memory


class Layers:
    """Named weights, and numpy's way to use them. `model.py` overrides this for torch."""

    xp: ModuleType = np

    def __init__(self, weights: Mapping[str, Array]) -> None:
        self.weights = weights

    def from_numpy(self, array: np.ndarray) -> Array:
        return array

    def to_numpy(self, array: Array) -> np.ndarray:
        return array

    def linear(self, x: Array, name: str) -> Array:
        flat = x.reshape(-1, x.shape[-1]) @ self.weights[f"{name}/weight"].T + self.weights[f"{name}/bias"]
        return flat.reshape(*x.shape[:-1], -1)

    def norm(self, x: Array, name: str) -> Array:
        centred = x - x.mean(-1, keepdims=True)
        standard = centred / np.sqrt(np.square(centred).mean(-1, keepdims=True) + NORM_EPSILON)
        return standard * self.weights[f"{name}/gain"] + self.weights[f"{name}/bias"]

    def sigmoid(self, x: Array) -> Array:
        return 0.5 + 0.5 * np.tanh(0.5 * x)

    def silu(self, x: Array) -> Array:
        return x * self.sigmoid(x)

    def attend(self, query: Array, key: Array, value: Array) -> Array:
        """[batch, heads, queries, c] from that, and keys and values of [batch, heads, keys, c]."""
        result = np.empty_like(query)
        batch, heads, queries, channels = query.shape
        rows = max(LOGITS_AT_ONCE // (heads * key.shape[2]), 1)
        step = max(rows // queries, 1)
        for start in range(0, batch, step):
            some = slice(start, start + step)
            for first in range(0, queries, rows):
                part = (some, slice(None), slice(first, first + rows))
                logits = (query[part] * channels**-0.5) @ key[some].swapaxes(2, 3)
                shares = np.exp(logits - logits.max(-1, keepdims=True))
                result[part] = (shares @ value[some]) / shares.sum(-1, keepdims=True)
        return result

    def solve(self, design: Array, precision: Array, stiffness: Array, right: Array) -> Array:
        """x [F, T] of (A' diag(precision) A + diag(stiffness)) x = right, where A is `design` [F, E, T]."""
        normal = (design * precision[..., None]).swapaxes(1, 2) @ design
        normal += stiffness[:, None] * np.eye(design.shape[2], dtype=np.float32)
        return np.linalg.solve(normal, right[..., None])[..., 0]

    def mlp(self, x: Array, name: str) -> Array:
        hidden = self.silu(self.linear(self.norm(x, f"{name}/norm"), f"{name}/in"))
        return self.linear(hidden, f"{name}/out")


def linear_shapes(name: str, inputs: int, outputs: int) -> Shapes:
    return {f"{name}/weight": (outputs, inputs), f"{name}/bias": (outputs,)}


def norm_shapes(name: str, width: int) -> Shapes:
    return {f"{name}/gain": (width,), f"{name}/bias": (width,)}


def mlp_shapes(name: str, inputs: int, hidden: int, outputs: int) -> Shapes:
    return (
        norm_shapes(f"{name}/norm", inputs)
        | linear_shapes(f"{name}/in", inputs, hidden)
        | linear_shapes(f"{name}/out", hidden, outputs)
    )
