"""The squares and half pictures of Wild3R's protocol, each with its camera."""

from dataclasses import replace

import numpy as np
import torch
from PIL import Image

from ..scene.views import View
from ..scores.pairs import QUARTER_TURNS

SIDE = 448
_ANTICLOCKWISE = torch.tensor([[0.0, 1, 0, 0], [-1, 0, 0, 0], [0, 0, 1, 0], [0, 0, 0, 1]])


def square(view: View) -> View:
    """The largest square at the bottom centre, which keeps the passers-by, at `SIDE` pixels."""
    for _ in range(QUARTER_TURNS.get(view.orientation, 0)):
        view = _turned(view)
    camera, side = view.camera, min(view.camera.width, view.camera.height)
    left, top = (camera.width - side) / 2, camera.height - side
    camera = replace(camera, cx=camera.cx - left, cy=camera.cy - top, width=side, height=side)

    def cut(pixels: np.ndarray, filter: Image.Resampling) -> np.ndarray:
        return np.array(
            Image.fromarray(pixels).resize((SIDE, SIDE), filter, (left, top, left + side, top + side))
        )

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


def _turned(view: View) -> View:
    """By a quarter, anticlockwise."""
    old = view.camera
    camera = replace(old, world_to_camera=_ANTICLOCKWISE @ old.world_to_camera, fx=old.fy, fy=old.fx)
    camera = replace(camera, cx=old.cy, cy=old.width - old.cx, width=old.height, height=old.width)
    return View(view.name, camera, np.rot90(view.rgb), None if view.valid is None else np.rot90(view.valid))
