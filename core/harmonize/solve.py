"""Solving all photos' responses together, coarse to fine."""

from collections.abc import Sequence
from functools import partial

import numpy as np

from ..matching.overlap import Overlap, OverlapStack
from ..workers import Workers
from .blocks import BlockSystem
from .equations import batch_evidence, linearize
from .prior import Prior
from .response import COUNT, GAIN, GLOBAL_COUNT, SLOPES

# How many of each photo's parameters each Gauss-Newton step frees: gains, curve and matrix, then fields.
SCHEDULE = [GAIN.stop] * 3 + [GLOBAL_COUNT] * 4 + [COUNT] * 5
FIELDS_JUDGED_AT = len(SCHEDULE) - 3  # once only: judging again would shrink them again
MAX_SLOPE_STEP = 0.7


def solve_responses(
    overlaps: Sequence[Overlap], anchors: np.ndarray, in_colour: np.ndarray, workers: Workers
) -> np.ndarray:
    """[N, COUNT] parameters. `anchors` [N] bool marks one photo in each group."""
    parameters, prior = np.zeros((len(anchors), COUNT)), Prior(anchors, in_colour)
    if not overlaps:
        return parameters
    evidence = batch_evidence(overlaps)
    previous = np.empty((len(anchors), 0))
    with workers.progress(len(SCHEDULE), "Solving") as bar:
        for number, count in enumerate(SCHEDULE):
            system, gradient = _assemble(evidence, parameters, in_colour, prior.precision(count), workers)
            step = system.solve(-gradient, GLOBAL_COUNT)
            step /= np.maximum(abs(step[:, SLOPES]).max(axis=1, keepdims=True, initial=0) / MAX_SLOPE_STEP, 1)
            repeated = previous.shape == step.shape
            previous = _without_overshoot(step, previous, system.diagonal) if repeated else step
            step = previous.copy()
            step[:, SLOPES] = np.log1p(step[:, SLOPES])  # colours are linear in a slope, not in its logarithm
            parameters[:, :count] += step
            if repeated and count >= GLOBAL_COUNT:
                prior.learn(parameters, system.diagonal, fields=number == FIELDS_JUDGED_AT)
            bar.update()
    return parameters


def _assemble(
    evidence: Sequence[OverlapStack],
    parameters: np.ndarray,
    in_colour: np.ndarray,
    prior_precision: np.ndarray,
    workers: Workers,
) -> tuple[BlockSystem, np.ndarray]:
    """The normal equations, and their gradient [N, count]."""
    count = prior_precision.shape[1]
    pairs = np.concatenate([batch.pairs for batch in evidence])
    system = BlockSystem(prior_precision.copy(), pairs, np.empty((len(pairs), count, count), np.float32))
    gradient = (prior_precision @ parameters[:, :count, None])[..., 0]
    index = 0
    for equations in workers.map(
        partial(linearize, parameters=parameters, in_colour=in_colour, count=count), evidence
    ):
        for hessian, slope in zip(equations.hessian, equations.gradient, strict=True):
            system.diagonal[pairs[index]] += hessian[:count, :count], hessian[count:, count:]
            system.couplings[index] = hessian[:count, count:]
            gradient[pairs[index]] += slope.reshape(2, count)
            index += 1
    return system, gradient


def _without_overshoot(step: np.ndarray, previous: np.ndarray, metric: np.ndarray) -> np.ndarray:
    """Shorten each photo's step where it turns back on the one before, to land between the two."""
    along = (metric @ previous[..., None])[..., 0]
    turning_back = -(along * step).sum(axis=1) / ((along * previous).sum(axis=1) + 1e-12)
    return step / (1 + turning_back.clip(0, 3))[:, None]
