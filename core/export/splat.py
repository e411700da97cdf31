"""The `.splat` file of antimatter15's viewer: 32 bytes a Gaussian, in the PLY's axes, without harmonics."""

import numpy as np
import torch

from ...kernels.rasterize.inputs import Splats
from ..scene.colours import colour_bytes, to_bytes

_ROW = np.dtype([("mean", "<f4", 3), ("scales", "<f4", 3), ("rgba", "u1", 4), ("quat_wxyz", "u1", 4)])


def encode_splat(splats: Splats) -> bytes:
    """The bulkiest Gaussians come first, because viewers draw the file while it arrives."""
    bulk = splats.log_scales.sum(dim=1) + torch.nn.functional.logsigmoid(splats.opacity_logits)
    rows = np.empty(len(splats), _ROW)
    rows["mean"], rows["scales"] = splats.means, splats.log_scales.exp()
    rows["rgba"] = np.c_[colour_bytes(splats), to_bytes(255 * splats.opacity_logits.sigmoid())]
    rows["quat_wxyz"] = to_bytes(128 + 128 * unit_quaternions(splats, largest_sign=-1))  # +1 would not fit
    return rows[bulk.argsort(descending=True, stable=True).numpy()].tobytes()


def unit_quaternions(splats: Splats, largest_sign: int) -> torch.Tensor:
    """[G, 4], w first. A quaternion and its negative are the same rotation, so one sign can be chosen."""
    quats = torch.nn.functional.normalize(splats.quats_wxyz)
    quats = torch.where(quats.any(dim=1, keepdim=True), quats, torch.tensor([1.0, 0, 0, 0]))
    return largest_sign * quats * quats.gather(1, quats.abs().argmax(dim=1, keepdim=True)).sign()
