"""The shipped network, alone and as the solver's prior."""

from pathlib import Path

import cv2
import numpy as np
import pytest
from chroma3d.core.errors import InputError
from chroma3d.core.harmonize.estimate import harmonize
from chroma3d.core.harmonize.network import UncertainGrids, effective_resistance
from chroma3d.core.harmonize.photo_set import PhotoSet
from chroma3d.core.io.collection import PhotoEntry
from chroma3d.core.io.image import Thumbnail, read_thumbnail
from chroma3d.core.models.chroma.weights import read_weights
from chroma3d.core.runtime import Workers
from chroma3d.core.training.metrics import psnr
from chroma3d.kernels.slicing.arrays import apply_grid
from PIL import Image, ImageOps
from varied_views import exposed, views_in_a_row

WEIGHTS = read_weights()
RAMP = np.exp(np.linspace(-0.4, 0.4, 320))[:, None] * np.exp(np.linspace(-0.2, 0.2, 240))[:, None, None]


def run(photos, *, matching, reference=0):
    thumbnails = [photo if isinstance(photo, Thumbnail) else Thumbnail(photo) for photo in photos]
    entries = tuple(PhotoEntry(str(number), Path()) for number in range(len(photos)))
    sizes = tuple(photo.rgb.shape[1::-1] for photo in thumbnails)
    photos = PhotoSet(entries, tuple(thumbnails), sizes, reference=reference)
    result = harmonize(photos, WEIGHTS, matching=matching, workers=Workers(), seed=0, device="cpu")
    return [apply_grid(grid, photo.rgb) for grid, photo in zip(result.grids, thumbnails, strict=True)], result


def texture(seed):
    noise = cv2.GaussianBlur(np.random.default_rng(seed).normal(size=(240, 360, 3)), (0, 0), 2)
    return (110 * np.exp(noise)).clip(0, 255).astype(np.uint8)


@pytest.mark.parametrize("matching", [False, pytest.param(True, marks=pytest.mark.slow)])
@pytest.mark.parametrize(
    "change", [{}, {"stops": -3}, {"tint": (1, 0.8, 0.5), "gamma": 1.2}, {"stops": -1, "light": RAMP}]
)
def test_a_change_is_undone(change, matching):
    truth = views_in_a_row(3, step=30)
    results, result = run([exposed(truth[0], **change), *truth[1:]], matching=matching, reference=1)
    alone = 26 if "light" in change else 31  # the network removes only part of a steep ramp
    assert psnr(results[0], truth[0]) > (34 if matching else alone)
    assert np.array_equal(results[1], truth[1])
    assert (result.confidence[1] == 1).all() and not result.guessed.any()


@pytest.mark.slow
def test_the_network_leaves_steady_photos_alone_but_not_the_odd_one_out():
    truth = views_in_a_row(9, step=25)
    assert min(map(psnr, run(truth, matching=False)[0][1:], truth[1:])) > 38
    results, _ = run([truth[0], exposed(truth[1], -1), *truth[2:]], matching=False)
    assert psnr(results[1], truth[1]) > 31


@pytest.mark.parametrize("orientation", range(2, 9))
def test_the_network_sees_photos_upright(orientation):
    truth = views_in_a_row(2, step=30)
    shot = exposed(truth[1], -1, light=RAMP)
    places = Image.fromarray(np.arange(240 * 320, dtype=np.int32).reshape(240, 320))
    places.getexif()[0x0112] = {6: 8, 8: 6}.get(orientation, orientation)  # the inverse turn
    order = np.asarray(ImageOps.exif_transpose(places))
    stored = Thumbnail(shot.reshape(-1, 3)[order], orientation=orientation)
    turned, upright = (run([truth[0], photo], matching=False)[0][1] for photo in (stored, shot))
    assert psnr(turned, upright.reshape(-1, 3)[order]) > 45


def test_the_network_does_not_see_masked_pixels():
    truth = views_in_a_row(2, step=20)
    photo, valid = exposed(truth[1], -1), np.ones((240, 320), bool)
    photo[:, 200:], valid[:, 200:] = (0, 255, 0), False
    results, _ = run([truth[0], Thumbnail(photo, valid)], matching=False)
    assert psnr(results[1][valid], truth[1][valid]) > 30


def test_a_black_and_white_photo_stays_so():
    truth = views_in_a_row(2, step=30)
    results, _ = run([truth[0], truth[1][..., [1, 1, 1]] // 2], matching=False)
    assert np.ptp(results[1], axis=2).max() <= 1


def test_a_black_and_white_reference_can_turn_every_photo_grey():
    truth = views_in_a_row(2, step=30)
    _, in_colour = run(truth, matching=False)
    assert in_colour.grey_if_reference_is() is in_colour
    _, result = run([truth[0][..., [1, 1, 1]], truth[1]], matching=False)
    assert np.ptp(result.grey_if_reference_is().recolour("1", truth[1]), axis=2).max() == 0
    assert result.recolour("0", truth[0]) is truth[0]


def test_confidence_falls_where_nothing_is_shared_or_a_photo_is_blown():
    truth = views_in_a_row(3, step=20)
    photos = [truth[0], exposed(truth[1], -1), exposed(truth[2], 2.5), texture(0)]
    _, result = run(photos, matching=False)
    _, dim, blown, strange = map(apply_grid, result.confidence, photos)
    white = photos[2].min(axis=2) == 255
    assert dim.mean() > strange.mean()
    assert blown[white].mean() < blown[photos[2].max(axis=2) < 200].mean()


def test_a_dark_photo_that_matches_nothing_is_brightened_and_a_flat_one_is_left_alone():
    views = views_in_a_row(2)
    photos = [views[0], exposed(texture(0), -4), np.full_like(views[0], (60, 110, 40))]
    results, joined = run(photos, matching=True)
    assert joined.guessed.tolist() == [False, True, True]
    assert results[1].mean() > 1.3 * photos[1].mean()
    assert psnr(results[2], photos[2]) > 40


@pytest.mark.slow
def test_a_separate_group_agrees_within_itself_and_goes_towards_where_the_network_says():
    far = texture(1)
    photos = [views_in_a_row(1)[0], exposed(far[:, :320], -4), exposed(far[:, 40:], -3)]
    (results, joined), (alone, _) = run(photos, matching=True), run(photos, matching=False)
    assert joined.guessed.tolist() == [False, True, True]
    assert psnr(results[1][:, 40:], results[2][:, :-40]) > 38
    assert 1.3 * np.mean(photos[1:]) < np.mean(results[1:]) < 1.05 * np.mean(alone[1:])


def test_matches_raise_the_confidence_by_how_much_they_cover():
    predicted = UncertainGrids(np.zeros(4), np.full((4, 1, 1, 1, 1), 0.05, np.float32), np.full(4, 0.05))
    photos = np.arange(4)
    confidence = predicted.confidence_with_matches({(0, 1): 1, (0, 2): 1e-4}, photos == 0, photos == 3)
    reference, well_matched, barely_matched, guessed = confidence.ravel()
    assert 1 == reference > well_matched > barely_matched > guessed == 0.5


def test_a_reference_with_no_valid_pixel_is_refused():
    view = views_in_a_row(1)[0]
    with pytest.raises(InputError, match="transparent or masked"):
        run([Thumbnail(view, np.zeros(view.shape[:2], bool)), view], matching=True)


def test_resistance_adds_up_along_a_chain_and_falls_with_another_way():
    anchors, chain = np.array([True, False, False, True]), {(0, 1): 0.5, (1, 2): 0.1}
    assert effective_resistance(chain, anchors) == pytest.approx([0, 2, 12, 0])
    assert effective_resistance(chain | {(0, 2): 1 / 12}, anchors)[2] == pytest.approx(6)


@pytest.mark.parametrize("level", [0, 128, 255])
@pytest.mark.parametrize("shape", [(1, 1), (3, 500)])
@pytest.mark.slow
def test_blank_and_tiny_photos_get_finite_grids(level, shape):
    photos = [np.full((*shape, 3), level, np.uint8), *views_in_a_row(1, width=120, height=90)]
    for reference in (0, 1):
        result = run(photos, matching=True, reference=reference)[1]
        assert np.isfinite(result.grids).all() and np.isfinite(result.confidence).all()


@pytest.mark.slow
@pytest.mark.parametrize(("folder", "name"), [("notre-dame", "5642146713"), ("capricho", "9021960907")])
def test_another_days_sky_keeps_its_hue(real_data, folder, name):
    paths = sorted((real_data / "wild" / folder / "images").iterdir())
    photos = [read_thumbnail(path, 800) for path in paths]
    index = next(index for index, path in enumerate(paths) if path.name.startswith(name))
    results, _ = run(photos, matching=True, reference=int(folder == "capricho"))
    skies = [rgb[:60, 450:560].reshape(-1, 3).mean(axis=0) for rgb in (photos[index].rgb, results[index])]
    before, after = ((blue - red) / green for red, green, blue in skies)
    assert after == pytest.approx(before, rel=0.67, abs=0.04)
