"""A network to train from nothing. It first takes every photo for a flat wall before the same camera."""

import torch

from ...kernels.rasterize.inputs import SH_DC
from .architecture import PRESETS
from .model import Network

RESTING_POSE = (0, 0, 0, 0, 0, 0, 1, 1.1, 1.1)
RESTING_SHAPE = (2, 0.5, 0.5, 0.5, 0, 0, 0, 1)  # nearly opaque, round, and about a pixel wide
QUIET = 0.1  # of the usual random weights, in the layers whose outputs are set here


@torch.no_grad()
def untrained_network(preset: str, seed: int = 0) -> Network:
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(seed % 2**64)
        network = Network(*PRESETS[preset])
    weights = network.state_dict()
    _start_at(
        weights, "camera_head.pose_branch.fc2", torch.tensor(RESTING_POSE) / network.sizes.camera_rounds
    )
    _start_at(weights, "depth_head.scratch.output_conv2.2", torch.zeros(2))
    _start_at(weights, "gaussian_param_head.scratch.output_conv2.2", torch.tensor(RESTING_SHAPE))
    _pass_colours_through(network.gaussian_param_head.state_dict(), (network.sizes.sh_degree + 1) ** 2)
    return network


def _start_at(weights: dict[str, torch.Tensor], layer: str, first_outputs: torch.Tensor) -> None:
    weights[f"{layer}.weight"] *= QUIET
    weights[f"{layer}.bias"].zero_()[: len(first_outputs)] = first_outputs


def _pass_colours_through(head: dict[str, torch.Tensor], harmonics: int) -> None:
    """Nothing in the structure gives a Gaussian its pixel's colour, so three channels are wired to."""
    for colour in range(3):
        channel = colour - 3  # the last three, whose position code is all but constant
        for layer in ("input_merger.0", "scratch.output_conv1", "scratch.output_conv2.0"):
            head[f"{layer}.weight"][channel] *= QUIET
            head[f"{layer}.bias"][channel] = 0
        head["input_merger.0.weight"][channel, colour, 2:4, 2:4] = (
            0.25  # a Gaussian sits on its pixel's corner
        )
        head["scratch.output_conv2.0.weight"][channel, channel, 1, 1] = 1
        head["scratch.output_conv2.2.weight"][8 + colour * harmonics, channel] = 1 / SH_DC
        head["scratch.output_conv2.2.bias"][8 + colour * harmonics] = -(0.5 + 0.1) / SH_DC  # 0.1 is that code
