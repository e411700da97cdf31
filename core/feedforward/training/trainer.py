"""The network as the shared training loop sees it: its steps, its validation and its weights file."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from ...city.dataset import CityScene
from ...training.learner import Learner, parameter_groups
from ...training.losses import psnr
from ...training.team import Team
from ...training.validation import PICTURED_SCENES, SEED, Validation
from ..blocks import Block
from ..model import Network
from ..weights import save_weights
from .losses import Objective
from .recipes import Recipe
from .sampling import Draw, Sampler

MAX_GRADIENT_NORM = 0.5
VALIDATION_DRAWS, VALIDATION_VIEWS = 32, 4


class Trainer(Learner[Network, Recipe, Draw]):
    def __init__(self, network: Network, objective: Objective, team: Team, *, shard: bool = False) -> None:
        """`shard` gives each process only its part of the weights, gradients and moments (FSDP)."""
        self.objective, recipe = objective, objective.recipe
        unfreeze(network, recipe.train_heads)
        heads = [network.camera_head, network.depth_head, network.gaussian_param_head]
        blocks = [module for module in network.aggregator.modules() if isinstance(module, Block)]
        super().__init__(network, recipe, team, MAX_GRADIENT_NORM, shards=[*blocks, *heads] if shard else ())

    def parameter_groups(self) -> list[dict[str, Any]]:
        network, recipe = self.model, self.recipe
        pretrained = (network.aggregator, network.camera_head, network.depth_head)
        return [
            *parameter_groups([network.gaussian_param_head], recipe.weight_decay),
            *parameter_groups(pretrained, recipe.weight_decay, recipe.backbone_share),
        ]

    def losses(self, draw: Draw) -> dict[str, Tensor]:
        examples = [example.to(self.team.device) for example in draw.examples]
        prediction = self.shared(torch.stack([example.pictures for example in examples]))
        scenes = [
            self.objective(self.model, prediction, scene, example) for scene, example in enumerate(examples)
        ]
        return {name: torch.stack([terms[name] for terms in scenes]).mean() for name in scenes[0]}

    def save_weights(self, path: Path, weights: Mapping[str, Tensor]) -> None:
        save_weights(path, weights, self.model.sizes, self.model.splatting)

    @torch.no_grad()
    def validate(self, scenes: Sequence[CityScene]) -> Validation | None:
        """Always against clean views in the reference's light, so that ablations can be compared.

        Every process takes part, as each may hold only a share of the weights.
        """
        if not scenes:
            return None
        count = min(VALIDATION_VIEWS, *(scene.views for scene in scenes))
        recipe = replace(self.recipe, batch=1, views=(count, count), targets="reference", transients=0.5)
        sampler = Sampler(scenes, recipe, self.model.sizes, SEED)
        after, before, rows = [], [], []
        for index in range(VALIDATION_DRAWS):
            example = sampler[index].examples[0].to(self.team.device)
            prediction = self.model(example.pictures[None])
            rgb, _ = self.objective.redraw(self.model, prediction, 0, prediction.rig())
            after.append(psnr(rgb[None, 1:], example.targets[None, 1:]))
            before.append(psnr(example.pictures[None, 1:], example.targets[None, 1:]))
            if index < PICTURED_SCENES:
                nearness = (1 / (1 + prediction.depth[0, 1, ..., None])).expand(-1, -1, 3)
                rows.append(torch.cat([*example.pictures[:2], rgb[1], example.targets[1], nearness], 1))
        return Validation(
            float(torch.cat(after).mean()), float(torch.cat(before).mean()), torch.cat(rows).cpu()
        )


def unfreeze(network: Network, heads_too: bool) -> Network:
    network.requires_grad_()
    for head in (network.camera_head, network.depth_head):
        head.requires_grad_(heads_too)
    return network
