"""How far each step of the simulated camera may stray. Light to import: no torch."""

from dataclasses import dataclass
from enum import StrEnum

# The paper's exposure mixture: (mean, standard deviation) of a factor on linear light.
DAY, NIGHT, DAY_SHARE = (1.0, 0.2), (0.2, 0.1), 0.5
MIN_EXPOSURE = 0.03  # the night Gaussian reaches below zero


class Preset(StrEnum):
    CAMERA = "camera"
    PAPER = "paper"


@dataclass(frozen=True)
class Ranges:
    """Bounds of uniform draws. Those in stops are of log2 of a factor; one number r means -r to r."""

    warmth_stops: float = 0.3  # red up and blue down
    tint_stops: float = 0.1  # red and blue together
    gain_stops: tuple[float, float] = (-0.3, 0.3)
    gamma_stops: float = 0.25
    colour_mixing: float = 0.08  # each off-diagonal entry of the colour matrix

    # What the paper omits. Each effect is left out of some photos, as cameras differ in those too.
    effect_share: float = 0.0
    tone_slope_stops: tuple[float, float] = (-1.0, 0.6)
    local_tone: float = 0.45
    vignetting_stops: float = 1.2
    light_stops: float = 0.7
    light_colour_stops: float = 0.1
    black_point: float = 0.04
    white_point: float = 0.8
    shot_noise_stops: tuple[float, float] = (-16.0, -12.0)
    read_noise_stops: tuple[float, float] = (-13.0, -10.5)
    jpeg_quality: tuple[float, float] = (55, 95)


RANGES = {
    Preset.PAPER: Ranges(),
    Preset.CAMERA: Ranges(gain_stops=(-0.3, 0.9), effect_share=0.7),
}
