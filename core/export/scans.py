"""Depth pictures that are fit for fusing.

A pixel's mean depth hangs in the air wherever it blends near with far: on outlines, and behind haze. So each
pixel gets a histogram of the depths that it blends, and the mean of the layer around their median.
"""

from dataclasses import dataclass, replace

import numpy as np
import torch

from ...kernels.rasterize.inputs import Camera, Splats
from ..render.drawing import draw, draw_values

_BIN_WIDTH, _MOST_BINS = 0.06, 36  # in log depth; three bins take one render
_SOLID = 0.5  # of a pixel, that its layer must fill


@dataclass(frozen=True)
class Scan:
    camera: Camera
    rgb: np.ndarray  # [h, w, 3] uint8
    depth: np.ndarray  # [h, w] float32, zero where there is no surface

    def points(self, stride: int) -> np.ndarray:
        """[P, 3], in the world."""
        rows, columns = (stride * index for index in np.nonzero(self.depth[::stride, ::stride]))
        camera, pose = self.camera, self.camera.world_to_camera.double().numpy()
        rays = np.c_[(columns - camera.cx) / camera.fx, (rows - camera.cy) / camera.fy, np.ones(len(rows))]
        return (rays * self.depth[rows, columns, None] - pose[:3, 3]) @ pose[:3, :3]


def scan(splats: Splats, camera: Camera) -> Scan | None:
    """None if the camera sees nothing solid."""
    picture = draw(splats, camera)
    if not (seen := picture.depth() > 0).any():
        return None
    ends = np.log(np.quantile(picture.depth()[seen], [0.001, 0.999]))
    nearest, furthest = ends + np.array([-2, 2]) * _BIN_WIDTH
    count = min(int((furthest - nearest) / _BIN_WIDTH) + 2, _MOST_BINS)
    width = (furthest - nearest) / (count - 1)

    axis = camera.world_to_camera[2].to(splats.means.device)
    places = ((splats.means @ axis[:3] + axis[3]).clamp(min=1e-30).log() - nearest) / width
    # Sharing each Gaussian between its two nearest bins keeps the mean exact, however wide they are.
    bins = torch.arange(count, device=places.device)
    shares = ((1 - (places[:, None] - three).abs()).clamp(min=0) for three in bins.split(3))
    histogram = np.dstack([draw_values(splats, three, camera) for three in shares])

    total = histogram.cumsum(axis=2)
    median = (total >= total[..., -1:] / 2).argmax(axis=2)
    layer = median.clip(1, count - 2)[..., None] + [-1, 0, 1]
    weights = np.take_along_axis(histogram, layer, axis=2)
    filled = weights.sum(axis=2)
    depth = np.exp(nearest + width * (weights * layer).sum(axis=2) / filled.clip(_SOLID))
    rgb = replace(picture, rgb=picture.rgb / picture.alpha.clip(_SOLID)[..., None]).rgb8()
    return Scan(camera, np.ascontiguousarray(rgb), np.where(filled >= _SOLID, depth, 0).astype(np.float32))
