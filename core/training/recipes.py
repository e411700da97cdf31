"""How each preset is trained. Light to import: no torch."""

import math
from dataclasses import dataclass

from ..isp.presets import Preset

# Feature networks for eq. 6, as Hugging Face ids. The paper's is a VGG.
FEATURES, SMALLER_FEATURES = "timm/vgg16.tv_in1k", "timm/resnet18.a1_in1k"


@dataclass(frozen=True)
class Recipe:
    steps: int
    batch: int  # scenes in a step, over all processes
    frames: tuple[int, int]  # the fewest and the most of each scene, with its reference
    learning_rate: float  # at its peak
    warm_up: float  # the share of the steps in which it rises
    weight_decay: float
    isp: Preset
    single_share: float  # of paired scenes, those cut from a single photo, where there are both kinds
    unpaired_share: float  # of all scenes, those with the rendering loss, where there are both kinds
    report_every: int  # steps between validations, each with a checkpoint
    tv_weight: float = 0.5  # eq. 7
    rendering_weight: float = 0.1  # eq. 7

    def rate_at(self, step: int) -> float:
        """The learning rate of a step, counted from 0: a straight rise, then half a cosine."""
        rising = max(1, round(self.warm_up * self.steps))
        if step < rising:
            return self.learning_rate * (step + 1) / rising
        return (
            self.learning_rate * (1 + math.cos(math.pi * (step + 1 - rising) / (self.steps + 1 - rising))) / 2
        )


RECIPES = {
    "paper": Recipe(
        steps=70_000,
        batch=1,
        frames=(4, 24),
        learning_rate=1e-4,
        warm_up=0.03,
        weight_decay=0.05,
        isp=Preset.PAPER,
        single_share=0.2,
        unpaired_share=0.5,
        report_every=1000,
    ),
    "small": Recipe(
        steps=3200,
        batch=3,
        frames=(2, 9),
        learning_rate=3e-3,
        warm_up=0.03,
        weight_decay=0.01,
        isp=Preset.CAMERA,
        single_share=0.85,
        unpaired_share=0.1,
        report_every=400,
        tv_weight=0.1,
    ),
}
