"""Between a file's interleaved samples, [h, w, c] with c from 1 to 4, and a photo's `rgb` and `alpha`."""

import numpy as np

from .formats import PhotoFormat
from .photo import Metadata, Photo

_LUMA_WEIGHTS = (19595, 38470, 7471)  # 0.299, 0.587 and 0.114 in 1/65536ths; they sum to exactly one


def photo_from_samples(
    samples: np.ndarray, format: PhotoFormat, metadata: Metadata, *, premultiplied: bool = False
) -> Photo:
    """`samples` is grey [h, w], or [h, w, c]: grey, grey and alpha, RGB or RGBA."""
    samples = np.atleast_3d(samples)
    grey = samples.shape[2] < 3
    alpha = samples[..., -1].copy() if samples.shape[2] in (2, 4) else None
    rgb = _interleave([samples[..., 0]] * 3) if grey else _first_three(samples)
    if premultiplied and alpha is not None:
        _divide_by_alpha(rgb, alpha)
    return Photo(rgb, alpha, grey, format, metadata)


def samples_of(photo: Photo) -> np.ndarray:
    """[h, w, c], C-contiguous. Plain RGB is not copied."""
    if not photo.grey and photo.alpha is None:
        return np.ascontiguousarray(photo.rgb)
    planes = [luma(photo.rgb)] if photo.grey else [photo.rgb[..., channel] for channel in range(3)]
    return _interleave(planes if photo.alpha is None else [*planes, photo.alpha])


def luma(rgb: np.ndarray) -> np.ndarray:
    """[h, w, 3] to [h, w] of the same dtype; exact where the channels are equal."""
    total = np.full(rgb.shape[:2], 1 << 15, np.uint32)
    for channel, weight in enumerate(_LUMA_WEIGHTS):
        total += rgb[..., channel] * np.uint32(weight)
    total >>= 16
    return total.astype(rgb.dtype)


def rescale(samples: np.ndarray, bits: int, dtype: type[np.uint8] | type[np.uint16]) -> np.ndarray:
    """Samples of `bits` bits, rounded to the whole range of `dtype`."""
    if samples.dtype == dtype and bits == np.iinfo(dtype).bits:
        return samples
    table = np.rint(np.linspace(0, np.iinfo(dtype).max, 1 << bits)).astype(dtype)
    return table[samples]


def to_8_bits(samples: np.ndarray) -> np.ndarray:
    return rescale(samples, 8 * samples.itemsize, np.uint8)


def cmyk_to_srgb(inks: np.ndarray, icc_profile: bytes | None) -> np.ndarray:
    """[h, w, 4] amounts of ink to [h, w, 3] of the same dtype, through the press's profile if any."""
    if icc_profile is None or colour_space(icc_profile) != "CMYK":
        full = np.iinfo(inks.dtype).max
        paper = (full - inks[..., :3]).astype(np.uint32) * (full - inks[..., 3:])
        return ((paper + full // 2) // full).astype(inks.dtype)

    import imagecodecs

    return imagecodecs.cms_transform(
        inks, icc_profile, imagecodecs.cms_profile("srgb"), colorspace="cmyk", outcolorspace="rgb"
    )


def colour_space(icc_profile: bytes) -> str:
    """The kind of samples that a profile describes: RGB, GRAY, CMYK..."""
    return icc_profile[16:20].decode("latin-1").strip()


def _first_three(samples: np.ndarray) -> np.ndarray:
    if samples.shape[2] == 3 and samples.flags.c_contiguous:
        return samples
    return _interleave([samples[..., channel] for channel in range(3)])


def _interleave(planes: list[np.ndarray]) -> np.ndarray:
    """Plane by plane is several times faster in numpy than copying pixels of three samples."""
    samples = np.empty((*planes[0].shape, len(planes)), planes[0].dtype)
    for channel, plane in enumerate(planes):
        samples[..., channel] = plane
    return samples


def _divide_by_alpha(rgb: np.ndarray, alpha: np.ndarray) -> None:
    full = np.iinfo(alpha.dtype).max
    partial = (alpha > 0) & (alpha < full)
    rgb[partial] = np.minimum(np.rint(rgb[partial] * (full / alpha[partial, None])), full)
