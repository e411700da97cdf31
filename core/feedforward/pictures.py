"""Bringing a photo to the square that the network expects, and its camera back to the photo."""

from dataclasses import dataclass, replace

import numpy as np
from PIL import Image

from ...kernels.rasterize.inputs import Camera
from ..fit.filling import fill_in
from ..photos.thumbnail import Thumbnail
from ..scene.moving import turned
from ..scene.vertical import upright_quarters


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
        return turned(whole.resized(*self.upright_size), -self.turns)


def picture_of(photo: Thumbnail, side: int) -> Picture:
    """The network knows no masks, so what they hide is painted over with its surroundings."""
    rgb = photo.unit_rgb()
    if photo.valid is not None:
        rgb = fill_in(rgb, photo.valid.astype(np.float32))
    turns = upright_quarters(photo.orientation)
    return prepare_picture((255 * rgb).round().astype(np.uint8), side, turns=turns)


def prepare_picture(rgb: np.ndarray, side: int, *, turns: int = 0) -> Picture:
    """Scale the short side of [h, w, 3] uint8 to `side`, and keep the middle of the long one.

    The network knows only upright photos: `turns` anticlockwise quarter turns make this one so.
    """
    upright = Image.fromarray(np.rot90(rgb, turns))
    width, height = (length * side // min(upright.size) for length in upright.size)
    left, top = (width - side) // 2, (height - side) // 2
    # Only the crop is resampled, so a very long photo costs no more than a square one.
    x, y = upright.width / width, upright.height / height
    box = (left * x, top * y, min((left + side) * x, upright.width), min((top + side) * y, upright.height))
    square = upright.resize((side, side), Image.Resampling.BICUBIC, box)
    return Picture(np.array(square), turns % 4, upright.size, (width, height), (left, top))
