"""The whole network. B is a number of scenes, and V of views, the reference first."""

from typing import NamedTuple

import torch
from torch import Tensor, nn

from ...kernels.rasterize.inputs import Splats
from .aggregator import Aggregator
from .architecture import Architecture, Splatting
from .blocks import Recomputing
from .gaussians import to_splats
from .heads import CameraHead, DenseHead
from .poses import Rig

MAX_LOG = 20.0  # keeps depths and confidences finite


class Prediction(NamedTuple):
    poses: Tensor  # [rounds, B, V, 9]; the last round is the answer
    depth: Tensor  # [B, V, h, w]: z, in units of the scene's mean distance from the reference's camera
    confidence: Tensor  # [B, V, h, w]: in the depth, from 1 up
    channels: Tensor  # [B, V, h, w, channels]: see gaussians.py

    def rig(self, scene: int = 0) -> Rig:
        height, width = self.depth.shape[2:]
        return Rig.from_poses(self.poses[-1, scene], width, height)


class Network(nn.Module):
    def __init__(self, sizes: Architecture, splatting: Splatting) -> None:
        super().__init__()
        self.sizes, self.splatting = sizes, splatting
        self.aggregator, self.camera_head = Aggregator(sizes), CameraHead(sizes)
        self.depth_head = DenseHead(sizes, sizes.depth_width, 2, sees_pixels=False)
        self.gaussian_param_head = DenseHead(
            sizes, sizes.pixel_width, sizes.gaussian_channels, sees_pixels=True
        )

    @property
    def device(self) -> torch.device:
        return self.aggregator.camera_token.device

    def forward(self, pictures: Tensor) -> Prediction:
        """From [B, V, h, w, 3] in 0..1, with sides that are whole patches."""
        taps = self.taps(pictures)
        depth, confidence = self.depth_head(taps, pictures).clamp(max=MAX_LOG).exp().unbind(4)
        channels = self.gaussian_param_head(taps, pictures)
        return Prediction(self.camera_head(taps[-1]), depth, 1 + confidence, channels)

    def taps(self, pictures: Tensor) -> list[Tensor]:
        """The backbone runs in bfloat16 where a GPU has it, as it was trained. The heads never do."""
        height, width = pictures.shape[2:4]
        if height % self.sizes.patch or width % self.sizes.patch:
            raise ValueError(f"sides must be multiples of {self.sizes.patch}, not {width} x {height}")
        halved = pictures.is_cuda and torch.cuda.is_bf16_supported(including_emulation=False)
        with torch.autocast(pictures.device.type, torch.bfloat16, enabled=halved):
            return [tap.float() for tap in self.aggregator(pictures)]

    def splats(self, prediction: Prediction, rig: Rig, scene: int = 0, views: slice = slice(None)) -> Splats:
        """The Gaussians of some of a scene's views, placed by the cameras of `rig`."""
        points = rig.points(prediction.depth[scene])[views]
        channels, confidence = prediction.channels[scene, views], prediction.confidence[scene, views]
        return to_splats(points, channels, confidence, self.sizes, self.splatting)

    def recompute_activations(self) -> None:
        """Gradient checkpointing: a second forward pass buys a fraction of the memory."""
        for module in self.modules():
            if isinstance(module, Recomputing):
                module.recomputes = True
