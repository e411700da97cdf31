"""The simulated camera on one photo of any size, with only a band of it in floating point at a time."""

import cv2
import numpy as np
import torch

from .camera import simulate_band
from .jpeg import MACROBLOCK
from .parameters import IspParameters
from .shading import MAP_SIDE, Shading

BAND_PIXELS = 2**17  # small enough to stay in a CPU's cache


def simulate_full_size(rgb: np.ndarray, parameters: IspParameters, device: str = "cpu") -> np.ndarray:
    """[h, w, 3] uint8 or uint16 to the same, with parameters for one photo."""
    height, width = rgb.shape[:2]
    white = np.iinfo(rgb.dtype).max

    def planes(pixels: np.ndarray) -> torch.Tensor:
        return (
            torch.from_numpy(pixels.transpose(2, 0, 1).astype(np.float32, order="C"))[None].to(device) / white
        )

    overview = cv2.resize(rgb, (MAP_SIDE, MAP_SIDE), interpolation=cv2.INTER_AREA)
    shading = Shading.plan(planes(overview), parameters, height, width)
    step = MACROBLOCK * max(1, BAND_PIXELS // (MACROBLOCK * width))
    result = np.empty_like(rgb)
    for top in range(0, height, step):
        band = simulate_band(planes(rgb[top : top + step]), top, shading, parameters)
        result[top : top + step] = cv2.merge(list((band[0] * white).round().cpu().numpy().astype(rgb.dtype)))
    return result
