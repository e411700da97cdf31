import cv2
import numpy as np
import pytest
from chroma3d.core.harmonize import correspondences
from chroma3d.core.io.image import Thumbnail, read_thumbnail
from chroma3d.core.sfm.matching import Tracks
from chroma3d.core.training.metrics import psnr
from chroma3d.kernels.slicing.arrays import apply_grid
from PIL import ImageCms
from varied_views import exposed, harmonized, views_in_a_row


def texture(seed, level, shape=(120, 160)):
    noise = cv2.GaussianBlur(np.random.default_rng(seed).normal(size=(*shape, 3)), (0, 0), 2)
    return (level * np.exp(noise)).clip(0, 255).astype(np.uint8)


@pytest.mark.parametrize(
    ("change", "at_least"),
    [
        ({"stops": -4}, 33),
        ({"stops": 0.4, "tint": (1, 0.8, 0.5)}, 38),
        ({"stops": -1, "gamma": 1.3}, 38),
        ({"stops": -1, "light": np.exp(np.linspace(-0.5, 0.5, 320))[:, None]}, 33),
    ],
    ids=["four stops dark", "white balance", "gamma", "uneven light"],
)
def test_a_change_is_undone(change, at_least):
    truth = views_in_a_row(3, step=30)
    results, solution = harmonized([truth[0], exposed(truth[1], **change), truth[2]])
    assert psnr(results[1], truth[1]) > at_least
    assert np.array_equal(results[0], truth[0])
    assert not solution.guessed.any()


def test_consistent_photos_come_out_unchanged():
    truth = views_in_a_row(4)
    results, _ = harmonized(truth)
    assert np.array_equal(results, truth)


def test_small_differences_still_go():
    truth = views_in_a_row(4)
    results, _ = harmonized([exposed(view, -0.1 * (index % 2)) for index, view in enumerate(truth)])
    assert min(map(psnr, results, truth)) > 45


def test_another_sky_does_not_outvote_the_subject():
    reference, photo = (view.copy() for view in 2 * [texture(0, 90, (240, 320))])
    photo = exposed(photo, 1)
    reference[:150], photo[:150] = (190, 210, 240), (30, 60, 140)
    results, _ = harmonized([reference, photo])
    assert psnr(results[1][160:], reference[160:]) > 32


def test_a_grey_copy_of_a_colour_reference_stays_as_it_is():
    reference = views_in_a_row(1)[0]
    grey = cv2.cvtColor(reference, cv2.COLOR_RGB2GRAY)[..., None].repeat(3, axis=2)
    assert psnr(harmonized([reference, grey])[0][1], grey) > 45


@pytest.mark.slow
def test_a_long_noisy_chain_loses_no_contrast_or_saturation():
    """Field report 2."""
    rng = np.random.default_rng(0)
    truth = views_in_a_row(24, step=150)
    varied = [
        exposed(view, rng.uniform(-1.5, 0.3), rng.uniform(0.8, 1, 3), rng.uniform(0.9, 1.1)) for view in truth
    ]
    blotches = [cv2.resize(rng.normal(0, 3, (60, 80, 3)), (320, 240)) for _ in truth]
    noisy = [
        (view + noise).clip(0, 255).astype(np.uint8) for view, noise in zip(varied, blotches, strict=True)
    ]
    results, solution = harmonized([truth[0], *noisy[1:]], threads=2)
    last, wanted = (cv2.blur(picture, (9, 9)) for picture in (results[-1], truth[-1]))
    assert not solution.guessed.any()
    assert last.std(axis=(0, 1)) == pytest.approx(wanted.std(axis=(0, 1)), rel=0.08)
    assert np.ptp(last, axis=2).mean() == pytest.approx(np.ptp(wanted, axis=2).mean(), rel=0.12)
    assert psnr(last, wanted) > 30


def test_passers_by_do_not_colour_the_result():
    truth = views_in_a_row(2, step=20)
    crowded, clear = exposed(truth[1], -1), np.ones((240, 320), bool)
    for left in (30, 130, 230):
        crowded[90:, left : left + 45], clear[90:, left : left + 45] = (200, 20, 30), False
    results, _ = harmonized([truth[0], crowded])
    assert psnr(results[1][clear], truth[1][clear]) > 38


def test_masked_pixels_count_for_nothing():
    truth = views_in_a_row(2, step=20)
    photo, valid = exposed(truth[1], -1), np.ones((240, 320), bool)
    photo[:, 130:], valid[:, 130:] = exposed(truth[1], 0, (0.3, 1, 0.3))[:, 130:], False
    results, _ = harmonized([truth[0], Thumbnail(photo, valid)])
    assert psnr(results[1][valid], truth[1][valid]) > 38


def test_blown_highlights_get_no_tint_and_tones_keep_their_order():
    truth = views_in_a_row(2, step=20)
    _, solution = harmonized([truth[0], exposed(truth[1], 0, (1, 0.7, 0.45))])
    ramp = np.broadcast_to(np.arange(256, dtype=np.uint8)[:, None, None], (256, 1, 3))
    flat_grid = solution.grids[1][:, :, 4:5, 4:5]
    result = apply_grid(flat_grid, ramp)[:, 0].astype(int)
    assert np.ptp(result[-1]) <= 6
    assert np.diff(result @ [0.299, 0.587, 0.114]).min() >= -1


def test_a_blown_sky_does_not_turn_grey_when_its_photo_is_darkened():
    truth = views_in_a_row(2, step=20)
    bright = exposed(truth[1], 0.3)
    bright[:40, -20:] = 255  # beyond the reference's edge
    results, _ = harmonized([truth[0], bright])
    assert results[1][:40, -20:].min() >= 243  # the exposure alone would give 232


@pytest.mark.slow
def test_other_weather_does_not_turn_hues(real_data):
    paths = sorted((real_data / "wild/capricho/images").iterdir())
    _, solution = harmonized([read_thumbnail(path, 800) for path in paths], reference=1)
    red = np.full((1, 1, 3), (0.6, 0.2, 0.2), np.float32)
    reds = np.hstack([apply_grid(grid, red) for grid in solution.grids])
    turns = (cv2.cvtColor(reds, cv2.COLOR_RGB2HSV)[..., 0] + 180) % 360 - 180  # degrees
    assert abs(turns).max() < 20


def test_a_black_and_white_photo_takes_no_colour_from_the_others_nor_gives_any():
    truth = views_in_a_row(3, step=30)
    grey = cv2.cvtColor(truth[1], cv2.COLOR_RGB2GRAY)[..., None].repeat(3, axis=2)
    results, _ = harmonized([truth[0], exposed(grey, -1), exposed(truth[2], -0.5)])
    assert psnr(results[1], grey) > 32
    assert psnr(results[2], truth[2]) > 38


def test_a_photo_stored_in_mirror_image_is_matched():
    truth = views_in_a_row(2, step=20)
    light = np.exp(np.linspace(-0.5, 0.5, 320))[:, None]
    stored = exposed(truth[1], -1, light=light)[:, ::-1].copy()
    results, solution = harmonized([truth[0], Thumbnail(stored, orientation=2)])
    assert not solution.guessed.any()
    assert psnr(results[1][:, ::-1], truth[1]) > 32


def test_a_separate_group_agrees_within_itself_and_is_guessed():
    """Field report 3."""
    far = texture(1, 110, (240, 360))
    results, solution = harmonized(
        [views_in_a_row(1)[0], exposed(far[:, :320], -3), exposed(far[:, 40:], -2)]
    )
    assert solution.guessed.tolist() == [False, True, True]
    assert psnr(results[1][:, 40:], results[2][:, :-40]) > 38
    assert results[1].mean() > 1.5 * exposed(far, -3).mean()


def test_a_dark_group_that_nothing_links_is_brightened_as_one_such_photo_is():
    lit = [
        exposed(view, stops)
        for view, stops in zip(views_in_a_row(4, step=30), (0, -0.3, 0.2, -0.5), strict=True)
    ]
    other = texture(1, 110, (240, 400))
    dark = [exposed(other[:, left : left + 320], -4) for left in (0, 40, 80)]
    (*_, alone), _ = harmonized([*lit, dark[0]])
    results, solution = harmonized([*lit, *dark])
    assert solution.guessed[4:].all() and alone.mean() > 2 * dark[0].mean()
    assert results[4].mean() == pytest.approx(alone.mean(), rel=0.1)


def test_a_guess_leaves_a_small_difference_alone():
    photos = [texture(1, 110), texture(2, 100)]
    results, solution = harmonized(photos)
    assert solution.guessed.tolist() == [False, True]
    assert psnr(results[1], photos[1]) > 42


@pytest.mark.parametrize(
    "profile", [b"not a profile", ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()]
)
def test_a_guessed_photo_in_srgb_or_with_a_broken_profile_keeps_its_colours(profile):
    photos = [texture(1, 110), texture(2, 110)]
    results, _ = harmonized([photos[0], Thumbnail(photos[1], icc_profile=profile)])
    assert psnr(results[1], photos[1]) > 44


@pytest.mark.parametrize("level", [0, 128, 255])
@pytest.mark.parametrize("shape", [(1, 1), (3, 500), (64, 64)])
def test_blank_and_tiny_photos_get_finite_grids(level, shape):
    photos = [np.full((*shape, 3), level, np.uint8), *views_in_a_row(1, width=120, height=90)]
    for reference in (0, 1):
        assert np.isfinite(harmonized(photos, reference)[1].grids).all()


def test_tracks_spare_the_search_for_keypoints(monkeypatch):
    truth = views_in_a_row(2, step=60)
    xy = np.random.default_rng(0).uniform((70, 20), (310, 230), (80, 2))
    tracks = Tracks(
        photo=np.repeat([0, 1], 80),
        point=np.tile(np.arange(80), 2),
        xy=(np.concatenate([xy, xy - (60, 10)]) / (320, 240)).astype(np.float32),
    )
    monkeypatch.delattr(correspondences, "extract_sift")
    results, _ = harmonized([truth[0], exposed(truth[1], -2)], tracks=tracks)
    assert psnr(results[1], truth[1]) > 38


@pytest.mark.slow
def test_the_thread_count_does_not_change_the_grids():
    photos = [exposed(view, -0.3 * index) for index, view in enumerate(views_in_a_row(5))]
    assert np.allclose(harmonized(photos)[1].grids, harmonized(photos, threads=3)[1].grids, atol=1e-5)
