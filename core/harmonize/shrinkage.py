"""Shrinking corrections by what their matches cannot tell from a change of viewpoint.

Cloth, wood and paper look brighter from one side than from another. A pair that stands far apart measures
that along with its cameras' exposures, and the error adds up along a chain. It is modelled as a Gaussian
random walk over the graph of overlaps, whose steps are as large as each pair's leftover scatter. Then:

1. The drift that neighbours share is estimated from the photos that seem to need no change, and taken off.
2. A change no larger than its uncertainty is dropped, by the non-negative garrote (Breiman 1995).

Where many photos overlap closely, the uncertainty is next to nothing, and so is the effect.
N counts the cameras, and S samples. Brightness is the logarithm of an encoded value.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from ..sfm.matching import Pair
from .correspondences import Overlap, OverlapBatch, parallax, weighted_median
from .residual_field import SolvedColours


@dataclass(frozen=True)
class ShrinkageConfig:
    """How uncertain matches are, and what is expected of a photo that needs no change."""

    samples: int = 96  # of each overlap
    least_moved: float = 0.02  # of a pair's variance, that is left where the viewpoint stays
    usual_change: float = 0.07  # in brightness, between photos that were taken alike
    usual_offset: float = 0.04  # of those photos, as a whole, from the reference
    other_changes: float = 1.0  # the flat density of all the rest, where that Gaussian's is 1 / usual_change
    reweightings: int = 6
    max_gloss: float = 0.08  # in brightness: the most that is put down to the viewpoint
    deviations: float = 1.5  # of the error against the reference, within which no change is as likely
    local_deviations: float = 6  # of that against the neighbours, by which a photo may be left to differ
    colour_share: float = 0.6  # of that shrinking, for all but brightness, which gloss changes most


@dataclass(frozen=True)
class Shrinkage:
    """Blends each camera's corrected colours with those that it had."""

    corrected: np.ndarray  # [N] float32, the two weights
    original: np.ndarray

    def __call__(self, camera: int, rgb: np.ndarray, mapped: np.ndarray) -> np.ndarray:
        """Shrink the change from colours `rgb` to the `mapped` ones."""
        return self.corrected[camera] * mapped + self.original[camera] * rgb

    @classmethod
    def of(
        cls,
        changes: Sequence[tuple[np.ndarray, np.ndarray]],
        variances: Mapping[Pair, float],
        is_anchor: np.ndarray,
        is_changed: np.ndarray,
        config: ShrinkageConfig,
    ) -> "Shrinkage":
        """Weigh each camera's correction against its uncertainty.

        Args:
            changes: Each camera's colours [3, S], before and after its correction.
            variances: Of the brightness that each overlap measures.
            is_anchor: [N] bool, cameras that are taken as they are. Overlaps lead to one from every other.
            is_changed: [N] bool, those whose exposure is known to differ from the reference's.
        """
        free = ~is_anchor
        gain, rest = np.array([_split_change(*change) for change in changes])[free].T
        precision = graph_laplacian(variances, len(changes))[np.ix_(free, free)]
        left = gain - _drift(precision, gain, rest, is_changed[free], config)
        doubt = np.minimum(
            config.deviations * np.sqrt(np.linalg.inv(precision).diagonal()),
            config.local_deviations / np.sqrt(precision.diagonal()),
        ).clip(0, config.max_gloss)
        dropped = np.minimum(doubt / (np.hypot(left, rest) + 1e-9), 1) ** 2 * ~is_changed[free]
        taken = (gain - (1 - dropped) * left).clip(-config.max_gloss, config.max_gloss)

        corrected, original = np.ones(len(changes), np.float32), np.zeros(len(changes), np.float32)
        corrected[free] = np.exp(-taken) * (1 - config.colour_share * dropped)
        original[free] = np.exp(gain - taken) * config.colour_share * dropped
        return cls(corrected, original)


def pair_variances(
    overlaps: Sequence[Overlap], solved: SolvedColours, config: ShrinkageConfig
) -> dict[Pair, float]:
    """Estimate the variance of each pair's difference in brightness, from what the solution leaves.

    Gloss moves all of a pair's samples at once, so it is not divided by their number.
    """
    variances: dict[Pair, float] = {}
    for start in range(0, len(overlaps), 256):
        some = overlaps[start : start + 256]
        batch = OverlapBatch.stack(some, config.samples)
        first, second = np.log(
            solved(batch.pairs, batch.rgb, batch.xy).clip(0, 1).mean(axis=2) + 0.05
        ).swapaxes(0, 1)
        scatter = weighted_median(abs(first - second), batch.weight * batch.subject + 1e-9)
        own = (parallax(batch).clip(0, 1) ** 2 + config.least_moved) * (
            scatter * (1 - batch.extent)
        ) ** 2 + 1e-10
        for overlap, variance in zip(some, own.tolist(), strict=True):
            variances[overlap.pair] = 1 / (1 / variances.get(overlap.pair, np.inf) + 1 / variance)
    return variances


def graph_laplacian(variances: Mapping[Pair, float], count: int) -> np.ndarray:
    """Build the precision matrix [N, N] of values whose differences are measured with these variances.

    Without the anchors' rows and columns, its inverse holds each node's effective resistance to them: a
    variance that adds up along a chain, and falls with every other way round.
    """
    laplacian = np.zeros((count, count))
    for pair, variance in variances.items():
        laplacian[np.ix_(pair, pair)] += np.array([[1, -1], [-1, 1]]) / variance
    return laplacian


def _split_change(rgb: np.ndarray, mapped: np.ndarray) -> tuple[float, float]:
    """Measure a change of colours [3, S]: in brightness, and what that leaves as a share of their level."""
    before, after = (float(each.clip(0, 1).mean()) + 1e-3 for each in (rgb, mapped))
    return np.log(after / before), float(np.sqrt(np.mean((mapped.clip(0, 1) / after - rgb / before) ** 2)))


def _drift(
    precision: np.ndarray, gain: np.ndarray, rest: np.ndarray, is_changed: np.ndarray, config: ShrinkageConfig
) -> np.ndarray:
    """Find the most likely random walk by EM, where each true `gain` is either near zero or anything.

    Light that fades slowly looks like a walk too. So the gains count only as far as they are independent,
    which shows in how they jump from each camera to the next.
    """
    jump = np.median(abs(np.diff(gain, prepend=0))) if len(gain) else 0
    independence = min(jump / config.usual_change, 1) ** 4
    drift, centre, variance = np.zeros_like(gain), 0.0, config.usual_change**2 + rest**2
    for _ in range(config.reweightings):
        density = np.exp(-((gain - drift - centre) ** 2) / (2 * variance)) / np.sqrt(variance) * ~is_changed
        weight = independence * density / (density + config.other_changes) / variance
        shares = weight / (weight.sum() + config.usual_offset**-2)  # the centre is marginalized
        pull = np.diag(weight) - np.outer(weight, shares)
        drift = np.linalg.solve(precision + pull, pull @ gain).clip(-config.max_gloss, config.max_gloss)
        centre = shares @ (gain - drift)
    return drift
