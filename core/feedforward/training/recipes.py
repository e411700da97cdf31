"""How each preset is trained. Light to import: no torch."""

import math
from dataclasses import dataclass
from typing import Literal

from ...training.recipes import FEATURES

NO_FEATURES = "none"
FINAL_SHARE = 0.1  # of the peak learning rate


@dataclass(frozen=True)
class Recipe:
    """The defaults are the Wild3R paper's, or AnySplat's where that says nothing."""

    steps: int = 30_000
    batch: int = 1  # scenes in a step, over all processes
    views: tuple[int, int] = (2, 24)  # the fewest and the most of each scene, with its reference
    learning_rate: float = 2e-4  # the Gaussian head's, at its peak
    backbone_share: float = 0.1  # of that rate, for all else that learns
    warm_up: float = 1 / 30  # the share of the steps in which it rises
    weight_decay: float = 0.05
    report_every: int = 1000  # steps between validations, each with a checkpoint
    targets: Literal["reference", "inputs"] = "reference"  # clean and in its light; or table 3(b)
    transients: float = 0.5  # the chance that a view shows some; 0 is table 3(c)
    train_heads: bool = False  # the depth and camera heads too, as in table 7
    features: str = FEATURES  # the perceptual loss's network
    perceptual_weight: float = 0.05  # eq. 1
    depth_weight: float = 0.2  # eq. 2, like the next two
    consistency_weight: float = 0.02
    camera_weight: float = 2.0

    def rate_at(self, step: int) -> float:
        """The learning rate of a step, counted from 0: a straight rise, then half a cosine."""
        rising = max(1, round(self.warm_up * self.steps))
        if step < rising:
            return self.learning_rate * (step + 1) / rising
        falling = (1 + math.cos(math.pi * (step + 1 - rising) / max(1, self.steps - rising))) / 2
        return self.learning_rate * (FINAL_SHARE + (1 - FINAL_SHARE) * falling)


RECIPES = {
    "paper": Recipe(),
    "tiny": Recipe(
        steps=4000,
        batch=4,
        views=(2, 2),
        learning_rate=2e-3,
        backbone_share=0.5,
        train_heads=True,
        features=NO_FEATURES,
        depth_weight=0.01,  # a twentieth of the paper's, like the next two, so that colour leads
        consistency_weight=0.001,
        camera_weight=0.1,
    ),
}
