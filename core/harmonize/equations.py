"""What each overlap says about its two photos' parameters: one Gauss-Newton step's normal equations.

Plain least squares is lowered by shrinking both photos' contrast, and along a chain of photos those losses
add up. So both Jacobians are taken at one colour, midway between the two photos'. A change that is common
to both then leaves the residual alone, and nothing is gained by it.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from ..matching.overlap import Overlap
from .light import modes_at
from .response import COUNT, LUMA, Response

import os
def T(n,d): return float(os.environ.get(n,d))
NOISE_FLOOR = T('NF',0.002)  # of a patch's colour, in 0..1
CONTRAST_SCALE = T('CS',0.04)  # a patch with this contrast is twice as uncertain as a plain one
INDEPENDENT_SAMPLES = T('IS',40)  # an overlap's errors are correlated: all its samples are worth about this many
OUTLIER_SCALE = T('OS',5.0)  # the squared, whitened residual that halves a sample's weight


@dataclass(frozen=True)
class Evidence:
    """P overlaps, stacked. The fields are those of `Overlap`."""

    pairs: np.ndarray  # [P, 2]
    xy: np.ndarray
    rgb: np.ndarray
    contrast: np.ndarray
    clipped: np.ndarray
    weight: np.ndarray
    in_colour: np.ndarray  # [P] bool: False if either photo is black and white

    @classmethod
    def stack(cls, overlaps: Sequence[Overlap], in_colour: np.ndarray) -> "Evidence":
        pairs = np.array([overlap.pair for overlap in overlaps])
        names = ("xy", "rgb", "contrast", "clipped", "weight")
        arrays = {name: np.stack([getattr(overlap, name) for overlap in overlaps]) for name in names}
        return cls(pairs, **arrays, in_colour=in_colour[pairs].all(axis=1))


@dataclass(frozen=True)
class Equations:
    """Over the K parameters of a pair's first photo, then the K of its second."""

    hessian: np.ndarray  # [P, 2 K, 2 K]
    gradient: np.ndarray  # [P, 2 K]


def linearize(evidence: Evidence, parameters: np.ndarray, count: int) -> Equations:
    """The equations for each photo's first `count` parameters."""
    response = Response.of(parameters[evidence.pairs], modes_at(evidence.xy) if count == COUNT else None)
    shared = response.to_shared(evidence.rgb)  # [P, 2, 3, S]
    residual = shared[:, 0] - shared[:, 1]

    # A photo that is brightened has its noise amplified, and a clipped channel says nothing.
    amplified = (shared.mean(axis=2, keepdims=True).clip(0) + 0.1) / (evidence.rgb.mean(axis=2, keepdims=True) + 0.1)
    doubt = 1 + amplified**2 + 1000 * evidence.clipped**2 + T('BL',10) * (1 - evidence.rgb / 0.012).clip(0)
    midway = shared[:, 0] - residual * doubt[:, 0] / doubt.sum(axis=1)
    texture = ((evidence.contrast * amplified[:, :, 0]) ** 2).mean(axis=1, keepdims=True) / CONTRAST_SCALE**2
    precision = evidence.weight[:, None] / (doubt.sum(axis=1) / 4 + texture)

    whitening = _whitening(residual, precision, evidence.in_colour)
    whitened = (whitening * residual[:, None]).sum(axis=2)
    robust = np.sqrt(INDEPENDENT_SAMPLES / residual.shape[-1] / (1 + (whitened**2).sum(axis=1) / OUTLIER_SCALE))
    whitening *= robust[:, None, None]
    whitened *= robust[:, None]

    jacobian = response.jacobian(midway[:, None].repeat(2, axis=1), np.stack([whitening, -whitening], 1), count)
    jacobian = jacobian.reshape(len(jacobian), 2 * count, -1)
    gradient = jacobian @ whitened.reshape(len(jacobian), -1, 1)
    return Equations(jacobian @ jacobian.swapaxes(1, 2), gradient[..., 0])


def _whitening(residual: np.ndarray, precision: np.ndarray, in_colour: np.ndarray) -> np.ndarray:
    """[P, 3, 3, S] matrices that give residuals [P, 3, S] a unit variance.

    Shading and highlights move all three channels together, so brightness errs far more than hue. Each
    pair's two scales are measured on its own residuals: pairs that agree badly count for little.
    """
    total = precision.sum(axis=1) + 1e-9
    brightness = (precision * residual).sum(axis=1) / total
    hue_error = (precision * (residual - brightness[:, None]) ** 2).sum(axis=1) / 2
    typical = total / 3
    counted = typical > 0.05 * typical.max(axis=1, keepdims=True)
    hue_variance = _median(hue_error, counted) / 0.69 + NOISE_FLOOR**2
    brightness_variance = _median(brightness**2 * typical, counted) / 0.45 + NOISE_FLOOR**2

    along_grey = 1 - 1 / np.sqrt(1 + 3 * brightness_variance / hue_variance)
    shares = along_grey[:, None, None] * precision / total[:, None]
    matrices = np.eye(3, dtype=np.float32)[:, :, None] - shares[:, None]
    matrices *= np.sqrt(precision / hue_variance[:, None, None])[:, :, None]
    if not in_colour.all():
        scale = np.sqrt(precision.min(axis=1) / 3 / brightness_variance[:, None])
        matrices[~in_colour] = (LUMA[:, None] * scale[:, None, None])[~in_colour]
    return matrices


def _median(values: np.ndarray, counted: np.ndarray) -> np.ndarray:
    """[P]: the median of each row's counted values."""
    ordered = np.sort(np.where(counted, values, np.inf), axis=1)
    return ordered[np.arange(len(values)), counted.sum(axis=1) // 2]
