"""The demo's before-and-after picture: the views joined into a panorama, where any mismatch shows."""

from collections.abc import Mapping, Sequence

import cv2
import numpy as np
from PIL import Image, ImageDraw, ImageFont

from .views import MAX_TILT, View

MARGIN, TITLE_HEIGHT = 20, 48
PAPER, INK = (24, 26, 30), (235, 235, 230)


def join_views(views: Sequence[View], width: int, height: int) -> np.ndarray:
    """[height, width, 3]: a strip of the scene from each view, left to right, with no blending."""
    panorama = np.empty((height, width, 3), views[0].rgb.dtype)
    for view, columns in zip(views, np.array_split(np.arange(width), len(views)), strict=True):
        placed = cv2.warpPerspective(view.rgb, view.view_to_scene, (width, height), flags=cv2.INTER_CUBIC)
        panorama[:, columns] = placed[:, columns]
    border = round(MAX_TILT * 1.5 * height)  # tilted views do not reach the scene's edges
    return panorama[border:-border, border:-border]


def stack_panels(panels: Mapping[str, np.ndarray]) -> Image.Image:
    """[h, w, 3] uint8 pictures of one size, top to bottom, each under its title."""
    height, width = next(iter(panels.values())).shape[:2]
    step = TITLE_HEIGHT + height
    sheet = Image.new("RGB", (width + 2 * MARGIN, len(panels) * step + MARGIN), PAPER)
    font = ImageFont.load_default(22)
    for row, (title, pixels) in enumerate(panels.items()):
        ImageDraw.Draw(sheet).text((MARGIN, row * step + 15), title, INK, font)
        sheet.paste(Image.fromarray(pixels), (MARGIN, row * step + TITLE_HEIGHT))
    return sheet
