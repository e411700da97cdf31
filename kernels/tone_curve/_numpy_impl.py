"""The plain twin of the tone curve's kernel."""

import numpy as np


def apply_tone_curves(values: np.ndarray, knots: np.ndarray, bends: np.ndarray, black: float) -> np.ndarray:
    """Compute what `interface.apply_tone_curves` does."""
    logs = np.log(np.maximum(values, 0) + black)
    change = (bends[..., None, None] * np.maximum(logs[..., None, :, :] - knots[..., None, None], 0)).sum(-3)
    return np.exp(logs + change) - black + np.minimum(values, 0)
