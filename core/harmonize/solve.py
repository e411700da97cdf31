"""Solving all photos' responses together, coarse to fine."""

from collections.abc import Sequence
from functools import partial

import numpy as np
from scipy import sparse
from scipy.sparse.linalg import LinearOperator, cg, splu

from ..matching.overlap import Overlap
from ..workers import Workers
from .equations import Evidence, linearize, T
from .response import BRIGHTNESS, COUNT, FLARE, GAIN, GLOBAL_COUNT, KNOTS, MIX, SLOPES, TINT

# How many of each photo's parameters each step frees.
SCHEDULE = [GAIN.stop] * 3 + [GLOBAL_COUNT] * int(T('NG',4)) + [COUNT] * int(T('NS',5))
PAIRS_PER_BATCH = 8
FIELDS = (BRIGHTNESS, TINT)
FIELD_SCALES = (T('F0',0.2), T('F1',0.04))


def solve_responses(
    overlaps: Sequence[Overlap], anchors: np.ndarray, in_colour: np.ndarray, workers: Workers
) -> np.ndarray:
    """[N, COUNT] parameters. `anchors` [N] bool marks one photo in each group, whose light is kept."""
    parameters = np.zeros((len(anchors), COUNT))
    if not overlaps:
        return parameters
    starts = range(0, len(overlaps), PAIRS_PER_BATCH)
    batches = [Evidence.stack(overlaps[start : start + PAIRS_PER_BATCH], in_colour) for start in starts]
    field_scales = np.tile(FIELD_SCALES, (len(anchors), 1))
    for count in workers.progress(len(SCHEDULE), "Solving").__class__(SCHEDULE, disable=True):
        prior = _prior_precision(anchors, field_scales)[:, :count, :count]
        diagonal, gradient = prior.copy(), (prior @ parameters[:, :count, None])[..., 0]
        couplings = []
        for batch, equations in zip(batches, workers.map(partial(linearize, parameters=parameters, count=count), batches)):
            np.add.at(gradient, batch.pairs, equations.gradient.reshape(-1, 2, count))
            for (first, second), hessian in zip(batch.pairs, equations.hessian):
                diagonal[first] += hessian[:count, :count]
                diagonal[second] += hessian[count:, count:]
            couplings.append(equations.hessian[:, :count, count:].copy())
        pairs = np.array([overlap.pair for overlap in overlaps])
        step = solve_blocks(diagonal, pairs, np.concatenate(couplings), -gradient)
        parameters[:, :count] += step.clip(-1.5, 1.5)
        parameters[:, SLOPES] = parameters[:, SLOPES].clip(-1.5, 1.5)
        if count == COUNT:
            cov = np.linalg.inv(diagonal)
            for k, field in enumerate(FIELDS):
                determined = (1 - np.einsum("nii->ni", cov)[:, field] * np.einsum("nii->ni", prior)[:, field]).sum(axis=1)
                scale = np.sqrt((parameters[:, field] ** 2).sum(axis=1) / np.maximum(determined, 1e-3))
                th = (T('TH0',0.0), T('TH1',0.0))[k]
                field_scales[:, k] = (scale * scale**2 / (scale**2 + th**2)).clip(1e-4, FIELD_SCALES[k]*T('FM',2))
    solve_responses.scales = field_scales
    return parameters


def _prior_precision(anchors: np.ndarray, field_scales: np.ndarray) -> np.ndarray:
    """[N, COUNT, COUNT]"""
    deviation = np.ones((len(anchors), COUNT))
    deviation[:, GAIN] = 4, 0.5, 0.3
    deviation[:, MIX] = T('MX',0.08)
    deviation[:, FLARE] = T('FL',0.003), T('FL',0.003)/3, T('FL',0.003)/3
    for field, scale in zip(FIELDS, field_scales.T):
        deviation[:, field] = np.where(anchors, 1e-4, scale)[:, None]
    deviation[anchors, GAIN] = 1e-4
    precision = np.eye(COUNT) / deviation[:, None] ** 2
    pieces = np.arange(len(KNOTS) - 1)
    precision[:, SLOPES, SLOPES] = np.linalg.inv(T('S0',0.15)**2 + T('S1',0.1)**2 * np.exp(-abs(pieces - pieces[:, None]) / 3))
    return precision


def solve_blocks(diagonal, pairs, couplings, right):
    photos, count = right.shape
    coarse = min(count, GLOBAL_COUNT)
    rows = np.concatenate([np.arange(photos), pairs[:, 0], pairs[:, 1]])
    columns = np.concatenate([np.arange(photos), pairs[:, 1], pairs[:, 0]])
    order = np.lexsort((columns, rows))
    starts = np.searchsorted(rows[order], np.arange(photos + 1))
    corner = couplings[:, :coarse, :coarse]
    blocks = np.concatenate([diagonal[:, :coarse, :coarse], corner, corner.swapaxes(1, 2)])[order]
    factors = splu(sparse.bsr_array((blocks, columns[order], starts)).tocsc(), permc_spec="MMD_AT_PLUS_A", diag_pivot_thresh=0, options={"SymmetricMode": True})
    if count == coarse:
        return factors.solve(right.ravel()).reshape(photos, count)
    inverses = np.linalg.inv(diagonal)
    scatter = sparse.csr_array((np.ones(2*len(pairs)), (pairs.T.ravel(), np.arange(2*len(pairs)))), (photos, 2*len(pairs)))

    def multiply(x):
        x = x.reshape(photos, count)
        y = x.astype(np.float32)
        across = np.concatenate([(couplings @ y[pairs[:, 1], :, None])[..., 0], (y[pairs[:, 0], None] @ couplings)[:, 0]])
        return ((diagonal @ x[..., None])[..., 0] + scatter @ across).ravel()

    def precondition(x):
        x = x.reshape(photos, count)
        y = (inverses @ x[..., None])[..., 0]
        y[:, :coarse] += factors.solve(x[:, :coarse].ravel()).reshape(photos, coarse)
        return y.ravel()

    shape = (photos * count,) * 2
    step, _ = cg(LinearOperator(shape, multiply, dtype=float), right.ravel(), rtol=1e-4, maxiter=int(T('CG',60)), M=LinearOperator(shape, precondition, dtype=float))
    return step.reshape(photos, count)
