"""A look from colours alone, for a photo that cannot be found in the scene."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from ...kernels.rasterize.inputs import Camera, Splats
from ..colour import LUMA_64
from ..photos.thumbnail import Thumbnail
from ..render.drawing import draw
from ..scene.colours import base_colours, luma_of, with_colours

_QUANTILES = np.linspace(0.02, 0.98, 13)
_TONES = np.linspace(0, 1, 17)
_STEEPEST = 2.0  # times the overall gain: a steeper curve would turn shading into bands
_TINT_WIDTH = 0.15  # of luma, over which tints are averaged
_GREYISH = 0.1  # chroma; stronger colours tell more of the subject than of the light
_GREY_PHOTO = 0.02  # chroma below which a photo is black and white


def with_statistics_of(splats: Splats, photo: Thumbnail, views: Sequence[Camera]) -> Splats:
    """With the photo's spread of luma, and its tint at each luma. Unchanged if the views show nothing."""
    pictures = [draw(splats, view) for view in views]
    ours = np.concatenate([picture.rgb[picture.alpha > 0.5] for picture in pictures]).clip(0, 1)
    if not len(ours):
        return splats
    theirs = photo.unit_rgb().reshape(-1, 3) if photo.valid is None else photo.unit_rgb()[photo.valid]
    old, new = _tone_curve(ours @ LUMA_64, theirs @ LUMA_64)
    gain = (new.mean() + 0.01) / (old.mean() + 0.01)
    saturation = min(gain, 1.0) * min(np.quantile(np.ptp(theirs, axis=1), 0.95) / _GREY_PHOTO, 1.0)

    colours = base_colours(splats).cpu()
    luma = luma_of(colours).numpy()
    toned = np.interp(luma, [-1, *old, 2], [new[0] - gain, *new, new[-1] + gain])
    chroma = colours.numpy() - luma[:, None] - _tint_at(luma, ours)
    colours = splats.sh_dc.new_tensor(toned[:, None] + saturation * chroma + _tint_at(toned, theirs))
    grey = luma_of(splats.sh_rest)[..., None]
    sh_rest = float(gain) * grey + float(saturation) * (splats.sh_rest - grey)
    return replace(with_colours(splats, colours), sh_rest=sh_rest)


def _tone_curve(ours: np.ndarray, theirs: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Two rising lists of luma: the quantiles of ours, and where they go."""
    old, new = np.quantile(ours, _QUANTILES), np.quantile(theirs, _QUANTILES)
    gain = (new.mean() + 0.01) / (old.mean() + 0.01)
    gentle = np.r_[0, np.minimum(np.diff(new), _STEEPEST * gain * np.diff(old)).cumsum()]
    return old, gentle + np.median(new - gentle)


def _tint_at(luma: np.ndarray, pixels: np.ndarray) -> np.ndarray:
    """[G, 3]: the usual chroma of those of the [P, 3] pixels that are about as bright as each of [G]."""
    pixels = pixels[:: len(pixels) // 20_000 + 1]
    theirs = pixels @ LUMA_64
    chroma = pixels - theirs[:, None]
    weights = np.exp(-0.5 * (np.subtract.outer(_TONES, theirs) / _TINT_WIDTH) ** 2)
    weights /= 1 + (np.ptp(chroma, axis=1) / _GREYISH) ** 2
    tints = weights @ chroma / weights.sum(axis=1, keepdims=True)
    greenness = (tints @ (-0.5, 1, -0.5)).clip(min=0)  # comes from plants, not from the light
    tints -= greenness[:, None] * (np.eye(3)[1] - LUMA_64[1])
    return np.column_stack([np.interp(luma, _TONES, channel) for channel in tints.T])
