import numpy as np
from chroma3d.core.harmonize.bilateral_grid import PixelSample
from chroma3d.core.harmonize.residual_field import ResidualFieldConfig, _design, _prior


def test_a_vivid_colour_that_is_solved_out_of_gamut_does_not_tint_the_greys():
    rng, config = np.random.default_rng(0), ResidualFieldConfig()
    rgb, xy = np.tile(rng.uniform(0.2, 0.6, 400), (3, 1)), rng.uniform(0, 1, (2, 400))
    solved = rgb.copy()
    rgb[:, :30], solved[:, :30] = [[0.96], [0.23], [0.27]], [[0.94], [-0.77], [-2.7]]  # a red jacket
    coefficients = np.linalg.solve(*_prior(PixelSample(rgb, xy, np.full(400, 0.03)), solved, 1, config))
    assert abs(coefficients.T @ _design(solved, xy, config.modes)[:, 30:]).max() < 0.02
