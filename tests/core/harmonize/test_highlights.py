import numpy as np
import pytest
from chroma3d.core.harmonize.bilateral_grid import GridConfig, PixelSample, identity_grid, slice_samples
from chroma3d.core.harmonize.highlights import (
    HighlightConfig,
    Shoulder,
    Toe,
    keep_shadows,
    lift_highlights,
    roll_off,
)
from varied_views import exposed, harmonized, views_in_a_row

CONFIG = HighlightConfig()
GREYS = np.linspace(0, 1, 256, dtype=np.float32)[None].repeat(3, axis=0)


def test_only_whites_that_were_darkened_are_lifted():
    assert np.array_equal(lift_highlights(GREYS, GREYS, CONFIG), GREYS)
    assert np.array_equal(lift_highlights(GREYS, 1.2 * GREYS, CONFIG), 1.2 * GREYS)
    lifted = lift_highlights(GREYS, 0.92 * GREYS, CONFIG)
    assert np.array_equal(lifted[:, :225], 0.92 * GREYS[:, :225])
    assert np.diff(lifted).max() < 2.1 / 255  # or JPEG's blocks would show in a bright sky
    assert lifted[:, -1] == pytest.approx(0.97)


def test_no_channel_is_crushed_to_zero_but_a_darker_exposure_is_left_alone():
    assert (np.diff(keep_shadows(GREYS, 1.2 * GREYS - 0.2, CONFIG).clip(0)) > 0).all()
    darker = GREYS * np.array([[0.1], [0.4], [1]], np.float32)
    assert np.array_equal(keep_shadows(GREYS, darker, CONFIG), darker)


def test_a_shoulder_keeps_tones_apart_up_to_its_white():
    assert Shoulder(0.8, 1)(GREYS, GREYS) == pytest.approx(GREYS, abs=1e-6)
    rolled = Shoulder(0.8, 1.4)(0.5 * GREYS, 1.4 * GREYS)[0]
    assert rolled[:140] == pytest.approx(1.4 * GREYS[0, :140])
    assert np.diff(rolled).min() > 0 and rolled[-1] == pytest.approx(1)


def test_brightening_clips_no_detail_that_the_photo_had():
    truth = views_in_a_row(2, step=80)
    dark = exposed(truth[1], -1)
    dark[:, -60:] = np.linspace(170, 235, 240)[:, None, None] * (0.8, 0.9, 1)  # beyond the reference's edge
    results, _ = harmonized([truth[0], dark])
    assert results[1][:, :200].mean() == pytest.approx(truth[1][:, :200].mean(), rel=0.02)
    assert (results[1].max(axis=2) == 255).mean() < 0.02


@pytest.mark.parametrize(
    ("darkest", "other_light", "lowered"), [(0.02, 1, True), (0.02, 0, False), (0.2, 1, False)]
)
def test_blacks_that_another_light_would_turn_milky_stay_black(darkest, other_light, lowered):
    def ramp(start):
        rgb = np.tile(np.linspace(start, 0.7, 400, dtype=np.float32), (3, 1))
        return PixelSample(rgb, np.zeros((2, 400)), np.zeros(400))

    pixels, lifted = ramp(darkest), ramp(darkest).rgb + 0.15
    result = Toe.of(lambda rgb, xy: rgb + 0.15, pixels, ramp(0), other_light, HighlightConfig())(lifted)
    assert result[0, 0] == pytest.approx((pixels.rgb if lowered else lifted)[0, 0], abs=0.01)
    assert result[0, -1] == lifted[0, -1] and (np.diff(result) > 0).all()


def test_a_grid_that_clips_is_rolled_off_and_one_that_does_not_is_kept():
    ramp = np.tile(np.linspace(0, 0.95, 400, dtype=np.float32), (3, 1))
    pixels, identity = PixelSample(ramp, np.full((2, 400), 0.5), np.zeros(400)), identity_grid(GridConfig())
    assert roll_off(identity, pixels) is identity
    rolled = slice_samples(roll_off(1.2 * identity, pixels), ramp, pixels.xy)
    assert (rolled >= 1).mean() < 0.01 and rolled[:, :280] == pytest.approx(1.2 * ramp[:, :280], abs=0.02)
