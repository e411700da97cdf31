"""The memory of a pass or of training, estimated before any weight or photo is read."""

import torch

from ..errors import InputError
from ..resources import available_memory
from ..wording import count
from .architecture import SPECIAL_TOKENS
from .heads import PIXELS_AT_ONCE
from .model import Network
from .weights import Checkpoint

_GIB = 1 << 30
_PLACES = {"cpu": "this machine", "cuda": "the GPU"}
_LIBRARIES = 700 << 20
# In float32 values. The allocator does not always hand one stage's memory to the next, so they are added.
_PER_TOKEN_CHANNEL = 20  # four taps of twice the width, and what a block works on
_PER_MAP_CHANNEL = 6  # the maps that a dense head holds at once
_PER_GAUSSIAN_CHANNEL = 4  # as predicted, weighted, fused and activated


def bytes_needed(checkpoint: Checkpoint, views: int, device_type: str = "cpu") -> int:
    sizes = checkpoint.sizes
    weights = sum(tensor.numel() for tensor in checkpoint.skeleton().state_dict().values())
    tokens, pixels = views * (SPECIAL_TOKENS + (sizes.side // sizes.patch) ** 2), views * sizes.side**2
    return _LIBRARIES + 4 * (
        weights
        + _PER_TOKEN_CHANNEL * tokens * sizes.width
        + _PER_MAP_CHANNEL * min(pixels, PIXELS_AT_ONCE[device_type]) * sizes.pixel_width
        + _PER_GAUSSIAN_CHANNEL * pixels * sizes.gaussian_channels
    )


def check_memory(checkpoint: Checkpoint, views: int, device_type: str, available: int | None = None) -> None:
    """Refuse a pass that needs more than `available`, by default the device's, and say what would fit."""
    available = _available(device_type) if available is None else available
    needed = bytes_needed(checkpoint, views, device_type)
    if needed <= available:
        return
    least = bytes_needed(checkpoint, 1, device_type)
    fitting = int(1 + (views - 1) * (0.95 * available - least) / (needed - least)) if views > 1 else 0
    advice = f"keep {fitting:,} of them (--exclude), or use" if fitting >= 2 else "use"
    raise InputError(
        f"{count(views, 'photo')} in one pass of the network need about {needed / _GIB:,.1f} GiB of memory, "
        f"but {_PLACES[device_type]} has {available / _GIB:,.1f} GiB; "
        f"{advice} --method optimize"
    )


def check_training_memory(network: Network, device_type: str, shards: int = 1) -> None:
    """Refuse a run that cannot even hold what learns four times: weights, gradients and two moments."""
    values = sum(
        parameter.numel() * (4 if parameter.requires_grad else 1) for parameter in network.parameters()
    )
    needed, available = _LIBRARIES + 4 * values / shards, _available(device_type)
    if needed > available:
        raise InputError(
            f"training this network needs {needed / _GIB:,.1f} GiB of memory before its first picture, "
            f"but {_PLACES[device_type]} has {available / _GIB:,.1f} GiB; "
            "share it over more GPUs with torchrun and --fsdp, or try --preset tiny without --weights"
        )


def _available(device_type: str) -> int:
    return torch.cuda.mem_get_info()[0] if device_type == "cuda" else available_memory()
