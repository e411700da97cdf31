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
from .stereo import fill_in
from .survey import DepthMap

SSIM_SHARE = 0.2
TRANSIENT_WEIGHT = 0.1
SKY_WEIGHT = 0.3
GUESS_TRUST = 0.1
SKY_TRUST = 0.05
SOLID = 0.03
DEPTH_SCALE = 0.03
_SAMPLE = np.s_[1::3, 1::3]  # depth is smooth, so a sample of the pixels serves


@dataclass(frozen=True)
class Target:
    camera: Camera
    rgb: Tensor  # [h, w, 3] uint8
    weight: Tensor  # [h, w] float32
    depth: Tensor  # [h / stride, w / stride]
    depth_trust: Tensor  # likewise
    emptiness: Tensor  # likewise: the cost of being opaque, negative where something solid is

    def loss(self, rendering: Rendering, backdrop: Tensor, depth_weight: float) -> Tensor:
        """`backdrop` [h, w, 3] shows wherever the rendering is not opaque."""
        rgb = torch.addcmul(rendering.rgb, torch.stack([1 - rendering.alpha] * 3, dim=2), backdrop)
        loss = photometric_loss(rgb, self.rgb.float().mul_(1 / 255), self.weight, SSIM_SHARE)
        alpha, depth = (image[_SAMPLE] for image in (rendering.alpha, rendering.depth))
        error = ((depth + 1e-3 * self.depth) / (alpha + 1e-3) / self.depth).log()
        shape = depth_weight * self.depth_trust * (error / DEPTH_SCALE).square().add(1).log().mul(DEPTH_SCALE)
        return loss + (shape + self.emptiness * alpha).mean()


def target_of(
    view: View, found: DepthMap, transients: np.ndarray, long_side: float, device: torch.device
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

    trust = np.where(found.measured, 1, GUESS_TRUST) * (found.valid & ~transients & ~found.sky)
    trust *= cv2.morphologyEx(np.log(found.depth), cv2.MORPH_GRADIENT, np.ones((3, 3), np.uint8)) < 0.2
    emptiness = SKY_TRUST * found.sky - SOLID * trust
    arrays = rgb, weight, *(_resized(values, size)[_SAMPLE] for values in (found.depth, trust, emptiness))
    return Target(camera, *(torch.from_numpy(np.ascontiguousarray(array)).to(device) for array in arrays))


def _resized(values: np.ndarray, size: tuple[int, int]) -> np.ndarray:
    return cv2.resize(values.astype(np.float32), size)
