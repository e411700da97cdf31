"""The camera response, its prior, and the parts of the Gauss-Newton solver."""

from dataclasses import replace

import numpy as np
import pytest
from chroma3d.core.colour import linear_to_srgb
from chroma3d.core.harmonize.bilateral_grid import GridConfig, fit_grid
from chroma3d.core.harmonize.correspondences import Overlap
from chroma3d.core.harmonize.prior import PriorConfig, ResponsePrior
from chroma3d.core.harmonize.response import DESATURATION, FLARE, MIX, PARAMETER_COUNT, SLOPES, CameraResponse
from chroma3d.core.harmonize.solver import (
    BlockSparseSystem,
    SolverConfig,
    discount_crushed_samples,
    solve_responses,
)
from chroma3d.core.runtime import Workers
from chroma3d.kernels.slicing.arrays import apply_grid


def drawn(seed):
    rng = np.random.default_rng(seed)
    parameters = rng.normal(0, 0.08, PARAMETER_COUNT)
    parameters[FLARE] *= 0.01
    rgb = rng.uniform(0.25, 0.6, (1, 200)) + rng.uniform(-0.1, 0.1, (3, 200))
    return parameters, rgb.astype(np.float32), rng.random((2, 200))


def test_zeros_are_the_identity():
    rgb = np.linspace(0, 1, 300, dtype=np.float32).reshape(3, -1)
    assert np.allclose(
        CameraResponse.from_parameters(np.zeros(PARAMETER_COUNT), rgb[:2]).to_shared(rgb), rgb, atol=1e-5
    )


@pytest.mark.parametrize("seed", range(3))
def test_a_response_can_be_undone(seed):
    parameters, rgb, xy = drawn(seed)
    response = CameraResponse.from_parameters(parameters, xy)
    other = CameraResponse.from_parameters(drawn(seed + 10)[0], xy)
    assert np.allclose(response.to_photo(response, rgb), rgb, atol=1e-4)
    assert np.allclose(other.to_shared(response.to_photo(other, rgb)), response.to_shared(rgb), atol=1e-4)


@pytest.mark.parametrize("seed", range(3))
def test_the_jacobian_matches_finite_differences(seed):
    parameters, rgb, xy = drawn(seed)
    parameters[SLOPES] = 0.1  # the fields' derivative is exact for a plain gamma
    response = CameraResponse.from_parameters(parameters, xy)
    identity = np.eye(3, dtype=np.float32)[:, :, None].repeat(200, axis=2)
    jacobian = response.jacobian(response.to_shared(rgb), identity, PARAMETER_COUNT)
    steps = 1e-3 * np.eye(PARAMETER_COUNT)
    up, down = (
        CameraResponse.from_parameters(parameters + sign * steps, xy).to_shared(rgb) for sign in (1, -1)
    )
    assert np.allclose(jacobian, (up - down) / 2e-3, atol=5e-3, rtol=0.01)


def test_a_fitted_grid_imitates_its_response():
    parameters, rgb, _ = drawn(0)
    grid = fit_grid(
        lambda colours, xy: CameraResponse.from_parameters(parameters, xy).to_shared(colours),
        rgb,
        GridConfig(),
    )
    xy = (np.reshape(np.meshgrid(np.arange(20), np.arange(10)), (2, -1)) + 0.5) / [[20], [10]]
    wanted = CameraResponse.from_parameters(parameters, xy).to_shared(rgb).T.reshape(10, 20, 3)
    assert abs(apply_grid(grid, rgb.T.reshape(10, 20, 3)) - wanted).mean() < 0.003


@pytest.mark.parametrize("coarse", [2, 5])
def test_a_block_system_is_solved(coarse):
    rng = np.random.default_rng(0)
    pairs = np.array([(0, 1), (1, 2), (0, 3), (2, 3)])
    dense = np.eye(20)
    for first, second in pairs:
        where = np.r_[first * 5 : first * 5 + 5, second * 5 : second * 5 + 5]
        rows = rng.normal(size=(10, 10))
        dense[np.ix_(where, where)] += rows @ rows.T
    blocks = dense.reshape(4, 5, 4, 5).swapaxes(1, 2)
    system = BlockSparseSystem(blocks[range(4), range(4)], pairs, blocks[tuple(pairs.T)].astype(np.float32))
    right = rng.normal(size=(4, 5))
    assert np.allclose(
        dense @ system.solve(right, system.factorize(coarse), 60).ravel(), right.ravel(), atol=1e-3
    )


def test_a_wild_collection_frees_saturation_but_not_hue():
    prior = ResponsePrior(np.arange(20) == 0, np.ones(20, bool), PriorConfig())
    wild = np.random.default_rng(0).normal(0, 0.5, (20, PARAMETER_COUNT))
    prior.update(wild, prior.precision(PARAMETER_COUNT) + 1e6 * np.eye(PARAMETER_COUNT), fields=False)
    precisions, directions = np.linalg.eigh(prior.precision(PARAMETER_COUNT)[1, MIX, MIX])
    loosest, *others = precisions**-0.5
    assert abs(directions[:, 0] @ DESATURATION) > 0.999
    assert loosest > 0.3
    assert max(others) < 0.06


def test_sheen_between_far_viewpoints_changes_a_photo_less_than_half_as_much():
    rng, ones = np.random.default_rng(0), np.ones(288, np.float32)
    diffuse = rng.uniform(0.02, 0.4, (3, 288)) * np.exp(rng.normal(0, 0.03, (2, 3, 288)))
    rgb = linear_to_srgb(diffuse + np.reshape([0, 0.03], (2, 1, 1))).astype(np.float32)
    xy = rng.random((2, 2, 288), np.float32)
    overlap = Overlap((0, 1), xy, rgb, 0 * xy[0], 0 * rgb, ones, ones, 0.05)

    def change(moved):
        solved = solve_responses(
            [overlap], np.arange(2) == 0, np.ones(2, bool), moved, Workers(), SolverConfig()
        )
        reference, photo = (CameraResponse.from_parameters(each, xy[1]) for each in solved)
        return abs(photo.to_photo(reference, rgb[1]) - rgb[1]).mean()

    assert change(moved=1) < 0.5 * change(moved=0)


def weights_along_a_chain(brightness):
    usual, vivid, black = (0.6, 0.5, 0.4), (0.9, 0.5, 0.0), (0.01, 0.01, 0.01)
    colours = np.array([usual, vivid, black], np.float32).T
    rgb = np.stack([colours, brightness * colours])
    link = Overlap(
        (0, 1), np.zeros((2, 2, 3)), rgb, np.zeros((2, 3)), 0 * rgb, *np.ones((2, 3), np.float32), 1
    )
    chain = [replace(link, pair=(photo, photo + 1)) for photo in range(7)]
    discounted = discount_crushed_samples(chain, np.arange(8) == 0, SolverConfig())
    return np.array([each.weight for each in discounted])


def test_channels_cut_off_at_zero_count_only_near_the_anchor():
    weights = weights_along_a_chain(1)
    assert (weights[:4] == 1).all()
    assert (weights[4:, 0] == 1).all() and (weights[4:, 1:] < 0.01).all()


def test_a_dark_photo_keeps_its_usual_colours():
    assert (weights_along_a_chain(0.05)[:, 0] == 1).all()
