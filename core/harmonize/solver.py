"""Solving all photos' camera responses together, by Gauss-Newton with iteratively reweighted least squares.

A residual is the difference between the shared colours that two photos give one surface. Each step builds the
normal equations, with Cauchy's weights against outliers (IRLS), and solves them as a block-sparse system: one
block for each photo, and one for each pair that overlaps. Later steps free more parameters.

Plain least squares is lowered by shrinking both photos' contrast, and along a chain of photos those losses
add up. So both Jacobians of a residual are taken at one colour, midway between the two photos'. A change that
is common to both then leaves the residual alone, and nothing is gained by it.

N counts photos, P pairs, S a pair's samples, and K the parameters of a photo that a step frees.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import groupby

import numpy as np
from scipy import sparse
from scipy.sparse.csgraph import dijkstra
from scipy.sparse.linalg import LinearOperator, SuperLU, cg, splu

from ..colour import LUMA, encoding_slope, srgb_to_linear
from ..runtime import Workers
from .correspondences import Overlap, OverlapBatch, weighted_median
from .prior import PriorConfig, ResponsePrior
from .response import FALLOFF, GAIN, GLOBAL_COUNT, PARAMETER_COUNT, SLOPES, CameraResponse

# The medians of a mean of one, and of two, squared standard normal variables.
CHI2_MEDIAN_1, _CHI2_MEDIAN_2 = 0.45, 0.69


@dataclass(frozen=True)
class NoiseModel:
    """How far a sample's colour is trusted."""

    floor: float = 0.003  # the least noise of a patch's colour, in 0..1
    contrast_scale: float = 0.1  # a patch with this contrast is twice as uncertain as a plain one
    independent_samples: float = 60  # errors are correlated: a full overlap is worth about this many
    match_extent: float = 0.05  # what a pair's verified matches add to its extent, however little else agrees
    outlier_scale: float = 4.0  # the squared, whitened residual at which Cauchy's weight is a half
    same_light: float = 0.025  # the subject's residual, in 0..1, at which plain areas count half
    least_plain: float = 0.02  # that they count under any other light
    sheen: float = 0.2  # white light that gloss adds between far viewpoints, as a share of the mean light
    shading: float = 0.03  # the share by which they change the diffuse light
    gloss_fade: float = 4  # both fall by this power of the share of the frame that a pair does not share

    def gloss(self, rgb: np.ndarray, extent: np.ndarray, moved: float) -> np.ndarray:
        """Find how one standard deviation of sheen, and of shading, moves colours [P, 3, S]: [P, 2, 3, S].

        By the dichromatic model (Shafer 1985), gloss adds the light's own colour. It does so to all of a
        pair's samples at once, so it does not average out, and would pass for a change of exposure.
        """
        linear = srgb_to_linear(rgb.clip(0, 1))
        slope = encoding_slope(linear) * (moved * (1 - extent) ** self.gloss_fade)[:, None, None]
        level = linear.mean(axis=(1, 2), keepdims=True)
        return np.stack([self.sheen * level * slope, self.shading * linear * slope], axis=1)

    def one_light(self, overlaps: OverlapBatch, residual: np.ndarray) -> np.ndarray:
        """Rate by the subject's residuals [P, 3, S] how surely each pair had one light: [P, 1] in 0..1."""
        scatter = weighted_median((residual**2).mean(axis=1), overlaps.weight * overlaps.subject)[:, None]
        return 1 / (1 + (scatter / self.same_light**2) ** 2)

    def sample_weights(self, overlaps: OverlapBatch, residual: np.ndarray) -> np.ndarray:
        """Weigh the samples [P, S] by their residuals [P, 3, S], to count as the independent ones.

        The subject decides. Plain areas, such as sky, are a few large patches that no texture verifies. They
        count only while the subject's own residuals show that both photos were taken in one light.
        """
        subject = overlaps.weight * overlaps.subject
        plain = np.maximum(self.one_light(overlaps, residual), self.least_plain)
        each = (
            self.independent_samples
            * np.sqrt(overlaps.extent[:, None] + self.match_extent)
            / subject.shape[1]
        )
        return each * (subject + plain * (overlaps.weight - subject))


@dataclass(frozen=True)
class SolverConfig:
    """The Gauss-Newton schedule, and what it assumes."""

    gain_steps: int = 3  # that free exposure and white balance
    global_steps: int = 4  # then also the matrix, flare and tone curve
    field_steps: int = 5  # then also the fields of light
    field_prior_step: int = 2  # which of those re-estimates the fields' prior: a second would shrink it again
    rough_samples: int = 96  # of each overlap, but in that step and the last: the others only prepare those
    max_slope_step: float = 0.7  # the largest relative change of a tone curve's slope in one step
    max_cg_iterations: int = 20
    pairs_per_batch: int = 8  # enough for numpy to release the GIL, few enough to stay in the cache
    near_links: int = 3  # a photo is near its anchor if so many overlaps lead there
    black_margin: float = 0.08  # further on, a channel below this counts for less; below half, hardly at all
    dark_margin: float = 0.2  # the same as a share of the photo's level, so that a dark one keeps its samples
    noise: NoiseModel = field(default_factory=NoiseModel)
    prior: PriorConfig = field(default_factory=PriorConfig)

    def schedule(self) -> list[int]:
        """List how many of each photo's parameters each step frees."""
        coarse = [GAIN.stop] * self.gain_steps + [GLOBAL_COUNT] * self.global_steps
        return coarse + [PARAMETER_COUNT] * self.field_steps


def solve_responses(
    overlaps: Sequence[Overlap],
    anchors: np.ndarray,
    in_colour: np.ndarray,
    moved: float,
    workers: Workers,
    config: SolverConfig,
    guessed_gains: Mapping[int, np.ndarray] | None = None,
) -> np.ndarray:
    """Find the camera responses under which the photos agree, by Gauss-Newton from the identity.

    Args:
        anchors: [N] bool, one photo in each group that overlaps connect.
        in_colour: [N] bool, False for a black-and-white photo.
        moved: How surely the viewpoint changes, in 0..1, and with it the gloss.
        guessed_gains: For photos that only a guess links to the anchor, the GAIN [3] that it asks for. Their
            prior is centred there. Centred on no change, it would overrule the guess as it tightens.

    Returns:
        [N, PARAMETER_COUNT] parameters of `CameraResponse`.
    """
    parameters = np.zeros((len(anchors), PARAMETER_COUNT))
    if not overlaps:
        return parameters
    prior, schedule, size = (
        ResponsePrior(anchors, in_colour, config.prior),
        config.schedule(),
        config.pairs_per_batch,
    )
    ordered = sorted(overlaps, key=lambda overlap: len(overlap.weight))
    chunks = [
        chunk
        for _, alike in groupby(ordered, lambda o: len(o.weight))
        for chunk in _chunks(list(alike), size)
    ]
    batches = [OverlapBatch.stack(chunk) for chunk in chunks]
    few = [OverlapBatch.stack(chunk, config.rough_samples) for chunk in _chunks(ordered, 4 * size)]
    field_prior_step = config.gain_steps + config.global_steps + config.field_prior_step
    previous, expected = np.empty((len(anchors), 0)), np.zeros_like(parameters)
    with workers.progress(len(schedule), "Solving") as bar:
        for number, count in enumerate(schedule):
            if not prior.allows_fields:
                count, parameters[:, GLOBAL_COUNT:] = GLOBAL_COUNT, 0
            for photo, gain in (guessed_gains or {}).items():
                expected[photo, GAIN] = parameters[anchors.argmax(), GAIN] + gain
            system, gradient = normal_equations(
                batches if number in (field_prior_step, len(schedule) - 1) else few,
                parameters,
                in_colour,
                moved,
                expected,
                prior.precision(count),
                workers,
                config,
            )
            if count <= GLOBAL_COUNT:  # with fields they only precondition, so the last ones will do
                factors = system.factorize(count)
            step = system.solve(-gradient, factors, config.max_cg_iterations)
            steepest = abs(step[:, SLOPES]).max(axis=1, keepdims=True, initial=0)
            step /= np.maximum(steepest / config.max_slope_step, 1)
            same_unknowns = previous.shape == step.shape
            if same_unknowns:
                step = _damp_oscillation(step, previous, system.diagonal)
            previous = step.copy()
            step[:, SLOPES] = np.log1p(step[:, SLOPES])  # colours are linear in a slope, not in its logarithm
            parameters[:, :count] += step
            if same_unknowns and count >= GLOBAL_COUNT:
                prior.update(parameters - expected, system.diagonal, fields=number == field_prior_step)
            bar.update()
    return parameters


def _chunks(overlaps: list[Overlap], size: int) -> list[list[Overlap]]:
    return [overlaps[start : start + size] for start in range(0, len(overlaps), size)]


def _damp_oscillation(step: np.ndarray, previous: np.ndarray, metric: np.ndarray) -> np.ndarray:
    """Shorten each photo's step where it turns back on the one before, to land between the two."""
    along = (metric @ previous[..., None])[..., 0]
    turning_back = -(along * step).sum(axis=1) / ((along * previous).sum(axis=1) + 1e-12)
    return step / (1 + turning_back.clip(0, 3))[:, None]


def normal_equations(
    batches: Sequence[OverlapBatch],
    parameters: np.ndarray,
    in_colour: np.ndarray,
    moved: float,
    prior_mean: np.ndarray,
    prior_precision: np.ndarray,
    workers: Workers,
    config: SolverConfig,
) -> tuple["BlockSparseSystem", np.ndarray]:
    """Sum the prior [N, K, K] and every overlap's terms into the Hessian and the gradient [N, K]."""
    count = prior_precision.shape[1]
    pairs = np.concatenate([batch.pairs for batch in batches])
    system = BlockSparseSystem(
        prior_precision.copy(), pairs, np.empty((len(pairs), count, count), np.float32)
    )
    gradient = (prior_precision @ (parameters - prior_mean)[:, :count, None])[..., 0]
    linearized = workers.map(
        lambda batch: _linearize(batch, parameters, in_colour, moved, count, config), batches
    )
    start = 0
    for batch, (hessians, gradients) in zip(batches, linearized, strict=True):
        system.off_diagonal[start:][: len(hessians)] = hessians[:, :count, count:]
        start += len(hessians)
        for (first, second), hessian in zip(batch.pairs.tolist(), hessians, strict=True):
            system.diagonal[first] += hessian[:count, :count]
            system.diagonal[second] += hessian[count:, count:]
        np.add.at(gradient, batch.pairs, gradients.reshape(-1, 2, count))
    return system, gradient


def _linearize(
    overlaps: OverlapBatch,
    parameters: np.ndarray,
    in_colour: np.ndarray,
    moved: float,
    count: int,
    config: SolverConfig,
) -> tuple[np.ndarray, np.ndarray]:
    """Return each pair's J^T W J [P, 2 K, 2 K] and J^T W r [P, 2 K], over its two photos in turn."""
    noise, own = config.noise, parameters[overlaps.pairs, : max(count, GLOBAL_COUNT)]
    response = CameraResponse.from_parameters(own, overlaps.xy)
    shared = response.to_shared(overlaps.rgb)  # [P, 2, 3, S]
    residual = shared[:, 0] - shared[:, 1]

    # A photo that is brightened has its noise amplified, and a clipped channel says nothing.
    amplified = (shared.mean(axis=2).clip(0) + 0.1) / (overlaps.rgb.mean(axis=2) + 0.1)  # [P, 2, S]
    variance = 1.9 + 0.1 * amplified[:, :, None] ** 2 + 1000 * overlaps.clipped**2  # relative
    midway = shared[:, 0] - residual * (variance[:, 0].sum(axis=1) / variance.sum(axis=(1, 2)))[:, None]
    texture = ((overlaps.contrast * amplified / noise.contrast_scale) ** 2).mean(axis=1, keepdims=True)
    precision, weight = 1 / (variance.sum(axis=1) / 4 + texture), noise.sample_weights(overlaps, residual)

    floor = noise.floor**2 + overlaps.error**2
    whitening = _whitening(residual, precision, weight, floor, in_colour[overlaps.pairs].all(axis=1))
    whitened = (whitening * residual[:, None]).sum(axis=2)
    irls_weight = weight / (1 + (whitened**2).sum(axis=1) / noise.outlier_scale)
    root_weight = np.sqrt(irls_weight)
    whitening *= root_weight[:, None, None]
    whitened *= root_weight[:, None]

    jacobian = response.jacobian(
        midway[:, None].repeat(2, axis=1), np.stack([whitening, -whitening], 1), count
    )
    jacobian = jacobian.reshape(len(jacobian), 2 * count, -1)
    gloss = (whitening[:, None] * noise.gloss(midway, overlaps.extent, moved)[:, :, None]).sum(axis=3)
    hessian, gradient = _eliminate(
        jacobian, gloss.reshape(len(gloss), 2, -1), whitened.reshape(len(gloss), -1, 1)
    )
    if count >= GLOBAL_COUNT:  # photos that overlap are taken to share a lens
        ends = np.array([FALLOFF.start, count + FALLOFF.start])
        spring = np.array([[1, -1], [-1, 1]]) / config.prior.falloff_difference_std**2
        hessian[:, ends[:, None], ends] += spring
        gradient[:, ends] += own[..., FALLOFF.start] @ spring
    return hessian, gradient


def _eliminate(
    jacobian: np.ndarray, nuisance: np.ndarray, residual: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Form J^T J and J^T r with a pair's own unknowns marginalized (the Schur complement).

    Args:
        jacobian: [P, 2 K, 3 S], whitened, as the next two are.
        nuisance: [P, U, 3 S], the derivatives by U unknowns with standard normal priors.
        residual: [P, 3 S, 1].
    """
    across = jacobian @ nuisance.swapaxes(1, 2)
    own = nuisance @ nuisance.swapaxes(1, 2) + np.eye(nuisance.shape[1], dtype=np.float32)
    absorbed = across @ np.linalg.inv(own)
    hessian = jacobian @ jacobian.swapaxes(1, 2) - absorbed @ across.swapaxes(1, 2)
    return hessian, (jacobian @ residual - absorbed @ (nuisance @ residual))[..., 0]


def _whitening(
    residual: np.ndarray, precision: np.ndarray, weight: np.ndarray, floor: np.ndarray, in_colour: np.ndarray
) -> np.ndarray:
    """Build the matrices [P, 3, 3, S] that give residuals [P, 3, S] a unit variance.

    Shading and highlights move all three channels together, so brightness errs more than hue. Each pair's
    two scales are measured on its own residuals: pairs that agree badly count for little. Pairs that are not
    both `in_colour` [P] are compared by luma alone.
    """
    total = precision.sum(axis=1) + 1e-9
    brightness = (precision * residual).sum(axis=1) / total
    hue_error = (precision * (residual - brightness[:, None]) ** 2).sum(axis=1) / 2
    counted = weight * (total > 0.05 * total.max(axis=1, keepdims=True))
    brightness_variance = weighted_median(brightness**2 * total / 3, counted) / CHI2_MEDIAN_1 + floor
    hue_variance = weighted_median(hue_error, counted) / _CHI2_MEDIAN_2 + floor + 0.2 * brightness_variance

    along_grey = 1 - 1 / np.sqrt(1 + 3 * brightness_variance / hue_variance)
    shares = along_grey[:, None, None] * precision / total[:, None]
    matrices = np.eye(3, dtype=np.float32)[:, :, None] - shares[:, None]
    matrices *= np.sqrt(precision / hue_variance[:, None, None])[:, :, None]
    if not in_colour.all():
        scale = np.sqrt(precision.min(axis=1) / 3 / brightness_variance[:, None])
        matrices[~in_colour] = (LUMA[:, None] * scale[:, None, None])[~in_colour]
    return matrices


@dataclass(frozen=True)
class BlockSparseSystem:
    """A symmetric positive definite matrix with one dense block for each photo, and one for each pair."""

    diagonal: np.ndarray  # [N, K, K] float64
    pairs: np.ndarray  # [P, 2]; the blocks of a pair that is listed again add up
    off_diagonal: np.ndarray  # [P, K, K] float32: rows of the pair's first photo, columns of its second

    def solve(self, right: np.ndarray, factors: SuperLU, max_iterations: int) -> np.ndarray:
        """Solve for a right side [N, K], by conjugate gradients with a two-level preconditioner.

        The `factors` of each photo's first few unknowns carry a change down a long chain at once. The
        rest act only nearby, so block Jacobi serves them.
        """
        photos, count = right.shape
        coarse = factors.shape[0] // photos
        if count == coarse:
            return factors.solve(right.ravel()).reshape(photos, count)
        inverses = np.linalg.inv(self.diagonal)
        ends = self.pairs.T.ravel()
        to_photos = sparse.csr_array((np.ones(len(ends)), (ends, np.arange(len(ends)))), (photos, len(ends)))

        def multiply(flat: np.ndarray) -> np.ndarray:
            x = flat.reshape(photos, count, 1)
            first, second = x.astype(np.float32)[self.pairs.T]
            across = np.concatenate([self.off_diagonal @ second, self.off_diagonal.swapaxes(1, 2) @ first])
            return ((self.diagonal @ x)[..., 0] + to_photos @ across[..., 0]).ravel()

        def precondition(flat: np.ndarray) -> np.ndarray:
            x = flat.reshape(photos, count)
            result = (inverses @ x[..., None])[..., 0]
            result[:, :coarse] += factors.solve(x[:, :coarse].ravel()).reshape(photos, coarse)
            return result.ravel()

        matrix, inverse = (
            LinearOperator((right.size,) * 2, f, dtype=float) for f in (multiply, precondition)
        )
        solution, _ = cg(matrix, right.ravel(), rtol=1e-4, maxiter=max_iterations, M=inverse)
        return solution.reshape(photos, count)

    def factorize(self, count: int) -> SuperLU:
        """Factorize the system of each photo's first `count` unknowns."""
        photos = np.arange(len(self.diagonal))
        rows = np.concatenate([photos, self.pairs[:, 0], self.pairs[:, 1]])
        columns = np.concatenate([photos, self.pairs[:, 1], self.pairs[:, 0]])
        upper = self.off_diagonal[:, :count, :count]
        blocks = np.concatenate([self.diagonal[:, :count, :count], upper, upper.swapaxes(1, 2)])
        order = np.lexsort((columns, rows))
        starts = np.searchsorted(rows[order], np.arange(len(photos) + 1))
        matrix = sparse.bsr_array((blocks[order], columns[order], starts)).tocsc()
        return splu(matrix, permc_spec="MMD_AT_PLUS_A", diag_pivot_thresh=0, options={"SymmetricMode": True})


def discount_crushed_samples(
    overlaps: Sequence[Overlap], anchors: np.ndarray, config: SolverConfig
) -> list[Overlap]:
    """Lower the weight of samples with a channel near zero, in overlaps far from `anchors` [N] bool.

    Deep shadows and vivid colours have a channel cut off at zero, which no response undoes. Near the anchor
    they are still the best evidence for such colours. Further on, each bends the tone curve a little, the
    same way, and that would add up along a chain.
    """

    def discounted(overlap: Overlap) -> Overlap:
        levels = np.average(overlap.rgb.max(axis=1), axis=1, weights=overlap.weight)
        margins = np.minimum(config.black_margin, config.dark_margin * levels)[:, None] + 1e-6
        kept = (2 * overlap.rgb.min(axis=1) / margins - 1).clip(0.002, 1).min(axis=0)
        return replace(overlap, weight=overlap.weight * kept)

    pairs = np.array([overlap.pair for overlap in overlaps], int).reshape(-1, 2)
    graph = sparse.csr_array((np.ones(len(pairs)), pairs.T), (len(anchors),) * 2)
    links = dijkstra(graph, directed=False, indices=np.flatnonzero(anchors), min_only=True)
    near = links[pairs].min(axis=1) <= config.near_links
    return [each if is_near else discounted(each) for each, is_near in zip(overlaps, near, strict=True)]
