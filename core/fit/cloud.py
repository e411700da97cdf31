"""The Gaussians while they are learned: their steps, their limits, and how they multiply and die."""

import math
from collections.abc import Mapping

import torch
from torch import Tensor

from ...kernels.rasterize.inputs import Splats
from ...kernels.rasterize.outputs import Usage
from .schedule import between
from .seeding import Seeds
from .table import Table

# Adam's rates, at the first step and the last. A place is a mean over its distance from the camera that
# seeded it, so near and far Gaussians move alike in the picture.
RATES = {
    "places": (3e-4, 2e-5),
    "quats_wxyz": (3e-3, 1e-3),
    "log_scales": (1e-2, 3e-3),
    "opacity_logits": (5e-2, 1.5e-2),
    "sh_dc": (1e-2, 3e-3),
    "sh_rest": (5e-4, 1.5e-4),
    "features": (1e-2, 3e-3),
}
FEATURE_DECAYS = (0.06, 0.02)  # so that what the reference does not see has the other views' mean look
MIN_OPACITY = 0.02
MAX_ELONGATION = 4.0  # of the longest axis to the second; needles look right from one side only
MIN_SIZE, MAX_SIZE = 0.3, 0.1  # deviations: in pixels, and in distances from the camera
_MAX_LOGIT = 6  # beyond it, opacity would have no gradient to come back by
_RESTRAIN_EVERY = 8  # steps
_SPLIT_OFFSET, _SPLIT_SHRINK = 0.75, 0.66  # along the longest axis; together they keep its variance
_SPLIT_NARROWING, _SPLIT_OPACITY = 0.9, 0.75  # so that two overlapping halves cover what the whole did


class Cloud:
    def __init__(
        self, seeds: Seeds, sh_degree: int, feature_count: int, pixel_angle: float, device: torch.device
    ) -> None:
        splats, count = seeds.splats.map(lambda rows: rows.to(device)), len(seeds.splats)
        self._pixel_angle = pixel_angle
        self._place_at(seeds.distances.to(device))
        self._table = Table(
            {
                "places": splats.means / self._distances[:, None],
                "quats_wxyz": splats.quats_wxyz,
                "log_scales": splats.log_scales,
                "opacity_logits": splats.opacity_logits,
                "sh_dc": splats.sh_dc,
                "sh_rest": splats.sh_dc.new_zeros(count, (sh_degree + 1) ** 2 - 1, 3),
                "features": splats.sh_dc.new_zeros(count, feature_count),
            }
        )
        self._tally = splats.sh_dc.new_zeros(
            2, count
        )  # since the last regrowth: pull in the picture, and sightings

    def __len__(self) -> int:
        return len(self._table)

    @property
    def features(self) -> Tensor:
        return self._table["features"]

    def splats(self, *, harmonics: bool = True) -> Splats:
        names = ("quats_wxyz", "log_scales", "opacity_logits", "sh_dc")
        sh_rest = self._table["sh_rest"] if harmonics else self._distances.new_empty(len(self), 0, 3)
        columns = {name: self._table[name] for name in names}
        return Splats(means=self._table["places"] * self._reach, sh_rest=sh_rest, **columns)

    def descend(self, usage: Usage, step: int, progress: float) -> None:
        """Spend the gradients of the view that filled `usage`."""
        for name, ends in RATES.items():
            self._table.descend(name, between(ends, progress), usage.visible, step)
        self._tally[0] += usage.screen_gradient
        self._tally[1] += usage.visible
        if step % _RESTRAIN_EVERY == 0:
            self._restrain(progress)

    def substantial(self) -> Tensor:
        """[G] bool: not too faint to matter."""
        return self._table["opacity_logits"].detach().sigmoid() > MIN_OPACITY

    def sighted(self) -> Tensor:
        """[G] bool: drawn by some step since the last regrowth."""
        return self._tally[1] > 0

    @torch.no_grad()
    def regrow(self, count: int, alive: Tensor) -> None:
        """Keep the [G] bool `alive`, and split those most pulled at until there are `count`."""
        pull, sightings = self._tally
        longest = self._table["log_scales"].amax(dim=1).exp() / self._distances
        need = pull / sightings.clamp(min=1) * (alive & (longest > 2 * MIN_SIZE * self._pixel_angle))
        kept = alive.nonzero()[:, 0]
        wanted = min(max(count - len(kept), 0), int(need.count_nonzero()) // 3)
        parents = need[kept].topk(wanted).indices
        rows = torch.cat([kept, kept[parents]])
        self._table.take(rows)
        self._place_at(self._distances[rows])
        self._tally = self._tally.new_zeros(2, len(rows))
        self._split(parents, torch.arange(len(kept), len(rows), device=rows.device))

    def state(self) -> dict[str, Tensor]:
        return self._table.state("gaussians") | {"distances": self._distances, "tally": self._tally}

    def restore(self, state: Mapping[str, Tensor]) -> None:
        self._table.restore(state, "gaussians")
        device = self._tally.device
        self._place_at(state["distances"].to(device, copy=True))
        self._tally = state["tally"].to(device, copy=True)

    def _place_at(self, distances: Tensor) -> None:
        self._distances = distances
        self._reach = distances[:, None].repeat(1, 3)  # torch is slow to broadcast along so short an axis

    @torch.no_grad()
    def _restrain(self, progress: float) -> None:
        log_scales = self._table["log_scales"]
        log_distances = self._distances[:, None].log()
        second = log_scales.sum(dim=1) - log_scales.amax(dim=1) - log_scales.amin(dim=1)
        ceiling = torch.minimum(
            second[:, None] + math.log(MAX_ELONGATION), log_distances + math.log(MAX_SIZE)
        )
        log_scales.clamp_(max=ceiling).clamp_(min=log_distances + math.log(MIN_SIZE * self._pixel_angle))
        self._table["opacity_logits"].clamp_(max=_MAX_LOGIT)
        self._table["features"].mul_(1 - between(FEATURE_DECAYS, progress))

    def _split(self, parents: Tensor, copies: Tensor) -> None:
        """Move each pair of like rows apart, along their longest axis."""
        log_scales, places = self._table["log_scales"], self._table["places"]
        log_length, axis = log_scales[parents].max(dim=1)
        local = torch.nn.functional.one_hot(axis, 3).float()
        quats = torch.nn.functional.normalize(self._table["quats_wxyz"][parents])
        twice = 2 * torch.linalg.cross(quats[:, 1:], local)
        direction = local + quats[:, :1] * twice + torch.linalg.cross(quats[:, 1:], twice)
        offset = direction * (_SPLIT_OFFSET * log_length.exp() / self._distances[parents])[:, None]
        opacity = _SPLIT_OPACITY * self._table["opacity_logits"][parents].sigmoid()
        for rows, sign in ((parents, 1), (copies, -1)):
            places[rows] += sign * offset
            log_scales[rows] += local * math.log(_SPLIT_SHRINK) + (1 - local) * math.log(_SPLIT_NARROWING)
            self._table["opacity_logits"][rows] = opacity.logit()
