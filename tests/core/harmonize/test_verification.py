import numpy as np
import pytest
from chroma3d.core.harmonize import match
from chroma3d.core.harmonize.bilateral_grid import GridConfig, identity_grid
from chroma3d.core.training.metrics import psnr
from varied_views import exposed, harmonized, views_in_a_row

BURNING = 2 * identity_grid(GridConfig())


def test_a_correction_that_fails_at_its_matches_gives_way_to_a_simpler_one_or_none(monkeypatch):
    truth = views_in_a_row(2, step=20)
    photos = [truth[0], exposed(truth[1], -0.5)]
    monkeypatch.setattr(match._Corrections, "full", lambda *_: BURNING)
    results, solution = harmonized(photos)
    assert solution.held_back.tolist() == [False, True] and psnr(results[1], truth[1]) > 38
    monkeypatch.setattr(match._Corrections, "simple", lambda *_: BURNING)
    assert np.array_equal(harmonized(photos)[0][1], photos[1])


def test_stops_are_measured_on_shared_surfaces_whatever_else_a_photo_shows():
    truth = views_in_a_row(2, step=80)
    dark = exposed(truth[1], -1)
    dark[:, -70:] = 200
    _, solution = harmonized([truth[0], dark])
    assert not solution.held_back.any()
    assert solution.stops[1] == pytest.approx(np.array([[-1, 0, 0], [0, 0, 0]]), abs=0.08)


def test_a_cast_fails_the_check_even_if_the_exposure_was_mended(monkeypatch):
    truth = views_in_a_row(2, step=20)
    reddening = identity_grid(GridConfig())
    reddening[[0, 5, 10]] *= np.float32([2.4, 1.7, 1.4])[:, None, None, None]
    monkeypatch.setattr(match._Corrections, "full", lambda *_: reddening)
    results, solution = harmonized([truth[0], exposed(truth[1], -2)])
    assert solution.held_back[1] and psnr(results[1], truth[1]) > 35
