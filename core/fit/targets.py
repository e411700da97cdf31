"""A view as the loss sees it."""

from dataclasses import dataclass

import cv2
import numpy as np
import torch
from torch import Tensor

from ...kernels.rasterize.inputs import Camera
from ...kernels.rasterize.outputs import Rendering
from ...kernels.training.loss import photometric_loss
from ..scene.views import View
from .pinhole import reduced
from .sky import Dome
from .stereo import fill_in
from .survey import DepthMap

SSIM_SHARE = 0.2
TRANSIENT_WEIGHT = 0.0
SKY_WEIGHT = 0.3
GUESS_TRUST = 0.1
SKY_TRUST = 1.0
DEPTH_SLACK = 0.01
_DEPTH_STRIDE = 3  # depth is smooth, so a sample of the pixels serves


@dataclass(frozen=True)
class Target:
    camera: Camera
    rgb: Tensor  # [h, w, 3] uint8
    weight: Tensor  # [h, w] float32
    log_depth: Tensor  # [h / stride, w / stride]
    depth_trust: Tensor  # likewise

    def loss(self, rendering: Rendering, depth_weight: float) -> Tensor:
        photo = self.rgb.float().mul_(1 / 255)
        # What is ignored takes the render's colour, or it would reach its neighbours through SSIM's window.
        photo = torch.where(self.weight[..., None] > 0, photo, rendering.rgb.detach())
        loss = photometric_loss(rendering.rgb, photo, self.weight, SSIM_SHARE)
        if depth_weight == 0:
            return loss
        depth = rendering.depth[::_DEPTH_STRIDE, ::_DEPTH_STRIDE]
        error = (depth.clamp(min=1e-12).log() - self.log_depth).abs().sub(DEPTH_SLACK).relu()
        return loss + depth_weight * (self.depth_trust * error).mean()


def target_of(
    view: View, found: DepthMap, dome: Dome, transients: np.ndarray, long_side: float, device: torch.device
) -> Target:
    """`transients` is [h, w] bool, of the depth map's size."""
    camera = reduced(view.camera, long_side)
    size = camera.width, camera.height
    rgb = cv2.resize(view.rgb, size, interpolation=cv2.INTER_AREA)
    weight = 1 - (1 - TRANSIENT_WEIGHT) * (_resized(transients, size) > 0.5).astype(np.float32)
    if view.valid is not None:
        weight *= cv2.resize(view.valid.astype(np.float32), size, interpolation=cv2.INTER_AREA) > 0.99
    if found.sky.any():
        # Clouds are in one photo only. Away from the skyline, the sky counts for its broad colours alone.
        open_sky = cv2.erode(found.sky.astype(np.uint8), np.ones((5, 5), np.uint8)).astype(np.float32)
        smooth = cv2.GaussianBlur(fill_in(found.rgb.astype(np.float32), open_sky), (0, 0), 6)
        share = _resized(open_sky, size)
        rgb = cv2.blendLinear(_resized(smooth, size).round().astype(np.uint8), rgb, share, 1 - share)
        weight *= 1 - (1 - SKY_WEIGHT) * share

    depth = np.where(found.sky, dome.depth_along(found.pinhole.rays()), found.depth)
    trust = np.where(found.sky, SKY_TRUST, np.where(found.measured, 1, GUESS_TRUST)) * (found.valid & ~transients)
    steps = cv2.morphologyEx(np.log(depth), cv2.MORPH_GRADIENT, np.ones((3, 3), np.uint8))
    trust = trust * (steps < 0.2)
    sample = np.s_[::_DEPTH_STRIDE, ::_DEPTH_STRIDE]
    arrays = rgb, weight, _resized(np.log(depth), size)[sample], _resized(trust, size)[sample]
    return Target(camera, *(torch.from_numpy(np.ascontiguousarray(array)).to(device) for array in arrays))


def _resized(values: np.ndarray, size: tuple[int, int]) -> np.ndarray:
    return cv2.resize(values.astype(np.float32), size)
