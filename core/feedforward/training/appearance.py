"""The appearance augmentations of the Wild3R paper's appendix A. Pictures are [h, w, 3] float32 in 0..1."""

from dataclasses import dataclass

import cv2
import numpy as np
import simplejpeg

from ...colour import LUMA

JPEG_CHANCE, JPEG_QUALITY = 0.3, (50, 100)
NOISE_CHANCE, MAX_NOISE = 0.3, 0.03
JITTER_CHANCE, MAX_JITTER = 0.3, 0.1
GREY_CHANCE = 0.1


@dataclass(frozen=True)
class ColourChange:
    """The same function of a pixel's colour in any picture, so that the targets can share the reference's."""

    brightness: float = 1.0
    contrast: float = 1.0
    pivot: float = 0.0  # the grey that contrast leaves alone
    saturation: float = 1.0
    hue: float = 0.0  # in turns

    @classmethod
    def draw(cls, picture: np.ndarray, random: np.random.Generator) -> "ColourChange":
        lot = random.random()
        if lot < GREY_CHANCE:
            return cls(saturation=0.0)
        if lot >= GREY_CHANCE + JITTER_CHANCE:
            return cls()
        brightness, contrast, saturation, hue = random.uniform(-MAX_JITTER, MAX_JITTER, 4).tolist()
        pivot = (1 + brightness) * float((picture @ LUMA).mean())
        return cls(1 + brightness, 1 + contrast, pivot, 1 + saturation, hue)

    def __call__(self, picture: np.ndarray) -> np.ndarray:
        if self == ColourChange():
            return picture
        picture = self.pivot + self.contrast * (self.brightness * picture - self.pivot)
        grey = (picture @ LUMA)[..., None]
        picture = (grey + self.saturation * (picture - grey)).clip(0, 1)
        if self.hue:
            hsv = cv2.cvtColor(picture, cv2.COLOR_RGB2HSV)
            hsv[..., 0] = (hsv[..., 0] + 360 * self.hue) % 360
            picture = cv2.cvtColor(hsv, cv2.COLOR_HSV2RGB)
        return picture


def degraded(picture: np.ndarray, random: np.random.Generator) -> np.ndarray:
    """Perhaps compressed, and perhaps noisy. Targets never are."""
    if random.random() < JPEG_CHANCE:
        quality = int(random.integers(*JPEG_QUALITY, endpoint=True))
        levels = np.ascontiguousarray((picture * 255).round(), np.uint8)
        encoded = simplejpeg.encode_jpeg(levels, quality, colorsubsampling="420")
        picture = simplejpeg.decode_jpeg(encoded) / np.float32(255)
    if random.random() < NOISE_CHANCE:
        noise = random.uniform(0, MAX_NOISE) * random.standard_normal(picture.shape, np.float32)
        picture = (picture + noise).clip(0, 1)
    return picture
