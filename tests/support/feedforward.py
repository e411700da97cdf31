"""A feed-forward network that is smaller still than the `tiny` preset."""

from dataclasses import replace
from unittest.mock import patch

from chroma3d.core.feedforward.architecture import PRESETS, Architecture, Splatting
from chroma3d.core.feedforward.untrained import untrained_network
from chroma3d.core.feedforward.weights import save_weights

SMALL = Architecture(
    side=42,
    width=16,
    heads=2,
    position_grid=2,
    encoder_blocks=1,
    block_pairs=2,
    taps=(0, 0, 1, 1),
    camera_blocks=1,
    camera_rounds=2,
    tap_widths=(16, 16, 32, 32),
    dense_width=16,
    pixel_width=16,
    depth_width=8,
    scale_unit=0.012,
)


def small_network(**splatting):
    with patch.dict(PRESETS, small=(SMALL, replace(Splatting(voxel_size=0.008), **splatting))):
        return untrained_network("small").requires_grad_(False)


def write_small_network(path):
    network = small_network()
    save_weights(path, network.state_dict(), network.sizes, network.splatting)
    return path
