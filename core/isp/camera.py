"""Retaking photos with another camera setting (section 3.4 of the CHROMA paper, and more).

A photo is unprocessed to the linear signal of a typical sensor, exposed again, and processed again.
Steps that no photo of the batch uses are skipped.
"""

import torch
from torch import Tensor
from torch.nn import functional

from . import jpeg
from .colour import log_luminance, mix, power, to_encoded, to_linear
from .parameters import IspParameters
from .shading import MAP_SIDE, Shading

# A sensor's channels overlap more than sRGB's do. Rows sum to 1: white is already balanced.
SRGB_TO_SENSOR = torch.tensor([[0.66, 0.28, 0.06], [0.09, 0.74, 0.17], [0.03, 0.27, 0.70]])
SENSOR_TO_SRGB = SRGB_TO_SENSOR.inverse()


def simulate_isp(images: Tensor, parameters: IspParameters) -> Tensor:
    """[N, h, w, 3] float32 sRGB in 0..1, on any device, to the same.

    A photo's result does not depend on the rest of the batch. Its noise depends on the kind of device.
    """
    planes = images.permute(0, 3, 1, 2).contiguous()
    overview = functional.adaptive_avg_pool2d(planes, MAP_SIDE)
    # Half precision would band the shadows.
    with torch.autocast("cpu", enabled=False), torch.autocast("cuda", enabled=False):
        shading = Shading.plan(overview, parameters, *planes.shape[2:])
        return simulate_band(planes, 0, shading, parameters).permute(0, 2, 3, 1).contiguous()


def simulate_band(planes: Tensor, top: int, shading: Shading, parameters: IspParameters) -> Tensor:
    """Process [N, 3, rows, w], the photos' rows from `top`, which is a multiple of `jpeg.MACROBLOCK`."""
    rows = range(top, top + planes.shape[2])
    scene = to_linear(planes)
    sensor = mix(SRGB_TO_SENSOR * parameters.exposure.view(-1, 1, 1), scene)
    if parameters.vignetting.any() or parameters.light.any():
        sensor = sensor * shading.enlarge(shading.light.exp2(), rows)
    sensor = _add_noise(sensor, top, parameters)

    gains = parameters.white_balance * parameters.digital_gain[:, None]
    linear = mix(parameters.colour_matrix @ SENSOR_TO_SRGB * gains[:, None], sensor)
    if parameters.local_tone.any():
        slope, offset = shading.enlarge(shading.local_tone, rows).split(1, dim=1)
        linear = linear * (slope * log_luminance(scene) + offset).exp2()
    return _compress(_shape_tones(to_encoded(linear.clamp(0, 1)), parameters), parameters)


def _add_noise(sensor: Tensor, top: int, parameters: IspParameters) -> Tensor:
    noisy = (parameters.shot_noise + parameters.read_noise).nonzero().flatten().tolist()
    for photo in noisy:
        generator = torch.Generator(sensor.device).manual_seed(int(parameters.noise_seed[photo]) + top)
        shot, read = float(parameters.shot_noise[photo]), float(parameters.read_noise[photo])
        spread = (sensor[photo] * shot + read**2).sqrt()
        sensor[photo] += spread * torch.randn(spread.shape, generator=generator, device=sensor.device)
    return sensor


def _shape_tones(encoded: Tensor, parameters: IspParameters) -> Tensor:
    def per_photo(values: Tensor) -> Tensor:
        return values.to(encoded).view(-1, 1, 1, 1)

    x = power(encoded, per_photo(parameters.gamma))
    if (parameters.tone_slopes != 1).any():
        # The cubic through black and white with these slopes. It never falls while they are in 0..3.
        toe, shoulder = map(per_photo, parameters.tone_slopes.T)
        x = x * (toe + x * (3 - 2 * toe - shoulder + x * (toe + shoulder - 2)))
    black, white = map(per_photo, parameters.clipping.T)
    return ((x - black) / (white - black)).clamp(0, 1)


def _compress(encoded: Tensor, parameters: IspParameters) -> Tensor:
    chosen = parameters.jpeg_quality.nonzero().flatten()
    if len(chosen):
        encoded[chosen] = jpeg.compress(encoded[chosen], parameters.jpeg_quality[chosen])
    return encoded
