"""Applying a batch of tone curves to colours held in numpy. This needs no torch."""

import math

import numpy as np

from .. import _cpu
from ..backends import current_path


def apply_tone_curves(
    values: np.ndarray,  # [..., C, S] linear light
    knots: np.ndarray,  # [..., K]
    bends: np.ndarray,  # [..., K]
    black: float,
) -> np.ndarray:  # [..., C, S] float32
    """Map log(value + `black`) through a line whose slope starts at 1, and changes by `bends` at `knots`.

    Negative values keep their distance from what zero becomes. The leading axes are broadcast.
    """
    batch = np.broadcast_shapes(values.shape[:-2], knots.shape[:-1], bends.shape[:-1])
    values, knots, bends = (
        np.ascontiguousarray(np.broadcast_to(array, (*batch, *shape)), np.float32)
        for array, shape in (
            (values, values.shape[-2:]),
            (knots, knots.shape[-1:]),
            (bends, knots.shape[-1:]),
        )
    )
    result = np.empty_like(values)
    addresses = [array.ctypes.data for array in (values, knots, bends, result)]
    sizes = math.prod(batch), math.prod(values.shape[-2:]), knots.shape[-1]
    _cpu.apply_tone_curves(addresses, sizes, black, current_path())
    return result
