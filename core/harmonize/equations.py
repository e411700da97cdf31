"""What each overlap says about its two photos' parameters: one Gauss-Newton step's normal equations.

Plain least squares is lowered by shrinking both photos' contrast, and along a chain of photos those losses
add up. So both Jacobians are taken at one colour, midway between the two photos'. A change that is common
to both then leaves the residual alone, and nothing is gained by it.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from ..colour import LUMA
from ..matching.overlap import Overlap, OverlapStack, stack_overlaps
from .light import modes_at
from .response import COUNT, Response

PAIRS_PER_BATCH = 8  # enough for numpy to release the GIL, few enough to stay in the cache
NOISE_FLOOR = 0.002  # of a patch's colour, in 0..1
CONTRAST_SCALE = 0.1  # a patch with this contrast is twice as uncertain as a plain one
INDEPENDENT_SAMPLES = 60  # errors are correlated: all the samples of a full overlap are worth about this many
OUTLIER_SCALE = 5.0  # the squared, whitened residual that halves a sample's weight


@dataclass(frozen=True)
class Equations:
    """Over the K parameters of a pair's first photo, then the K of its second."""

    hessian: np.ndarray  # [P, 2 K, 2 K]
    gradient: np.ndarray  # [P, 2 K]


def batch_evidence(overlaps: Sequence[Overlap]) -> list[OverlapStack]:
    starts = range(0, len(overlaps), PAIRS_PER_BATCH)
    return [stack_overlaps(overlaps[start : start + PAIRS_PER_BATCH]) for start in starts]


def linearize(evidence: OverlapStack, parameters: np.ndarray, in_colour: np.ndarray, count: int) -> Equations:
    """The equations for each photo's first `count` parameters. `in_colour` is [N] bool."""
    response = Response.of(parameters[evidence.pairs], modes_at(evidence.xy) if count == COUNT else None)
    shared = response.to_shared(evidence.rgb)  # [P, 2, 3, S]
    residual = shared[:, 0] - shared[:, 1]

    # A photo that is brightened has its noise amplified, and a clipped channel says nothing.
    amplified = (shared.mean(axis=2).clip(0) + 0.1) / (evidence.rgb.mean(axis=2) + 0.1)  # [P, 2, S]
    doubt = 1.9 + 0.1 * amplified[:, :, None] ** 2 + 1000 * evidence.clipped**2
    midway = shared[:, 0] - residual * (doubt[:, 0].sum(axis=1) / doubt.sum(axis=(1, 2)))[:, None]
    texture = ((evidence.contrast * amplified / CONTRAST_SCALE) ** 2).mean(axis=1, keepdims=True)
    precision = evidence.weight[:, None] / (doubt.sum(axis=1) / 4 + texture)

    whitening = _whitening(residual, precision, in_colour[evidence.pairs].all(axis=1))
    whitened = (whitening * residual[:, None]).sum(axis=2)
    worth = INDEPENDENT_SAMPLES * np.sqrt(evidence.extent[:, None]) / residual.shape[-1]
    robust = np.sqrt(worth / (1 + (whitened**2).sum(axis=1) / OUTLIER_SCALE))  # Cauchy's weights
    whitening *= robust[:, None, None]
    whitened *= robust[:, None]

    jacobian = response.jacobian(
        midway[:, None].repeat(2, axis=1), np.stack([whitening, -whitening], 1), count
    )
    jacobian = jacobian.reshape(len(jacobian), 2 * count, -1)
    gradient = jacobian @ whitened.reshape(len(jacobian), -1, 1)
    return Equations(jacobian @ jacobian.swapaxes(1, 2), gradient[..., 0])


def _whitening(residual: np.ndarray, precision: np.ndarray, in_colour: np.ndarray) -> np.ndarray:
    """[P, 3, 3, S] matrices that give residuals [P, 3, S] a unit variance.

    Shading and highlights move all three channels together, so brightness errs more than hue. Each pair's
    two scales are measured on its own residuals: pairs that agree badly count for little.
    """
    total = precision.sum(axis=1) + 1e-9
    brightness = (precision * residual).sum(axis=1) / total
    hue_error = (precision * (residual - brightness[:, None]) ** 2).sum(axis=1) / 2
    counted = total > 0.05 * total.max(axis=1, keepdims=True)
    # 0.45 and 0.69 are the medians of a mean of one and of two squared normal variables.
    brightness_variance = row_medians(brightness**2 * total / 3, counted) / 0.45 + NOISE_FLOOR**2
    hue_variance = row_medians(hue_error, counted) / 0.69 + NOISE_FLOOR**2 + 0.2 * brightness_variance

    along_grey = 1 - 1 / np.sqrt(1 + 3 * brightness_variance / hue_variance)
    shares = along_grey[:, None, None] * precision / total[:, None]
    matrices = np.eye(3, dtype=np.float32)[:, :, None] - shares[:, None]
    matrices *= np.sqrt(precision / hue_variance[:, None, None])[:, :, None]
    if not in_colour.all():
        scale = np.sqrt(precision.min(axis=1) / 3 / brightness_variance[:, None])
        matrices[~in_colour] = (LUMA[:, None] * scale[:, None, None])[~in_colour]
    return matrices


def row_medians(values: np.ndarray, counted: np.ndarray) -> np.ndarray:
    """[P]: the median of each row's counted values."""
    ordered = np.sort(np.where(counted, values, np.inf), axis=1)
    return ordered[np.arange(len(values)), counted.sum(axis=1) // 2]
