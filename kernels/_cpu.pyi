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
