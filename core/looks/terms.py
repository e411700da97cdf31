"""The ways in which a new photo's light may change the Gaussians' colours, and how likely each is.

A change is linear in a [3 R + B, 3] matrix of coefficients. Each of R regions has a colour matrix, which
also acts on the harmonics, and each of B offsets adds a colour in proportion to a number per Gaussian.
The prior is Gaussian, over the flattened coefficients. Where a photo says nothing about a term, it stays
at its mean, and so what the photo does not show follows the terms that cover the whole scene.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch
from scipy.linalg import block_diag

from ...kernels.rasterize.inputs import SH_DC, Camera, Splats
from ..scene.layout import poses_of, subject_points, up_direction, viewing_distance

LUMA = np.array([0.299, 0.587, 0.114])
P = dict(
    chroma=0.4,
    tone=0.05,
    height=0.05,
    elev=0.08,
    sky=0.3,
    skygain=1.0,
    feat=1.0,
    stored=1.0,
    mean=1.0,
    sky0=2.5,
    sky1=4.0,
    nh=10,
    ne=10,
    nk=0,
    kern=0.05,
)


@dataclass(frozen=True)
class Terms:
    regions: torch.Tensor  # [G, R], 0 to 1
    offsets: torch.Tensor  # [G, B]
    mean: np.ndarray  # [3 R + B, 3]
    covariance: np.ndarray  # [9 R + 3 B, 9 R + 3 B]

    def applied(self, splats: Splats, coefficients: np.ndarray) -> Splats:
        rows = torch.from_numpy(coefficients).to(splats.sh_dc)
        count = self.regions.shape[1]
        matrices = (self.regions @ rows[: 3 * count].reshape(count, 9)).reshape(-1, 3, 3)
        change = (base_colours(splats)[:, None] @ matrices)[:, 0] + self.offsets @ rows[3 * count :]
        return replace(
            splats, sh_dc=splats.sh_dc + change / SH_DC, sh_rest=splats.sh_rest + splats.sh_rest @ matrices
        )


def base_colours(splats: Splats) -> torch.Tensor:
    """[G, 3], without the view-dependent part."""
    return SH_DC * splats.sh_dc + 0.5


def terms_of(
    splats: Splats, features: torch.Tensor, looks: np.ndarray, views: Sequence[Camera], camera: Camera
) -> Terms:
    """`looks` [V, 4 + K, 3] are the scene's own, at least one view is needed, and `camera` took the photo."""
    as_tensor = splats.means.new_tensor
    points, centres = subject_points(splats), poses_of(views)[1]
    distance, middle, up = viewing_distance(points, centres), np.median(points, axis=0), up_direction(views)
    away = (splats.means - as_tensor(middle)) / distance
    sky = ((away.norm(dim=1) - P["sky0"]) / (P["sky1"] - P["sky0"])).clamp(0, 1)[:, None]
    elevation = torch.nn.functional.normalize(splats.means - as_tensor(centres.mean(axis=0))) @ as_tensor(up)
    heights = np.quantile((points - middle) @ up / distance, [0.01, 0.99])
    luma = base_colours(splats) @ as_tensor(LUMA)

    ones = torch.ones_like(sky)
    blocks = [
        (ones, _offset_prior(np.eye(1) * 0.2**2)),
        (features, _offset_prior(P["feat"] * _feature_moments(looks))),
        (sky, _offset_prior(np.eye(1) * P["sky"] ** 2)),
        _curve(luma, 0, 1, 6, P["tone"], ones),
        _curve(away @ as_tensor(up), *heights, P["nh"], P["height"], 1 - sky),
        _curve(elevation, -0.2, 0.8, P["ne"], P["elev"], sky),
    ]
    offsets = torch.cat([values for values, _ in blocks], dim=1)
    covariance = block_diag(
        _matrix_prior(), P["skygain"] ** 2 * _matrix_prior(), *(prior for _, prior in blocks)
    )

    mean = np.zeros((len(covariance) // 3, 3))
    if len(looks):
        stored = np.zeros((len(looks), *mean.shape))
        stored[:, np.r_[0:3, 6 : 3 + looks.shape[1]]] = looks
        flat = stored.reshape(len(looks), -1)
        mean, covariance = (
            P["mean"] * stored.mean(axis=0),
            covariance + P["stored"] * flat.T @ flat / len(looks),
        )
    return Terms(torch.cat([ones, sky], dim=1), offsets, mean, covariance)


def _curve(
    values: torch.Tensor, low: float, high: float, knots: int, spread: float, weight: torch.Tensor
) -> tuple[torch.Tensor, np.ndarray]:
    """A smooth, piecewise linear function of [G] values, level beyond its ends: [G, knots], and its prior."""
    position = ((values - low) / max(high - low, 1e-6)).clamp(0, 1) * (knots - 1)
    hats = (1 - (position[:, None] - torch.arange(knots, device=values.device)).abs()).clamp(min=0)
    apart = np.subtract.outer(*[np.linspace(0, 1, knots)] * 2)
    return hats * weight, _offset_prior(spread**2 * np.exp(-abs(apart) / 0.3))


def _feature_moments(looks: np.ndarray) -> np.ndarray:
    """[K, K]: how the features vary together in the scene's looks, in whatever colour."""
    rows = looks[:, 4:]
    return np.einsum("vkc,vlc->kl", rows, rows) / max(3 * len(looks), 1)


def _offset_prior(between_terms: np.ndarray) -> np.ndarray:
    """Light changes brightness more than hue."""
    return np.kron(between_terms, np.ones((3, 3)) + P["chroma"] ** 2 * np.eye(3))


def _matrix_prior() -> np.ndarray:
    """[9, 9]: contrast is freest, then saturation and white balance; channels hardly mix otherwise."""
    contrast, saturation = np.eye(3), np.eye(3) - LUMA[:, None]
    balance = [0.15 * np.diag(channel) for channel in np.eye(3)]
    directions = np.array([0.5 * contrast, 0.4 * saturation, *balance]).reshape(-1, 9)
    return directions.T @ directions + 0.05**2 * np.eye(9)
