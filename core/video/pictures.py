"""From a decoded frame to the photo that a player shows: upright, with square pixels, in sRGB."""

from functools import cache

import av
import cv2
import numpy as np
from av.video.reformatter import ColorPrimaries, Colorspace, ColorTrc, Interpolation

from ..colour import to_encoded, to_linear
from ..photos.photo import Photo

_UNSPECIFIED = 2  # of a frame's matrix
_CAREFUL = Interpolation.BICUBIC | Interpolation.ACCURATE_RND | Interpolation.FULL_CHR_H_INT
_HDR = (ColorTrc.ARIB_STD_B67, ColorTrc.SMPTE2084)
_WHITE_NITS = 203  # of diffuse white in HDR, by ITU-R BT.2408
_KNEE = 0.5  # of that white: brighter light is compressed into what remains of the range
_TO_SRGB_PRIMARIES: dict[int, list[list[float]]] = {
    ColorPrimaries.BT2020: [
        [1.6605, -0.5876, -0.0729],
        [-0.1246, 1.1329, -0.0083],
        [-0.0182, -0.1006, 1.1188],
    ],
    ColorPrimaries.SMPTE432: [[1.2249, -0.2249, 0], [-0.0421, 1.0421, 0], [-0.0196, -0.0786, 1.0982]],
}


def is_hdr(frame: av.VideoFrame) -> bool:
    return frame.color_trc in _HDR


def photo_of(frame: av.VideoFrame, pixel_aspect: float) -> Photo:
    """With 16 bits if the frame has more than 8."""
    recoloured = is_hdr(frame) or frame.color_primaries in _TO_SRGB_PRIMARIES
    deep = frame.format.components[0].bits > 8
    matrix = None
    if frame.colorspace == _UNSPECIFIED and not frame.format.is_rgb:  # players go by the size
        is_hd = max(frame.width, frame.height) >= 1280 or min(frame.width, frame.height) > 576
        matrix = Colorspace.ITU709 if is_hd else Colorspace.ITU601
    rgb: np.ndarray = frame.to_ndarray(
        format="rgb48le" if deep or recoloured else "rgb24",
        src_colorspace=matrix,
        src_color_range=frame.color_range,
        interpolation=_CAREFUL,
        threads=1,
    )
    if recoloured:
        rgb = _in_srgb(rgb, frame, np.uint16 if deep else np.uint8)
    if frame.interlaced_frame:  # its two fields were taken at different moments
        rgb = rgb[::2]
    size = round(frame.width * pixel_aspect), frame.height
    if rgb.shape[1::-1] != size:
        rgb = cv2.resize(rgb, size, interpolation=cv2.INTER_CUBIC)
    halved = frame.format.chroma_height(2) == 1
    return Photo(np.ascontiguousarray(_upright(rgb, frame)), chroma_subsampling="420" if halved else "444")


def _upright(rgb: np.ndarray, frame: av.VideoFrame) -> np.ndarray:
    """The display matrix shows the stored (x, y) at (a x + c y, b x + d y)."""
    display = frame.side_data.get("DISPLAYMATRIX")
    if display is None:
        return rgb
    a, b, _, c, d = np.frombuffer(bytes(display), np.int32)[:5].tolist()
    if abs(b) > abs(a):
        rgb, a, d = rgb.swapaxes(0, 1), c, b
    return rgb[:: -1 if d < 0 else 1, :: -1 if a < 0 else 1]


def _in_srgb(rgb: np.ndarray, frame: av.VideoFrame, dtype: type[np.uint8 | np.uint16]) -> np.ndarray:
    """The same curve serves every frame, so it adds no flicker."""
    light = _light(frame.color_trc)[rgb]
    if frame.color_primaries in _TO_SRGB_PRIMARIES:
        light = cv2.transform(light, np.array(_TO_SRGB_PRIMARIES[frame.color_primaries]))
    if is_hdr(frame):
        peak = np.maximum(np.maximum(light[..., 0], light[..., 1]), np.maximum(light[..., 2], _KNEE))
        excess = peak - _KNEE
        light *= (1 - excess**2 / (excess + 1 - _KNEE) / peak)[..., None]  # all channels alike, to keep hues
    encoded = to_encoded(light.clip(0, 1), cv2.pow)
    return (encoded * np.iinfo(dtype).max).round().astype(dtype)


@cache
def _light(transfer: int) -> np.ndarray:
    """[65536] float32: the light of each 16-bit level, with white at 1. HDR is as in ITU-R BT.2100."""
    level = np.linspace(0, 1, 65536)
    if transfer == ColorTrc.ARIB_STD_B67:
        upper = (np.exp((level - 0.55991073) / 0.17883277) + 0.28466892) / 12
        light = 1000 * np.where(level <= 0.5, level**2 / 3, upper) ** 1.2 / _WHITE_NITS
    elif transfer == ColorTrc.SMPTE2084:
        power = level ** (1 / 78.84375)
        ratio = np.maximum(power - 0.8359375, 0) / (18.8515625 - 18.6875 * power)
        light = 10000 * ratio ** (1 / 0.1593017578125) / _WHITE_NITS
    else:
        light = to_linear(level)
    return light.astype(np.float32)
