"""The Gaussians while they are learned: their steps, their limits, and how they multiply and die."""

import math
from collections.abc import Mapping

import torch
from torch import Tensor

from ...kernels.rasterize.inputs import Splats
from ...kernels.rasterize.outputs import Usage
from ..scene.looks import with_look
from .seeding import Seeds
from .table import Table

# Adam's rates. A mean's is in radians as seen from its camera, so near and far ones move alike in the picture.
MEAN_RATES = (4e-4, 2e-5)  # at the first step and the last
QUAT_RATE, SCALE_RATE, OPACITY_RATE = 3e-3, 1e-2, 5e-2
COLOUR_RATE, HARMONICS_RATE, FEATURE_RATE = 1e-2, 5e-4, 1e-2
LAST_RATE = 0.3

MIN_OPACITY = 0.02
MAX_ELONGATION = 4.0  # of the longest axis to the second; needles look right from one side only
MIN_SIZE, MAX_SIZE = 0.3, 0.1  # deviations: in pixels, and in distances from the camera
FEATURE_DECAY = 0.02
REST_DECAY = 0.0
_SPLIT_OFFSET, _SPLIT_SHRINK = 0.75, 0.66  # along the longest axis; together they keep its variance


class Cloud:
    def __init__(
        self, seeds: Seeds, sh_degree: int, feature_count: int, pixel_angle: float, device: torch.device
    ) -> None:
        splats, count = seeds.splats.map(lambda rows: rows.to(device)), len(seeds.splats)
        self._pixel_angle = pixel_angle
        self._distances = seeds.distances.to(device)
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
        self._tally = splats.sh_dc.new_zeros(3, count)  # since the last regrowth: pull, sightings, coverage

    def __len__(self) -> int:
        return len(self._table)

    @property
    def features(self) -> Tensor:
        return self._table["features"]

    def splats(self) -> Splats:
        names = ("quats_wxyz", "log_scales", "opacity_logits", "sh_dc", "sh_rest")
        return Splats(self._table["places"] * self._distances[:, None], *(self._table[name] for name in names))

    def in_look(self, look: Tensor) -> Splats:
        """The look may be cut short, to leave the features out."""
        return with_look(self.splats(), self.features[:, : len(look) - 4], look)

    def descend(self, usage: Usage, step: int, progress: float) -> None:
        """Spend the gradients of the view that filled `usage`."""
        first, last = MEAN_RATES
        ease = LAST_RATE**progress
        for name, rate in (
            ("places", first * (last / first) ** progress),
            ("quats_wxyz", QUAT_RATE * ease),
            ("log_scales", SCALE_RATE * ease),
            ("opacity_logits", OPACITY_RATE * ease),
            ("sh_dc", COLOUR_RATE * ease),
            ("sh_rest", HARMONICS_RATE * ease),
            ("features", FEATURE_RATE * ease),
        ):
            self._table.descend(name, rate, usage.visible, step)
        for total, amount in zip(self._tally, (usage.screen_gradient, usage.visible, usage.coverage), strict=True):
            total += amount

    @torch.no_grad()
    def restrain(self, progress: float) -> None:
        """Keep shapes within limits, and let what the views do not insist on fade."""
        log_scales = self._table["log_scales"]
        log_distances = self._distances[:, None].log()
        second = log_scales.sum(dim=1) - log_scales.amax(dim=1) - log_scales.amin(dim=1)
        ceiling = torch.minimum(second[:, None] + math.log(MAX_ELONGATION), log_distances + math.log(MAX_SIZE))
        log_scales.clamp_(max=ceiling).clamp_(min=log_distances + math.log(MIN_SIZE * self._pixel_angle))
        self._table["opacity_logits"].clamp_(max=6)
        self._table["features"].mul_(1 - FEATURE_DECAY * LAST_RATE**progress)
        self._table["sh_rest"].mul_(1 - REST_DECAY * LAST_RATE**progress)

    @torch.no_grad()
    def regrow(self, count: int, unwanted: Tensor) -> None:
        """Drop the faint and the [G] `unwanted`, then split those most pulled at until there are `count`."""
        pull, sightings, _ = self._tally
        alive = (self._table["opacity_logits"].sigmoid() > MIN_OPACITY) & ~unwanted
        longest = self._table["log_scales"].amax(dim=1).exp() / self._distances
        need = pull / sightings.clamp(min=1) * (alive & (longest > 2 * MIN_SIZE * self._pixel_angle))
        kept = alive.nonzero()[:, 0]
        wanted = min(max(count - len(kept), 0), int(need.count_nonzero()) // 3)
        parents = need[kept].topk(wanted).indices
        rows = torch.cat([kept, kept[parents]])
        self._table.take(rows)
        self._distances = self._distances[rows]
        self._tally = self._tally.new_zeros(3, len(rows))
        self._split(parents, torch.arange(len(kept), len(rows), device=rows.device))

    def coverage(self) -> Tensor:
        """[G]: the pixels that each has filled since the last regrowth, over all steps."""
        return self._tally[2]

    def state(self) -> dict[str, Tensor]:
        return self._table.state("gaussians") | {"distances": self._distances, "tally": self._tally}

    def restore(self, state: Mapping[str, Tensor]) -> None:
        self._table.restore(state, "gaussians")
        device = self._tally.device
        self._distances, self._tally = (state[name].to(device, copy=True) for name in ("distances", "tally"))

    def _split(self, parents: Tensor, copies: Tensor) -> None:
        """Move each pair of like rows apart, along their longest axis."""
        log_scales, places = self._table["log_scales"], self._table["places"]
        log_length, axis = log_scales[parents].max(dim=1)
        local = torch.nn.functional.one_hot(axis, 3).float()
        quats = torch.nn.functional.normalize(self._table["quats_wxyz"][parents])
        twice = 2 * torch.linalg.cross(quats[:, 1:], local)
        direction = local + quats[:, :1] * twice + torch.linalg.cross(quats[:, 1:], twice)
        offset = direction * (_SPLIT_OFFSET * log_length.exp() / self._distances[parents])[:, None]
        opacity = SPLIT_OPACITY * self._table["opacity_logits"][parents].sigmoid()
        for rows, sign in ((parents, 1), (copies, -1)):
            places[rows] += sign * offset
            log_scales[rows] += local * math.log(_SPLIT_SHRINK) + (1 - local) * math.log(OTHER_SHRINK)
            self._table["opacity_logits"][rows] = opacity.logit()
SPLIT_OPACITY=0.75
OTHER_SHRINK=0.9
