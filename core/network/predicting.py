"""Running the network on a collection: any number of pictures, in as few passes as memory allows."""

from collections.abc import Callable

import numpy as np
from threadpoolctl import threadpool_limits

from ..resources import available_memory
from ..workers import Workers
from .architecture import Architecture
from .layers import Layers
from .transformer import Prediction, forward
from .weights import Weights

MAX_GROUP = 512  # attention across frames is quadratic in their number
FIT_GROUP = 32  # of a network that fits: it gains nothing from more, so its groups run side by side
FIT_BYTES = 2_000_000  # for a frame's equations, and their weighted copy


def predict(
    weights: Weights,
    frames: np.ndarray,
    reference: np.ndarray,
    *,
    workers: Workers,
    device: str = "cpu",
    group_size: int | None = None,
) -> Prediction:
    """Grids [N, 12, D, H, W] and confidence [N, 1, D, H, W], for float32 frames [N, 3, S, S] and a reference.

    Frames are dealt to the groups in a fixed shuffle. Each group then sees the reference and a fair sample of
    the collection, so no stretch of a sequence, and no camera of a rig, differs from the next.
    """
    architecture = weights.architecture
    run, memory = _on_gpu(weights) if device == "cuda" else _on_cpu(weights)
    room = max(memory // 2 // _bytes_per_frame(architecture), 1)
    group_size = group_size or min(room, FIT_GROUP if architecture.fits else MAX_GROUP)
    groups = -(-len(frames) // group_size)
    shuffled = np.random.default_rng(0).permutation(len(frames))
    shape = (architecture.levels, architecture.columns, architecture.columns)
    result = Prediction(*(np.empty((len(frames), channels, *shape), np.float32) for channels in (12, 1)))

    def fill(start: int) -> int:
        group = np.sort(shuffled[start::groups])
        grids, confidence = run(frames[None, group], reference[None])
        result.grids[group], result.confidence[group] = grids[0], confidence[0]
        return len(group)

    # A fit's matrices are too small to share out among threads.
    each = workers.at_most(max(room // group_size, 1)).map if architecture.fits else map
    with (
        threadpool_limits(workers.threads, user_api="blas"),
        workers.progress(len(frames), "Predicting") as bar,
    ):
        for count in each(fill, range(groups)):
            bar.update(count)
    return result


_Run = Callable[[np.ndarray, np.ndarray], Prediction]


def _on_cpu(weights: Weights) -> tuple[_Run, int]:
    """One pass, and the bytes that are there for it."""
    layers = Layers(weights.arrays)
    return lambda *pictures: forward(
        layers, weights.architecture, *pictures, guarded=True
    ), available_memory()


def _on_gpu(weights: Weights) -> tuple[_Run, int]:
    import torch

    model = weights.module().cuda()

    @torch.inference_mode()
    def run(frames: np.ndarray, reference: np.ndarray) -> Prediction:
        prediction = model(torch.tensor(frames).cuda(), torch.tensor(reference).cuda(), guarded=True)
        return Prediction(*(part.cpu().numpy() for part in prediction))

    return run, torch.cuda.mem_get_info()[0]


def _bytes_per_frame(architecture: Architecture) -> int:
    """At the peak: three copies of an MLP's hidden layer, and eight of the tokens."""
    floats = architecture.columns**2 * architecture.width * (3 * architecture.expansion + 8)
    return 4 * floats + architecture.fits * FIT_BYTES
