import cv2
import numpy as np
import pytest
from chroma3d.core.harmonize import correspondences
from chroma3d.core.harmonize.correspondences import OverlapConfig, find_overlaps, sample_overlap
from chroma3d.core.io.image import Thumbnail
from chroma3d.core.runtime import Workers
from chroma3d.core.sfm.features import extract_coarse_sift, extract_sift
from chroma3d.core.sfm.matching import match_features
from chroma3d.core.sfm.retrieval import component_labels
from varied_views import views_in_a_row


def matched(first, second):
    return match_features(extract_sift(Thumbnail(first)), extract_sift(Thumbnail(second)))


@pytest.mark.parametrize("zoom", [0.6, 1, 2])
def test_samples_show_the_same_surfaces_and_reach_plain_areas(zoom):
    first, second = views_in_a_row(2, step=60)
    second = cv2.resize(
        second, None, fx=zoom, fy=zoom, interpolation=cv2.INTER_AREA if zoom < 1 else cv2.INTER_CUBIC
    )
    rng = np.random.default_rng(0)
    overlap = sample_overlap(
        (0, 1), Thumbnail(first), Thumbnail(second), matched(first, second), rng, OverlapConfig()
    )
    assert np.median(abs(overlap.rgb[0] - overlap.rgb[1])) < 0.006
    assert (overlap.contrast[0] < 0.01).mean() > 0.1
    assert overlap.extent > 0.6


@pytest.mark.slow
def test_only_photos_that_coarse_keypoints_leave_apart_get_fine_ones(monkeypatch):
    photos, detected = [Thumbnail(view) for view in views_in_a_row(14, step=40)], []
    blank = Thumbnail(np.zeros_like(photos[0].rgb))

    def are_connected():
        overlaps = find_overlaps(photos, 0, None, Workers(), 0, OverlapConfig(max_fine_photos=10))
        return not component_labels(14, [overlap.pair for overlap in overlaps]).any()

    monkeypatch.setattr(correspondences, "extract_sift", lambda p: detected.append(p) or extract_sift(p))
    assert are_connected()
    assert not detected
    monkeypatch.setattr(
        correspondences, "extract_coarse_sift", lambda p: extract_coarse_sift(blank if p is photos[5] else p)
    )
    assert are_connected()
    assert any(photo is photos[5] for photo in detected) and len(detected) < 14


@pytest.mark.slow
def test_samples_favour_neither_end_of_a_chain():
    """Field report 2: a bias in each pair, however small, grows into a drift."""
    views = [Thumbnail(view) for view in views_in_a_row(9, step=47)]
    overlaps = [o for o in find_overlaps(views, 0, None, Workers(), 0) if o.pair[1] - o.pair[0] == 1]
    biases = np.array([np.log(o.contrast[0].mean() / o.contrast[1].mean()) for o in overlaps])
    assert len(biases) == 8 and abs(biases.mean()) < 0.25 * abs(biases).mean()


def test_groups_get_further_harder_tries_and_a_lone_photo_does_not(monkeypatch):
    noise = np.random.default_rng(0).integers(0, 256, (3, 30, 40, 3), np.uint8)
    first, second, lone = (
        Thumbnail(cv2.resize(each, (160, 120), interpolation=cv2.INTER_CUBIC)) for each in noise
    )
    hardest, real = [], correspondences._FeatureCache.matcher

    def matcher(self, pairs, round=None):
        hardest.extend([pairs] if round is correspondences.MATCHING_ROUNDS[-1] else [])
        return real(self, pairs, round)

    monkeypatch.setattr(correspondences._FeatureCache, "matcher", matcher)
    find_overlaps([first] * 4 + [second] * 4 + [lone], 0, None, Workers(), 0)
    once, later = hardest[0], set().union(*hardest[1:])
    assert later and not later & once and not any(8 in pair for pair in later)
