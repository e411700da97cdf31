import cv2
import numpy as np
import pytest
from chroma3d.core.matching.features import detect_features
from chroma3d.core.matching.matches import match_features
from chroma3d.core.matching.overlap import sample_overlap
from chroma3d.core.matching.pairs import bridging_pairs, likely_pairs, likeness
from chroma3d.core.photos.thumbnail import Thumbnail
from varied_views import exposed, views_in_a_row


def matched(first, second):
    return match_features(detect_features(Thumbnail(first)), detect_features(Thumbnail(second)))


def test_a_photo_four_stops_too_dark_is_matched():
    first, second = views_in_a_row(2, step=60)
    matches = matched(first, exposed(second, -4))
    assert len(matches) > 40
    assert np.median(matches.first_xy - matches.second_xy, axis=0) == pytest.approx((60, 10), abs=0.1)


def test_keypoints_have_pixel_centres_at_one_half():
    [view] = views_in_a_row(1)
    matches = matched(view, view[::-1, ::-1].copy())
    assert np.median(matches.first_xy + matches.second_xy, axis=0) == pytest.approx((320, 240), abs=0.15)


def test_unrelated_photos_do_not_match():
    noise = cv2.GaussianBlur(np.random.default_rng(0).integers(0, 256, (240, 320, 3), np.uint8), (0, 0), 1.5)
    assert matched(views_in_a_row(1)[0], noise) is None


@pytest.mark.parametrize("zoom", [0.6, 1, 2])
def test_samples_show_the_same_surfaces_and_reach_plain_areas(zoom):
    first, second = views_in_a_row(2, step=60)
    second = cv2.resize(
        second, None, fx=zoom, fy=zoom, interpolation=cv2.INTER_AREA if zoom < 1 else cv2.INTER_CUBIC
    )
    rng = np.random.default_rng(0)
    overlap = sample_overlap((0, 1), Thumbnail(first), Thumbnail(second), matched(first, second), rng)
    assert np.median(abs(overlap.rgb[0] - overlap.rgb[1])) < 0.006
    assert (overlap.contrast[0] < 0.01).mean() > 0.15
    assert overlap.extent > 0.6


def test_retrieval_finds_the_overlapping_photo_in_any_order():
    order = np.random.default_rng(0).permutation(12)
    views = views_in_a_row(12, step=100)
    alike = likeness([detect_features(Thumbnail(views[place])) for place in order], np.random.default_rng(0))
    np.fill_diagonal(alike, -1)
    assert (abs(order[alike.argmax(axis=1)] - order) <= 2).all()


def test_pairs_grow_in_proportion_to_photos():
    pairs = likely_pairs(np.random.default_rng(0).random((1000, 1000)), reference=500)
    assert len(pairs) < 9 * 1000
    assert {(0, 1), (0, 500), (500, 999)} <= pairs


def test_bridges_join_groups_and_repeat_no_pair():
    assert bridging_pairs(np.ones((3, 3)), np.array([0, 0, 1]), {(0, 2)}, tries=5) == {(1, 2)}
