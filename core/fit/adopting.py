"""Seeds from Gaussians that something else made, such as the feed-forward network."""

import math
from dataclasses import replace

import torch

from ...kernels.rasterize.inputs import Splats
from .cloud import MIN_OPACITY
from .seeding import OPACITY, SEED_SHARE, Seeds
from .survey import Survey

ADOPTED_SHARE = 0.7  # of the seeds; the rest fill what these leave empty, such as the sides of wide photos


def adopt(splats: Splats, found: Survey, budget: int) -> Seeds:
    """A random sample of the solid ones before the sky, each grown to cover for those that it replaces."""
    centres = torch.stack([torch.from_numpy(view.pinhole.centre) for view in found.maps])
    near = (splats.means - centres.mean(dim=0)).norm(dim=1) < found.sky_distance / 2
    solid = (near & (splats.opacity_logits.sigmoid() > MIN_OPACITY)).nonzero()[:, 0]
    order = torch.randperm(len(solid), generator=torch.Generator().manual_seed(0))
    chosen = solid[order[: int(ADOPTED_SHARE * SEED_SHARE * budget)]]
    sample = splats.map(lambda rows: rows[chosen])
    growth = math.sqrt(max(len(solid), 1) / max(len(chosen), 1))  # they lie on surfaces
    seeds = replace(
        sample,
        log_scales=sample.log_scales + math.log(growth),
        opacity_logits=torch.full((len(sample),), OPACITY).logit(),
        sh_rest=sample.sh_rest[:, :0],
    )
    return Seeds(seeds, torch.cdist(sample.means, centres).amin(dim=1).clamp(min=0.01 * found.distance))
