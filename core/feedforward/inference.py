"""One pass from pictures to a scene. V is a number of views."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor
from tqdm import tqdm

from ...kernels.rasterize.inputs import Camera, Splats
from ..errors import Chroma3dError
from .blocks import Block
from .model import Network
from .poses import Rig


@dataclass(frozen=True)
class Inferred:
    """On the network's device. The world is about the reference's camera, and the scene about 1 from it."""

    splats: Splats  # with harmonics to degree 3 at most
    cameras: list[Camera]  # of the pictures
    depth: Tensor  # [V, h, w]: z
    confidence: Tensor  # [V, h, w]: in the depth, from 1 up
    background: tuple[float, float, float]  # what the splats were trained to be seen over


@torch.no_grad()
def infer_scene(network: Network, pictures: Sequence[np.ndarray], *, progress: bool = False) -> Inferred:
    """From pictures [h, w, 3] uint8 of one size, the reference first."""
    with _counting_blocks(network, progress):
        prediction = network(_stacked(pictures, network.device))
    _check_finite(prediction.poses, prediction.depth, prediction.channels)
    rig = prediction.rig()
    splats, background = network.splats(prediction, rig), network.splatting.background
    return Inferred(splats, rig.cameras(), prediction.depth[0], prediction.confidence[0], background)


@torch.no_grad()
def infer_cameras(
    network: Network, pictures: Sequence[np.ndarray], *, progress: bool = False
) -> list[Camera]:
    """`infer_scene`'s cameras, without the work of the dense heads."""
    with _counting_blocks(network, progress):
        poses = network.camera_head(network.taps(_stacked(pictures, network.device))[-1])
    _check_finite(poses)
    height, width, _ = pictures[0].shape
    return Rig.from_poses(poses[-1, 0], width, height).cameras()


def _stacked(pictures: Sequence[np.ndarray], device: torch.device) -> Tensor:  # [1, V, h, w, 3] in 0..1
    return torch.from_numpy(np.stack(pictures)).to(device)[None] / 255


def _check_finite(*outputs: Tensor) -> None:
    if not all(output.sum().isfinite() for output in outputs):
        raise Chroma3dError("the network's output is not finite; its weights are unusable (--weights)")


@contextmanager
def _counting_blocks(network: Network, shown: bool) -> Iterator[None]:
    """A pass takes minutes on a CPU, nearly all of them in the backbone."""
    blocks = [module for module in network.aggregator.modules() if isinstance(module, Block)]
    with (
        tqdm(desc="Running the network", total=len(blocks), leave=False, disable=not shown or None) as bar,
        ExitStack() as hooks,
    ):

        def advance(*_: object) -> None:
            bar.update()

        for block in blocks:
            hooks.enter_context(block.register_forward_hook(advance))
        yield
