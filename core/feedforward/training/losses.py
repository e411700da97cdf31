"""Equations 1 and 2 of the Wild3R paper. Their sums are taken as means, as AnySplat's are.

V is a number of views.
"""

from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional

from ...training.features import Features
from ..gaussians import draw
from ..model import Network, Prediction
from ..poses import Rig
from .recipes import Recipe
from .sampling import Example

ROUND_DECAY = 0.6  # each of the camera head's rounds counts this much less than the next


@dataclass(frozen=True)
class Objective:
    recipe: Recipe
    features: Features | None
    device: torch.device  # the rasterizer's, which is the CPU where gsplat cannot run

    def __call__(
        self, network: Network, prediction: Prediction, scene: int, example: Example
    ) -> dict[str, Tensor]:
        """The loss of one of the prediction's scenes, and its terms before their weights."""
        recipe, truth, depth = self.recipe, example.rig(), prediction.depth[scene]
        rgb, drawn_depth = self.redraw(network, prediction, scene, prediction.rig(scene))
        known = example.depth > 0
        if recipe.targets == "inputs":
            known &= ~example.covered  # transients are to stay, and the city has no depth for them
        terms = {
            "colour": functional.mse_loss(rgb, example.targets),
            "perceptual": self.features.lpips(rgb, example.targets).mean()
            if self.features
            else rgb.new_zeros(()),
            "depth": depth_loss(depth, example.depth, known),
            "consistency": depth_loss(drawn_depth, depth, example.depth > 0),
            "camera": camera_loss(prediction.poses[:, scene], truth.poses()),
        }
        weights = (
            1,
            recipe.perceptual_weight,
            recipe.depth_weight,
            recipe.consistency_weight,
            recipe.camera_weight,
        )
        total = torch.stack(
            [weight * term for weight, term in zip(weights, terms.values(), strict=True)]
        ).sum()
        return {"total": total} | terms

    def redraw(self, network: Network, prediction: Prediction, scene: int, rig: Rig) -> tuple[Tensor, Tensor]:
        """Colours [V, h, w, 3] and accumulated depths [V, h, w]: all views' splats at each view's camera."""
        splats = network.splats(prediction, rig, scene).map(lambda tensor: tensor.to(self.device))
        drawn = [draw(splats, camera, network.splatting.background) for camera in rig.cameras()]
        rgb, depth = torch.stack([view.rgb for view in drawn]), torch.stack([view.depth for view in drawn])
        return rgb.to(prediction.depth.device), depth.to(prediction.depth.device)


def depth_loss(depth: Tensor, target: Tensor, known: Tensor) -> Tensor:
    """The squared error, but linear beyond the scene's own size, or the end of a street would rule it."""
    errors = 2 * functional.huber_loss(depth, target, reduction="none")
    return (errors * known).sum() / known.sum().clamp(min=1)


def camera_loss(rounds: Tensor, poses: Tensor) -> Tensor:
    """From [rounds, V, 9] and the true [V, 9]."""
    errors = functional.huber_loss(rounds, poses.expand_as(rounds), reduction="none").mean((1, 2))
    return (errors * ROUND_DECAY ** torch.arange(len(rounds), device=rounds.device).flip(0)).mean()
