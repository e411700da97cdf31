"""The compiled CPU kernels. Arrays are passed by address: call their Python wrappers instead."""

from collections.abc import Sequence
from types import ModuleType

CUDA_BUILT: bool
CUDA_BUILD_NOTE: str  # what compiled the CUDA kernels, or why nothing did
cuda_on_host: ModuleType

def supported_paths() -> list[str]: ...
def slice_forward(
    sizes: Sequence[int], grids: int, images: int, image_type: str, results: int, result_type: str,
    path: str, threads: int, /,
) -> None: ...  # fmt: skip
def slice_backward(
    sizes: Sequence[int], grids: int, images: int, image_type: str, result_grads: int, grid_grads: int,
    image_grads: int, path: str, threads: int, /,
) -> None: ...  # fmt: skip
def adam_step(
    parameter: int, gradient: int, mean: int, variance: int, visible: int, size: int, row_size: int,
    mean_rate: float, variance_rate: float, step_size: float, eps: float, path: str, threads: int, /,
) -> None: ...  # fmt: skip
def loss_gradients(
    rendering: Sequence[int], gradients: Sequence[int], width: int, height: int, target: int,
    maps: Sequence[Sequence[int]], weights: Sequence[float], strides: Sequence[int], path: str,
    threads: int, /,
) -> float: ...  # fmt: skip
def detect_sift(
    grey: int, valid: int, width: int, height: int, min_contrast: float, turns: float, capacity: int,
    keypoints: int, descriptors: int, path: str, /,
) -> int: ...  # fmt: skip
def apply_tone_curves(arrays: Sequence[int], sizes: Sequence[int], black: float, path: str, /) -> None: ...

class Frame:
    def __init__(
        self, gaussians: Sequence[int], count: int, rest_count: int, sh_degree: int, world_to_camera: int,
        pinhole: Sequence[float], width: int, height: int, images: Sequence[int], path: str, threads: int, /,
    ) -> None: ...  # fmt: skip
    def backward(
        self, image_grads: Sequence[int], gaussian_grads: Sequence[int], pose_grad: int,
        usage: Sequence[int], threads: int, /,
    ) -> None: ...  # fmt: skip

class TrainingFrame:
    def __init__(
        self, gaussians: Sequence[int], count: int, rest_count: int, sh_degree: int, world_to_camera: int,
        pinhole: Sequence[float], width: int, height: int, look: int, features: int, feature_count: int,
        cutoffs: Sequence[float], images: Sequence[int], path: str, threads: int, /,
    ) -> None: ...  # fmt: skip
    def update(
        self, image_grads: Sequence[int], parameters: Sequence[int], state: Sequence[int], moment_count: int,
        step_sizes: Sequence[float], rule: Sequence[float], pose_grad: int, look_grad: int, threads: int, /,
    ) -> None: ...  # fmt: skip
