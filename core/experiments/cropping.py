"""The squares and half pictures of Wild3R's protocol, each with its camera."""

from dataclasses import replace

import numpy as np
from PIL import Image

from ..scene.moving import turned
from ..scene.vertical import upright_quarters
from ..scene.views import View

SIDE = 448


def square(view: View) -> View:
    """The largest square at the bottom centre, which keeps the passers-by, at `SIDE` pixels."""
    quarters = upright_quarters(view.orientation)
    camera, side = turned(view.camera, quarters), min(view.camera.width, view.camera.height)
    left, top = (camera.width - side) / 2, camera.height - side
    camera = replace(camera, cx=camera.cx - left, cy=camera.cy - top, width=side, height=side)

    def cut(pixels: np.ndarray, filter: Image.Resampling) -> np.ndarray:
        upright = Image.fromarray(np.rot90(pixels, quarters))
        return np.array(upright.resize((SIDE, SIDE), filter, (left, top, left + side, top + side)))

    valid = None if view.valid is None else cut(np.float32(1) * ~view.valid, Image.Resampling.BILINEAR) == 0
    return View(view.name, camera.resized(SIDE, SIDE), cut(view.rgb, Image.Resampling.LANCZOS), valid)


def halves(view: View) -> tuple[View, View]:
    """The left and the right."""

    def columns(start: int, end: int) -> View:
        camera = replace(view.camera, cx=view.camera.cx - start, width=end - start)
        valid = None if view.valid is None else view.valid[:, start:end].copy()
        return View(view.name, camera, view.rgb[:, start:end].copy(), valid)

    middle = view.camera.width // 2
    return columns(0, middle), columns(middle, view.camera.width)
