"""Scoring the network on scenes that it never trains on, with the same variations every time."""

from dataclasses import dataclass, replace

import torch
from torch import Tensor

from ..network.model import Harmonizer
from .losses import psnr, slice_frames
from .recipes import Recipe
from .sampling import Corpus, Sampler
from .trainer import predict

DRAWS, SCENES_PER_DRAW, FRAMES = 16, 4, 5
PICTURED_SCENES = 6
SEED = 2**32  # of its own, so that runs with different seeds can be compared


@dataclass(frozen=True)
class Validation:
    psnr: float  # dB, the mean over frames
    input_psnr: float  # with no correction
    picture: Tensor  # [h, w, 3] in 0..1. A row a scene: reference, input, corrected, target, confidence


@torch.no_grad()
def validate(model: Harmonizer, held_out: Corpus, recipe: Recipe, device: torch.device) -> Validation:
    recipe = replace(recipe, batch=SCENES_PER_DRAW, frames=(FRAMES, FRAMES))
    sampler = Sampler(held_out, recipe, model.architecture.side, SEED)
    after, before, rows = [], [], []
    model.eval()
    for index in range(DRAWS):
        inputs, targets = sampler[index].pairs(device)
        grids, confidence = predict(model, inputs)
        corrected = slice_frames(grids, inputs[:, 1:])
        after.append(psnr(corrected, targets[:, 1:]))
        before.append(psnr(inputs[:, 1:], targets[:, 1:]))
        if index < PICTURED_SCENES:
            trust = slice_frames(confidence[:1, :1], inputs[:1, 1:2])[0, 0]
            grey = (trust / trust.max()).expand(-1, -1, 3)
            rows.append(torch.cat([inputs[0, 0], inputs[0, 1], corrected[0, 0], targets[0, 1], grey], 1))
    model.train()
    picture = torch.cat(rows).clamp(0, 1).cpu()
    return Validation(float(torch.cat(after).mean()), float(torch.cat(before).mean()), picture)
