import numpy as np
import pytest
from chroma3d.core.harmonize.correspondences import Overlap
from chroma3d.core.harmonize.shrinkage import Shrinkage, ShrinkageConfig, pair_variances

COLOURS = np.random.default_rng(0).uniform(0.1, 0.4, (3, 200))


def kept(gains, variances, tagged=False):
    """What is left of each camera's change of log brightness. The first is the reference."""
    changes = [(COLOURS, COLOURS * np.exp(gain)) for gain in gains]
    is_anchor, is_changed = np.arange(len(gains)) == 0, np.full(len(gains), tagged)
    shrinkage = Shrinkage.of(changes, variances, is_anchor, is_changed, ShrinkageConfig())
    return np.log([(shrinkage(camera, *change) / COLOURS).mean() for camera, change in enumerate(changes)])


def chain(count, deviation, steps=(1,)):
    return {(i, i + step): deviation**2 for step in steps for i in range(count - step)}


def test_a_change_within_the_doubt_is_dropped_and_a_large_one_stays():
    left = kept(np.array([0, 0.06, 0.7, -0.05, -0.6]), chain(5, 0.06))
    assert left[[1, 3]] == pytest.approx(0, abs=0.01) and left[[2, 4]] == pytest.approx([0.7, -0.6], rel=0.07)


def test_sure_matches_keep_even_a_slight_change():
    gains = np.array([0, 0.02, -0.015, 0.03, 0.01])
    assert kept(gains, chain(5, 0.001)) == pytest.approx(gains, abs=1e-3)


def test_tags_that_state_another_exposure_keep_the_change():
    gains = np.array([0, 0.06, -0.05])
    assert kept(gains, chain(3, 0.06), tagged=True) == pytest.approx(gains, abs=1e-6)


def test_a_group_behind_one_weak_link_loses_most_of_its_offset_but_not_its_flicker():
    flicker = np.tile([0.06, -0.06], 10)
    variances = {(a + 1, b + 1): v for (a, b), v in chain(20, 0.004, (1, 2, 3)).items()} | {(0, 1): 0.08**2}
    left = kept(np.r_[0, 0.08 + flicker], variances)[1:]
    assert abs(left.mean()) < 0.025 and left - left.mean() == pytest.approx(flicker, abs=0.005)


def test_light_that_fades_slowly_along_a_walk_is_corrected():
    gains = np.linspace(0, 0.8, 300)
    assert kept(gains, chain(300, 0.01, (1, 3, 7))) == pytest.approx(gains, abs=0.015)


def test_pairs_are_doubted_by_their_scatter_and_distance_and_only_if_the_viewpoint_moved():
    def variance(scatter, extent, moved, copies=1):
        rgb = np.stack([COLOURS, COLOURS * (1 + scatter * np.tile([1, -1], 100))])
        ones, xy = np.ones(200), np.stack([COLOURS[:2], COLOURS[:2] + 0.2 * moved * COLOURS[2]])
        overlap = Overlap((0, 1), xy, rgb, 0 * rgb[:, 0], 0 * rgb, ones, ones, extent)
        return pair_variances([overlap] * copies, lambda _, rgb, xy: rgb, ShrinkageConfig())[0, 1]

    far = variance(0.06, 0, 1)
    assert far**0.5 == pytest.approx(0.05, rel=0.05)
    others = (
        variance(0.03, 0, 1),
        variance(0.06, 0.5, 1),
        variance(0.06, 0, 0),
        variance(0.06, 0, 1, copies=2),
    )
    assert np.divide(others, far) == pytest.approx([0.25, 0.25, 0.02, 0.5], rel=0.05)
