"""One camera setting per photo. Drawing is apart from applying, so a draw can be saved or reused."""

from dataclasses import dataclass, fields
from typing import Any

import torch
from torch import Tensor

from .presets import DAY, DAY_SHARE, MIN_EXPOSURE, NIGHT, RANGES, Preset

LIGHT_POINTS = 3  # uneven light is a smooth surface through this many points each way


@dataclass(frozen=True)
class IspParameters:
    """For N photos, in the order of their use. Tensors stay on the CPU, wherever the photos are."""

    vignetting: Tensor  # [N] stops lost in the corners
    light: Tensor  # [N, 3, LIGHT_POINTS, LIGHT_POINTS] stops gained per channel, corner to corner
    exposure: Tensor  # [N] factor
    shot_noise: Tensor  # [N] variance per unit of signal
    read_noise: Tensor  # [N] standard deviation
    noise_seed: Tensor  # [N] int64
    white_balance: Tensor  # [N, 3] factors on the sensor's channels
    digital_gain: Tensor  # [N] factor
    colour_matrix: Tensor  # [N, 3, 3] on linear sRGB; rows sum to 1, so grey stays grey
    local_tone: Tensor  # [N] the share of large-scale contrast that is removed
    gamma: Tensor  # [N] exponent on encoded values
    tone_slopes: Tensor  # [N, 2] of the tone curve at black and at white, each in 0..3
    clipping: Tensor  # [N, 2] the encoded values that become black and white
    jpeg_quality: Tensor  # [N] 1 to 100, or 0 for no compression

    @classmethod
    def neutral(cls, count: int) -> "IspParameters":
        """Settings that change nothing."""
        return cls(
            vignetting=torch.zeros(count),
            light=torch.zeros(count, 3, LIGHT_POINTS, LIGHT_POINTS),
            exposure=torch.ones(count),
            shot_noise=torch.zeros(count),
            read_noise=torch.zeros(count),
            noise_seed=torch.zeros(count, dtype=torch.int64),
            white_balance=torch.ones(count, 3),
            digital_gain=torch.ones(count),
            colour_matrix=torch.eye(3).repeat(count, 1, 1),
            local_tone=torch.zeros(count),
            gamma=torch.ones(count),
            tone_slopes=torch.ones(count, 2),
            clipping=torch.tensor([0.0, 1.0]).repeat(count, 1),
            jpeg_quality=torch.zeros(count),
        )

    @classmethod
    def draw(cls, count: int, generator: torch.Generator, preset: Preset = Preset.CAMERA) -> "IspParameters":
        """Random settings from a CPU generator."""
        ranges, neutral = RANGES[preset], cls.neutral(count)

        def between(low: float, high: float, *shape: int) -> Tensor:
            return low + (high - low) * torch.rand(count, *shape, generator=generator)

        def within(bound: float, *shape: int) -> Tensor:
            return between(-bound, bound, *shape)

        def sometimes(**drawn: Tensor) -> dict[str, Tensor]:
            used = between(0, 1) < ranges.effect_share
            return {
                name: torch.where(used.view(-1, *[1] * (value.ndim - 1)), value, getattr(neutral, name))
                for name, value in drawn.items()
            }

        is_day, normal = between(0, 1) < DAY_SHARE, torch.randn(count, generator=generator)
        exposure = torch.where(is_day, DAY[0] + DAY[1] * normal, NIGHT[0] + NIGHT[1] * normal)
        warmth, tint = within(ranges.warmth_stops), within(ranges.tint_stops)
        mixing = within(ranges.colour_mixing, 3, 3)
        surface = (LIGHT_POINTS, LIGHT_POINTS)
        light = within(ranges.light_stops, 1, *surface) + within(ranges.light_colour_stops, 3, *surface)
        return cls(
            exposure=exposure.clamp(min=MIN_EXPOSURE),
            white_balance=torch.stack([tint + warmth, torch.zeros(count), tint - warmth], 1).exp2(),
            digital_gain=between(*ranges.gain_stops).exp2(),
            colour_matrix=mixing + torch.diag_embed(1 - mixing.sum(2)),
            gamma=within(ranges.gamma_stops).exp2(),
            **sometimes(vignetting=between(0, ranges.vignetting_stops)),
            **sometimes(light=light),
            **sometimes(
                shot_noise=between(*ranges.shot_noise_stops).exp2(),
                read_noise=between(*ranges.read_noise_stops).exp2(),
                noise_seed=torch.randint(2**31, (count,), generator=generator),
            ),
            **sometimes(local_tone=between(0, ranges.local_tone)),
            **sometimes(tone_slopes=between(*ranges.tone_slope_stops, 2).exp2()),
            **sometimes(
                clipping=torch.stack([between(0, ranges.black_point), between(ranges.white_point, 1)], 1)
            ),
            **sometimes(jpeg_quality=between(*ranges.jpeg_quality).round()),
        )

    def describe(self, photo: int) -> dict[str, Any]:
        """One photo's settings as plain numbers and lists."""
        return {field.name: getattr(self, field.name)[photo].tolist() for field in fields(self)}
