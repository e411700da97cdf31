"""Bringing a photo to the square that the network expects, and its camera back to the photo."""

from dataclasses import dataclass, replace
from typing import Literal

import numpy as np
import torch
from PIL import Image

from ...kernels.rasterize.inputs import Camera

_QUARTER_TURN_BACK = torch.tensor([[0.0, -1, 0, 0], [1, 0, 0, 0], [0, 0, 1, 0], [0, 0, 0, 1]])


@dataclass(frozen=True)
class Picture:
    """A photo that was turned, resized and then cropped. Sizes are (width, height)."""

    rgb: np.ndarray  # [side, side, 3] uint8
    turns: int  # quarter turns, anticlockwise
    upright_size: tuple[int, int]  # after turning
    resized_size: tuple[int, int]
    corner: tuple[int, int]  # x and y of the crop's top left, after resizing

    def photo_camera(self, camera: Camera) -> Camera:
        """From the camera of `rgb`, that of the whole photo as it was given."""
        (left, top), (width, height) = self.corner, self.resized_size
        whole = replace(camera, cx=camera.cx + left, cy=camera.cy + top, width=width, height=height)
        whole = whole.resized(*self.upright_size)
        for _ in range(self.turns):
            pose = _QUARTER_TURN_BACK.to(whole.world_to_camera) @ whole.world_to_camera
            whole = Camera(
                pose, whole.fy, whole.fx, whole.height - whole.cy, whole.cx, whole.height, whole.width
            )
        return whole


def prepare_picture(
    rgb: np.ndarray, side: int, *, turns: int = 0, keep: Literal["centre", "bottom"] = "centre"
) -> Picture:
    """Scale the short side of [h, w, 3] uint8 to `side`, and crop the long one.

    The network knows only upright photos: `turns` anticlockwise quarter turns make this one so.
    AnySplat keeps the centre, and Wild3R's evaluation the bottom, where the transients are.
    """
    upright = Image.fromarray(np.rot90(rgb, turns))
    width, height = (length * side // min(upright.size) for length in upright.size)
    left, top = (width - side) // 2, (height - side) // (2 if keep == "centre" else 1)
    # Only the crop is resampled, so a very long photo costs no more than a square one.
    x, y = upright.width / width, upright.height / height
    box = (left * x, top * y, min((left + side) * x, upright.width), min((top + side) * y, upright.height))
    square = upright.resize((side, side), Image.Resampling.BICUBIC, box)
    return Picture(np.array(square), turns % 4, upright.size, (width, height), (left, top))
