"""One step of training, and everything that the next step depends on."""

from collections.abc import Mapping

import torch
from torch import Tensor

from ..errors import Chroma3dError
from ..network.model import Harmonizer
from .losses import confidence_loss, slice_frames, total_variation
from .recipes import Recipe
from .rendering import RenderingLoss
from .sampling import Draw
from .team import Team

BETAS = (0.9, 0.95)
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


class Trainer:
    def __init__(
        self, model: Harmonizer, recipe: Recipe, team: Team, rendering: RenderingLoss | None = None
    ) -> None:
        self.model, self.recipe, self.team = model.to(team.device).train(), recipe, team
        self.steps_done, self._rendering = 0, rendering
        self._shared = team.share(self.model)
        matrices = [parameter for parameter in model.parameters() if parameter.ndim > 1]
        others = [parameter for parameter in model.parameters() if parameter.ndim <= 1]
        groups = [{"params": matrices}, {"params": others, "weight_decay": 0.0}]
        self._optimizer = torch.optim.AdamW(groups, betas=BETAS, weight_decay=recipe.weight_decay, fused=True)

    def step(self, draw: Draw) -> dict[str, float]:
        """Learn from `draw`. Returns the loss and its terms, as means over the whole team's scenes."""
        terms = self._losses(draw)
        self._optimizer.zero_grad()
        terms["total"].backward()
        norm = torch.nn.utils.clip_grad_norm_(self.model.parameters(), MAX_GRADIENT_NORM, foreach=True)
        if not norm.isfinite():
            raise Chroma3dError(f"training diverged at step {self.steps_done + 1:,}; lower --learning-rate")
        for group in self._optimizer.param_groups:
            group["lr"] = self.recipe.rate_at(self.steps_done)
        self._optimizer.step()
        self.steps_done += 1
        means = self.team.total(torch.stack([*terms.values()]).detach()) / self.team.size
        return dict(zip(terms, means.tolist(), strict=True))

    def _losses(self, draw: Draw) -> dict[str, Tensor]:
        """Eq. 7 and its terms."""
        inputs, targets = draw.pairs(self.team.device)
        grids, confidence = predict(self._shared, inputs)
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

    def state(self) -> dict[str, Tensor]:
        tensors = {f"model/{name}": value for name, value in self.model.state_dict().items()}
        for index, moments in self._optimizer.state_dict()["state"].items():
            tensors |= {f"optimizer/{index}/{name}": value for name, value in moments.items()}
        return tensors | {"steps_done": torch.tensor(self.steps_done)}

    def restore(self, tensors: Mapping[str, Tensor]) -> None:
        weights: dict[str, Tensor] = {}
        moments: dict[int, dict[str, Tensor]] = {}
        for key, value in tensors.items():
            match key.split("/", 1):
                case ["model", name]:
                    weights[name] = value
                case ["optimizer", name]:
                    index, _, moment = name.partition("/")
                    moments.setdefault(int(index), {})[moment] = value
        self.model.load_state_dict(weights)
        self._optimizer.load_state_dict(self._optimizer.state_dict() | {"state": moments})
        self.steps_done = int(tensors["steps_done"])
