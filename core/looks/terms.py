"""The ways in which a new photo's light may change the Gaussians' colours, and how likely each is.

The change is a look (core/scene/looks.py) with F features: the scene's own, and more that are read off its
shape. Its [4 + F, 3] coefficients have a Gaussian prior. Where a photo says nothing about a term, it stays
at its mean, and so what the photo does not show follows the terms that cover the whole scene.
"""

from dataclasses import dataclass

import numpy as np
import torch
from scipy.linalg import block_diag
from torch import Tensor

from ...kernels.rasterize.inputs import Splats
from ..colour import LUMA_64
from ..scene.colours import base_colours, luma_of
from ..scene.layout import Layout
from ..scene.looks import with_look
from .sky import Sky, ramp

# Standard deviations of the prior, for colours from 0 to 1. Scores hardly move when one is halved or doubled.
_BRIGHTNESS, _SKY, _GROUND = 0.2, 0.3, 0.1
_DOUBTFUL_SKY = 0.03  # lets a white wall that was taken for sky go its own way
_CURVE = 0.05  # of the curves over luma, height and the sky's elevation
_HUE = 0.4  # of a change of brightness: light changes that more
_CONTRAST, _SATURATION, _BALANCE, _MIXING = 0.5, 0.4, 0.15, 0.05
_GROUND_MATRIX = 0.7  # of the whole scene's: lawns dry out, and paving gets wet or snowed on

_TONE_KNOTS, _KNOTS = 5, 8
_CURVE_MEMORY = 0.3  # of a curve's range: how far a change at one knot carries
_BELOW_EYES = (0.0, -0.03)  # sines of elevation, between which the ground sets in
_SKY_ELEVATIONS = (0.0, 0.8)


@dataclass(frozen=True)
class Terms:
    splats: Splats
    features: Tensor  # [G, F]
    mean: np.ndarray  # [4 + F, 3]
    covariance: np.ndarray  # of the flattened coefficients

    def applied(self, coefficients: np.ndarray) -> Splats:
        return with_look(self.splats, self.features, self.features.new_tensor(coefficients))


def terms_of(splats: Splats, features: Tensor, looks: np.ndarray, layout: Layout, sky: Sky) -> Terms:
    """`features` [G, K] and `looks` [V, 4 + K, 3] are the scene's own. K and V may be zero."""
    colours, elevations = base_colours(splats), layout.elevations(splats.means)
    heights = (splats.means - colours.new_tensor(layout.middle)) @ colours.new_tensor(layout.up)
    lowest, highest = np.quantile((layout.points - layout.middle) @ layout.up, [0.01, 0.99])
    air = sky.share[:, None]
    ground = ramp(elevations, *_BELOW_EYES)[:, None] * (1 - air)
    blocks = [
        (features, _in_any_colour(_feature_moments(looks))),
        (air, _in_any_colour(_SKY**2)),
        (sky.doubt[:, None], _in_any_colour(_DOUBTFUL_SKY**2)),
        (ground, _in_any_colour(_GROUND**2)),
        (ground * colours, _GROUND_MATRIX**2 * _matrix_prior()),
        _curve(luma_of(colours), 0, 1, _TONE_KNOTS, 1 - air),
        _curve(heights, lowest, highest, _KNOTS, 1 - air),
        _curve(elevations, *_SKY_ELEVATIONS, _KNOTS, air),
    ]
    covariance = block_diag(_matrix_prior(), _in_any_colour(_BRIGHTNESS**2), *(prior for _, prior in blocks))

    mean = np.zeros((len(covariance) // 3, 3))
    if len(looks):  # a new look is likely to be a mixture of the known ones
        known = np.pad(looks, ((0, 0), (0, len(mean) - looks.shape[1]), (0, 0)))
        flat = known.reshape(len(looks), -1)
        mean, covariance = known.mean(axis=0), covariance + flat.T @ flat / len(looks)
    return Terms(splats, torch.cat([values for values, _ in blocks], dim=1), mean, covariance)


def _curve(values: Tensor, low: float, high: float, knots: int, weight: Tensor) -> tuple[Tensor, np.ndarray]:
    """A smooth function of [G] values that levels off beyond its ends: [G, knots], and its prior."""
    position = (values - low) / max(high - low, 1e-6) * (knots - 1)
    distances = position.clamp(-knots, 2 * knots)[:, None] - torch.arange(knots, device=values.device)
    apart = np.subtract.outer(*[np.linspace(0, 1, knots)] * 2)
    prior = _in_any_colour(_CURVE**2 * np.exp(-abs(apart) / _CURVE_MEMORY))
    return (-(distances**2)).softmax(dim=1) * weight, prior


def _feature_moments(looks: np.ndarray) -> np.ndarray:
    """[K, K]: how the features vary together in the scene's looks, in whatever colour."""
    rows = looks[:, 4:]
    return np.einsum("vkc,vlc->kl", rows, rows) / max(3 * len(looks), 1)


def _in_any_colour(between_terms: np.ndarray | float) -> np.ndarray:
    """[3 T, 3 T], from a covariance of brightness of [T, T]."""
    return np.kron(between_terms, np.ones((3, 3)) + _HUE**2 * np.eye(3))


def _matrix_prior() -> np.ndarray:
    """[9, 9]: contrast is freest, then saturation and white balance; channels hardly mix otherwise."""
    contrast, saturation = np.eye(3), np.eye(3) - LUMA_64[:, None]
    balance = [_BALANCE * np.diag(channel) for channel in np.eye(3)]
    directions = np.array([_CONTRAST * contrast, _SATURATION * saturation, *balance]).reshape(-1, 9)
    return directions.T @ directions + _MIXING**2 * np.eye(9)
