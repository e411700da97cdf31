"""What training any network takes: a step of AdamW, and everything that the next step depends on."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from typing import Any, Generic, Protocol, TypeVar

import torch
from torch import Tensor, nn

from ..errors import Chroma3dError
from .team import Team, shard_like, whole

BETAS = (0.9, 0.95)


class Schedule(Protocol):
    @property
    def steps(self) -> int: ...

    @property
    def report_every(self) -> int: ...

    def rate_at(self, step: int) -> float: ...


ModelT = TypeVar("ModelT", bound=nn.Module)
RecipeT = TypeVar("RecipeT", bound=Schedule)
DrawT = TypeVar("DrawT")


class Learner(ABC, Generic[ModelT, RecipeT, DrawT]):
    """A subclass says what learns, and what its loss is."""

    def __init__(
        self, model: ModelT, recipe: RecipeT, team: Team, max_norm: float, shards: Sequence[nn.Module] = ()
    ) -> None:
        """Gradients are clipped to `max_norm`. For `shards`, see `Team.share`."""
        self.model, self.recipe, self.team, self.steps_done = model.train(), recipe, team, 0
        self.shared = team.share(model, shards)  # what a step calls
        groups = self.parameter_groups()
        self._max_norm, self._rate_shares = max_norm, [group.pop("rate_share") for group in groups]
        self._optimizer = torch.optim.AdamW(groups, betas=BETAS, fused=True)
        self._learning = [parameter for group in groups for parameter in group["params"]]

    @abstractmethod
    def parameter_groups(self) -> list[dict[str, Any]]:
        """From the function of that name."""

    @abstractmethod
    def losses(self, draw: DrawT) -> dict[str, Tensor]:
        """The loss, as `total`, and the terms to log. Each is a mean over this process's scenes."""

    def step(self, draw: DrawT) -> dict[str, float]:
        """Learn from `draw`. Returns the loss and its terms, as means over the whole team's scenes."""
        self._optimizer.zero_grad()
        terms = self.losses(draw)
        terms["total"].backward()
        if not whole(nn.utils.clip_grad_norm_(self._learning, self._max_norm, foreach=True)).isfinite():
            raise Chroma3dError(f"training diverged at step {self.steps_done + 1:,}; lower --learning-rate")
        for group, share in zip(self._optimizer.param_groups, self._rate_shares, strict=True):
            group["lr"] = share * self.recipe.rate_at(self.steps_done)
        self._optimizer.step()
        self.steps_done += 1
        means = self.team.total(torch.stack([*terms.values()]).detach()) / self.team.size
        return dict(zip(terms, means.tolist(), strict=True))

    def state(self) -> dict[str, Tensor]:
        """On the CPU, and the same however the weights are shared. All must call; only the leader gets it."""
        held = {f"model/{name}": value for name, value in self.model.state_dict().items()}
        for index, moments in self._optimizer.state_dict()["state"].items():
            held |= {f"optimizer/{index}/{name}": moments[name] for name in sorted(moments)}
        held["steps_done"] = torch.tensor(self.steps_done)
        gathered = ((name, whole(tensor)) for name, tensor in held.items())
        return {name: tensor.cpu().contiguous() for name, tensor in gathered if self.team.leads}

    def restore(self, tensors: Mapping[str, Tensor]) -> None:
        """From a `state`, of which each process keeps only its share."""
        own, weights = self.model.state_dict(), {}
        moments: dict[int, dict[str, Tensor]] = {}
        for key, value in tensors.items():
            match key.split("/", 1 if key.startswith("model/") else 2):  # a weight may have "/" in its name
                case ["model", name]:
                    weights[name] = shard_like(value, own[name])
                case ["optimizer", index, moment]:
                    share = value if moment == "step" else shard_like(value, self._learning[int(index)])
                    moments.setdefault(int(index), {})[moment] = share
        self.model.load_state_dict(weights)
        self._optimizer.load_state_dict(self._optimizer.state_dict() | {"state": moments})
        self.steps_done = int(tensors["steps_done"])


def parameter_groups(
    modules: Sequence[nn.Module], weight_decay: float, rate_share: float = 1.0
) -> list[dict[str, Any]]:
    """What is not frozen in `modules`, at a share of the learning rate. Gains and biases do not decay."""
    learning = [
        parameter for module in modules for parameter in module.parameters() if parameter.requires_grad
    ]
    return [
        {
            "params": [p for p in learning if p.ndim > 1],
            "weight_decay": weight_decay,
            "rate_share": rate_share,
        },
        {"params": [p for p in learning if p.ndim <= 1], "weight_decay": 0.0, "rate_share": rate_share},
    ]
