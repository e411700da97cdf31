import numpy as np
import pytest
from chroma3d.kernels.tone_curve import _numpy_impl
from chroma3d.kernels.tone_curve.interface import apply_tone_curves


@pytest.mark.parametrize(
    ("colours", "curves"),
    [
        ((3, 0), ()),
        ((3, 1), ()),
        ((5, 3, 67), ()),
        ((4, 2, 3, 96), (4, 2)),
        ((3, 21), (6,)),
        ((0, 3, 8), (0,)),
    ],
)
def test_it_equals_its_plain_twin(cpu_path, colours, curves):
    rng = np.random.default_rng(0)
    values = rng.uniform(-0.2, 1.3, colours) ** 3
    knots, bends = np.sort(rng.uniform(-8, 0, (*curves, 12))), rng.normal(0, 0.1, (*curves, 12))
    result, twin = (f(values, knots, bends, 5e-4) for f in (apply_tone_curves, _numpy_impl.apply_tone_curves))
    assert result.dtype == np.float32 and result.shape == twin.shape
    np.testing.assert_allclose(result, twin, rtol=1e-5, atol=1e-8)


def test_one_bend_is_a_gamma_above_its_knot(cpu_path):
    values = np.array([[0.01, 0.25, 0.5, 1, np.nan]])
    result = apply_tone_curves(values, np.log([0.25]), np.array([1.0]), 0)
    np.testing.assert_allclose(result, [[0.01, 0.25, 1, 4, np.nan]], rtol=1e-6)


def test_curves_that_do_not_fit_are_refused():
    with pytest.raises(ValueError, match="broadcast"):
        apply_tone_curves(np.ones((2, 3, 8)), np.ones((2, 4)), np.ones((2, 3)), 0.1)
