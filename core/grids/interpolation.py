"""How a grid is read along one axis."""

import numpy as np


def hats(values: np.ndarray, count: int) -> np.ndarray:
    """[len(values), count]: the weights of linear interpolation between vertices that span 0..1."""
    distances = values.clip(0, 1)[:, None] * (count - 1) - np.arange(count, dtype=np.float32)
    return np.maximum(1 - abs(distances), 0)
