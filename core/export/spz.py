"""Niantic's SPZ, version 3: quantized columns in a gzip stream, with x right, y up and z back."""

import gzip
import math
import struct

import numpy as np
import torch

from ...kernels.rasterize.inputs import Splats
from ..scene.colours import to_bytes
from ..scene.moving import Move, drawn_in
from .splat import unit_quaternions

_MAGIC, _VERSION = b"NGSP", 3
_FROM_PLY_AXES = Move(rotation=np.diag([1.0, -1.0, -1.0]))
_LOG_SCALES, _LOG_SCALE_STEPS = (-10.0, 255 / 16 - 10), 16
_COLOUR_SCALE = 0.15
_LARGEST_FIXED = 2**23 - 1
_USUAL_FRACTIONAL_BITS = 12
_STRAY = 100  # scene sizes; the sky is well within
_HARMONIC_STEP = 2  # of 1/128. Niantic's 8 and 16 would round most of a fit's faint harmonics to zero


def fitted_to_spz(splats: Splats, middle: np.ndarray, size: float) -> tuple[Splats, float]:
    """Within the format's ranges, and the power of ten by which that scaled the scene: usually 1.

    `middle` and `size` are as in its `Layout`.
    """
    splats = drawn_in(splats, middle, _STRAY * size)
    most = min(
        math.exp(_LOG_SCALES[1] - float(splats.log_scales.max())),
        _LARGEST_FIXED / max(float(splats.means.abs().max()), 1),
    )
    least = 4 * math.exp(_LOG_SCALES[0]) / _fine_size(splats)
    scale = 10.0 ** min(max(0, math.ceil(math.log10(least))), math.floor(math.log10(most)))
    return Move(scale=scale).splats(splats), scale


def encode_spz(splats: Splats) -> bytes:
    """Of Gaussians in the PLY's axes, from `fitted_to_spz`."""
    splats = _FROM_PLY_AXES.splats(splats)
    wanted = max(_USUAL_FRACTIONAL_BITS, math.ceil(math.log2(16 / _fine_size(splats))))
    bits = min(wanted, math.floor(math.log2(_LARGEST_FIXED / max(float(splats.means.abs().max()), 1))))
    fixed = (splats.means.double() * 2**bits).round().numpy().astype("<i4", order="C")
    degree = math.isqrt(splats.sh_rest.shape[1] + 1) - 1
    columns = [
        fixed.view(np.uint8).reshape(-1, 4)[:, :3],
        to_bytes(255 * splats.opacity_logits.sigmoid()),
        to_bytes(255 * (_COLOUR_SCALE * splats.sh_dc + 0.5)),
        to_bytes(_LOG_SCALE_STEPS * (splats.log_scales - _LOG_SCALES[0])),
        _smallest_three(unit_quaternions(splats, largest_sign=1).roll(-1, dims=1).numpy()),
        to_bytes(128 + _HARMONIC_STEP * (128 / _HARMONIC_STEP * splats.sh_rest).round()),
    ]
    header = struct.pack("<4sIIBBBB", _MAGIC, _VERSION, len(splats), degree, bits, 0, 0)
    return gzip.compress(header + b"".join(column.tobytes() for column in columns), compresslevel=6, mtime=0)


def _fine_size(splats: Splats) -> float:
    """The length of the smaller Gaussians."""
    lengths = splats.log_scales.amax(dim=1)
    return float(torch.quantile(lengths[:: len(lengths) // 10_000 + 1].double(), 0.1).exp())


def _smallest_three(quats_xyzw: np.ndarray) -> np.ndarray:
    """[G] uint32: the index of the largest part, which is positive, then a sign and 9 bits for each other."""
    largest = quats_xyzw.argmax(axis=1)
    others = quats_xyzw[np.arange(4) != largest[:, None]].reshape(-1, 3)
    fields = (others < 0) << 9 | (abs(others) * math.sqrt(2) * 511).round().clip(0, 511).astype(np.int64)
    return (largest << 30 | (fields << np.array([20, 10, 0])).sum(axis=1)).astype("<u4")
