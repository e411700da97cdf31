"""A test photo's picture in Wild3R's protocol: one pass makes the scene, and a second poses the photo."""

import time
from collections.abc import Sequence
from dataclasses import replace
from typing import Literal

import numpy as np
import torch

from ...kernels.rasterize.inputs import Camera
from ..experiments.cropping import halves
from ..experiments.frames import Frame
from ..photos.thumbnail import Thumbnail
from ..render.drawing import draw
from ..scene.views import View
from .inference import infer_cameras, infer_scene
from .model import Network
from .pictures import picture_of

TestPoses = Literal["paper", "fitted"]


def right_half(
    network: Network, context: Sequence[View], test: View, poses: TestPoses, drawing_device: torch.device
) -> tuple[np.ndarray, float]:
    """[h, w / 2, 3] uint8 of a square view, in the look of its left half; and the first pass's seconds."""
    views = halves(test)[0], *context, test
    pictures = [picture_of(Thumbnail(view.rgb, view.valid), network.sizes.side).rgb for view in views]
    start = time.perf_counter()
    scene = infer_scene(network, pictures[:-1])
    seconds = time.perf_counter() - start
    *again, target = map(_on_cpu, infer_cameras(network, pictures))
    camera = carried(target, again, [*map(_on_cpu, scene.cameras)], poses)
    _, right = halves(replace(test, camera=camera.resized(test.camera.width, test.camera.height)))
    splats = scene.splats.map(lambda rows: rows.to(drawing_device))
    return draw(splats, right.camera).rgb8(scene.background), seconds


def carried(camera: Camera, second: Sequence[Camera], first: Sequence[Camera], poses: TestPoses) -> Camera:
    """From the second pass's frame to the first's, given the context's cameras in both.

    The paper's scale is a ratio of signed means, which is unstable with cameras on both sides of the first.
    """
    if poses == "fitted":
        return replace(Frame.between(second, first), zoom=1).carry(camera)
    wanted, found = (np.mean([view.centre().tolist() for view in views]) for views in (first, second))
    pose = camera.world_to_camera.clone()
    pose[:3, 3] *= wanted / found if found else 1
    return replace(camera, world_to_camera=pose)


def _on_cpu(camera: Camera) -> Camera:
    return replace(camera, world_to_camera=camera.world_to_camera.cpu())
