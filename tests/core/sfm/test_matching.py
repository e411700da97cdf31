"""Keypoints, the quick matcher, retrieval and the choice of pairs."""

import cv2
import numpy as np
import pytest
from chroma3d.core.io.image import Thumbnail
from chroma3d.core.sfm.features import extract_coarse_sift, extract_sift
from chroma3d.core.sfm.matching import match_features
from chroma3d.core.sfm.retrieval import (
    bridging_pairs,
    candidate_pairs,
    retrieval_scores,
    top_k_pairs,
)
from chroma3d.core.sfm.two_view import TwoViewConfig, estimate_fundamental
from varied_views import exposed, views_in_a_row


def matched(first, second):
    return match_features(extract_sift(Thumbnail(first)), extract_sift(Thumbnail(second)))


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


def test_coarse_keypoints_lie_where_fine_ones_do_and_keep_off_masks():
    view = cv2.resize(views_in_a_row(1)[0], (640, 480), interpolation=cv2.INTER_CUBIC)
    coarse = extract_coarse_sift(Thumbnail(view, np.indices((480, 640))[1] >= 200))
    matches = match_features(coarse, extract_sift(Thumbnail(view)))
    assert np.median(matches.first_xy - matches.second_xy, axis=0) == pytest.approx((0, 0), abs=0.15)
    assert coarse.keypoints[:, 0].min() > 199


def test_retrieval_finds_the_overlapping_photo_in_any_order():
    order = np.random.default_rng(0).permutation(12)
    views = views_in_a_row(12, step=100)
    scores = retrieval_scores(
        [extract_sift(Thumbnail(views[place])) for place in order], np.random.default_rng(0)
    )
    np.fill_diagonal(scores, -1)
    assert (abs(order[scores.argmax(axis=1)] - order) <= 2).all()


def test_pairs_grow_in_proportion_to_photos():
    pairs = candidate_pairs(np.random.default_rng(0).random((1000, 1000)), reference=500)
    assert len(pairs) < 9 * 1000
    assert {(0, 1), (0, 500), (500, 999)} <= pairs


def test_bridges_join_groups_and_repeat_no_pair():
    assert bridging_pairs(np.ones((3, 3)), np.array([0, 0, 1]), {(0, 2)}, tries=5) == {(1, 2)}


def test_top_k_pairs_leave_out_the_photo_itself_and_scores_that_are_not_finite():
    scores = np.array([[9, 1, 2, -np.inf], [1, 9, 5, 3], [2, 5, 9, 4], [-np.inf, 3, 4, 9]])
    assert top_k_pairs(scores, 1) == {(0, 2), (1, 2), (2, 3)}
    assert top_k_pairs(scores, 3, [0]) == {(0, 1), (0, 2)}


def test_exact_planes_are_verified_however_the_search_for_a_fundamental_matrix_ends():
    rng = np.random.default_rng(0)
    for count in rng.integers(12, 80, 600):
        xy = rng.uniform(0, 600, (count, 2)).astype(np.float32)
        assert estimate_fundamental(xy, xy, TwoViewConfig(ransac_iterations=300))[1].all()
