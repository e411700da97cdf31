"""The harmonizing network as the shared training loop sees it."""

from typing import Any

import torch
from torch import Tensor

from ..network.model import Harmonizer
from .learner import Learner, parameter_groups
from .losses import confidence_loss, slice_frames, total_variation
from .recipes import Recipe
from .rendering import RenderingLoss
from .sampling import Draw
from .team import Team

MAX_GRADIENT_NORM = 1.0


def precision_for(device: torch.device) -> torch.dtype:
    """bfloat16 where a GPU has it in hardware. On most CPUs it is far slower than float32."""
    native = device.type == "cuda" and torch.cuda.is_bf16_supported(including_emulation=False)
    return torch.bfloat16 if native else torch.float32


def predict(model: torch.nn.Module, inputs: Tensor) -> tuple[Tensor, Tensor]:
    """Float32 grids and confidence grids for [B, 1 + N, S, S, 3], each scene's reference first."""
    planes, precision = inputs.movedim(-1, 2), precision_for(inputs.device)
    with torch.autocast(inputs.device.type, torch.bfloat16, enabled=precision == torch.bfloat16):
        prediction = model(planes[:, 1:], planes[:, 0])
    return prediction.grids.float(), prediction.confidence.float()


class Trainer(Learner[Harmonizer, Recipe, Draw]):
    def __init__(
        self, model: Harmonizer, recipe: Recipe, team: Team, rendering: RenderingLoss | None = None
    ) -> None:
        super().__init__(model, recipe, team, MAX_GRADIENT_NORM)
        self._rendering = rendering

    def parameter_groups(self) -> list[dict[str, Any]]:
        return parameter_groups([self.model], self.recipe.weight_decay)

    def losses(self, draw: Draw) -> dict[str, Tensor]:
        """Eq. 7 and its terms."""
        inputs, targets = draw.pairs(self.team.device)
        grids, confidence = predict(self.shared, inputs)
        frames = inputs[:, 1:].contiguous()
        corrected, trust = slice_frames(grids, frames), slice_frames(confidence, frames)
        # Masked rather than skipped, so that every weight has a gradient in every process.
        supervised = (confidence_loss(corrected, targets[:, 1:], trust) * draw.paired(frames.device)).mean()
        smoothness, rendered = total_variation(grids).mean(), grids.new_zeros(())
        for example, scene, colours in zip(draw.examples, inputs, corrected, strict=True):
            if self._rendering and example.views:
                rendered = rendered + self._rendering(example.views, scene[0], colours) / len(inputs)
        total = supervised + self.recipe.tv_weight * smoothness + self.recipe.rendering_weight * rendered
        return {
            "total": total,
            "confidence": supervised,
            "total_variation": smoothness,
            "rendering": rendered,
        }
