"""The colour that several views agree on."""

import numpy as np


def median_vote(votes: np.ndarray) -> np.ndarray:
    """[N, 3] from [N, V, 3], passing over NaNs: `np.nanmedian`, but quick and without its warnings."""
    ordered = np.sort(np.pad(votes, ((0, 0), (0, 1), (0, 0)), constant_values=np.nan), axis=1)
    count = np.isfinite(votes).sum(axis=1, keepdims=True)
    low, high = (np.take_along_axis(ordered, index, axis=1)[:, 0] for index in ((count - 1) // 2, count // 2))
    return (low + high) / 2
