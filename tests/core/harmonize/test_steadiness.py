from pathlib import Path

import cv2
import numpy as np
import pytest
from chroma3d.core.harmonize.correspondences import Overlap
from chroma3d.core.harmonize.estimate import choose_reference, harmonize
from chroma3d.core.harmonize.photo_set import PhotoSet
from chroma3d.core.harmonize.steadiness import SteadinessConfig, find_steady_overlaps, find_steady_photos
from chroma3d.core.io.collection import PhotoEntry
from chroma3d.core.io.image import Thumbnail
from chroma3d.core.models.chroma.weights import read_weights
from chroma3d.core.runtime import Workers
from chroma3d.core.sfm.matching import Tracks

COUNT, SIDE, STEP = 12, 120, 20
WIDTH = SIDE + STEP * COUNT


def smooth(seed, cell, channels=3):
    values = np.random.default_rng(seed).random((SIDE // cell, WIDTH // cell, channels), np.float32)
    return cv2.resize(values, (WIDTH, SIDE), interpolation=cv2.INTER_CUBIC).reshape(SIDE, WIDTH, channels)


def pan(change=lambda index, rgb: rgb, gloss=0.0):
    """Photos along a wall, and their tracks. `gloss` brightens each point at a rate of its own."""
    wall, shine, photos, observed = 0.25 + 0.35 * smooth(0, 6), smooth(1, 6, 1) - 0.35, [], []
    points = np.random.default_rng(2).integers(0, (WIDTH, SIDE), (900, 2)) + 0.5
    for index in range(COUNT):
        rgb = (wall * np.exp(gloss * (index - COUNT / 2) * shine))[:, STEP * index :][:, :SIDE]
        noise = np.random.default_rng(index).normal(0, 3, rgb.shape)
        photos.append(Thumbnail((255 * change(index, rgb) + noise).clip(0, 255).round().astype(np.uint8)))
        xy = (points - (STEP * index, 0)) / SIDE
        seen = np.flatnonzero((xy[:, 0] > 0) & (xy[:, 0] < 1))
        observed.append((np.full(len(seen), index), seen, xy[seen].astype(np.float32)))
    return photos, Tracks(*map(np.concatenate, zip(*observed, strict=True)))


def steady(*arguments, **options):
    return find_steady_photos(*pan(*arguments, **options), Workers()).indices


def photo_set(thumbnails, reference):
    entries = tuple(PhotoEntry(f"{index}.jpg", Path(f"{index}.jpg")) for index in range(COUNT))
    return PhotoSet(entries, tuple(thumbnails), ((SIDE, SIDE),) * COUNT, reference=reference)


def vignette(index, rgb):
    x = np.linspace(-1, 1, SIDE) ** 2
    return rgb * (1 - 0.3 * (index % 3) / 2 * (x[:, None, None] + x[:, None] - 2 / 3))


def one_dark(index, rgb):
    return rgb * (0.75 if index == 8 else 1)


@pytest.mark.parametrize("gloss", [0, 0.1])
def test_a_locked_exposure_is_steady_even_on_gloss(gloss):
    assert steady(gloss=gloss) == set(range(COUNT))


@pytest.mark.parametrize(
    "change",
    [
        lambda index, rgb: rgb * (1 + 0.05 * (index % 3 - 1)),
        lambda index, rgb: rgb * 1.015**index,
        lambda index, rgb: rgb * (1 + 0.06 * (index % 3 - 1), 1, 1),
        vignette,
    ],
    ids=["flicker", "drift", "white balance", "vignetting"],
)
def test_changes_of_the_camera_are_not(change):
    assert not steady(change)


def test_the_majority_is_steady_without_a_stray_photo_or_a_run_of_them():
    assert steady(one_dark) == set(range(COUNT)) - {8}
    assert steady(lambda index, rgb: rgb * (0.75 if index > 8 else 1)) == set(range(9))


def chain_of_overlaps(changes):
    """Overlaps of each photo with the next, between which the log colours change by so much, with gloss."""
    rng, ones, overlaps = np.random.default_rng(0), np.ones(128, np.float32), []
    for index, change in enumerate(changes):
        rgb = rng.uniform(0.3, 0.6, (3, 128)) * np.exp(rng.normal(0, 0.02, (2, 3, 128)))
        rgb[1] *= np.exp(change)
        xy = rng.random((2, 2, 128))
        overlaps.append(Overlap((index, index + 1), xy, rgb, 0 * xy[0], 0 * rgb, ones, ones, 0.5))
    return overlaps


def test_exposure_tags_settle_a_doubtful_case_but_not_a_clear_one():
    def is_steady(change, stops):
        return find_steady_overlaps(chain_of_overlaps(change * np.resize([1, -1], 11)), stops).steady.all()

    locked, automatic, unknown = [0.0] * 12, [0.0, 0.3] * 6, [None] * 12
    assert is_steady(0.021, locked) and not is_steady(0.021, unknown)
    assert is_steady(0.015, unknown) and not is_steady(0.015, automatic)
    assert not is_steady(0.1, locked)


def test_groups_that_nothing_links_are_each_steady_with_a_camera_of_their_own():
    overlaps = [each for each in chain_of_overlaps([0] * 11) if each.pair[1] % 4]
    steadiness = find_steady_overlaps(overlaps, [None] * 12)
    assert np.flatnonzero(steadiness.kept(5)).tolist() == [4, 5, 6, 7]
    assert steadiness.steady.all() and steadiness.chain == sorted(each.pair for each in overlaps)


def test_a_drift_too_slow_to_show_between_neighbours_is_corrected():
    steadiness = find_steady_overlaps(chain_of_overlaps([0.008] * 59), [None] * 60)
    assert not steadiness.indices and steadiness.shares(0, 1, SteadinessConfig())[-1] > 0.99


def test_without_tracks_nothing_is_known_to_agree():
    assert not find_steady_photos(pan()[0], None, Workers()).indices


def test_the_reference_is_chosen_among_the_steady_without_dinov2():
    chosen = choose_reference(photo_set(pan()[0], None), Workers(), {4})
    assert (chosen.reference, chosen.notes) == (4, [])


@pytest.mark.slow
def test_only_the_stray_photo_is_recoloured_unless_it_is_the_reference():
    (thumbnails, tracks), truth = pan(one_dark), pan()[0]
    steadiness = find_steady_photos(thumbnails, tracks, Workers())

    def recoloured(reference):
        options = {"tracks": tracks, "workers": Workers(), "seed": 0, "device": "cpu"}
        result = harmonize(photo_set(thumbnails, reference), read_weights(), steadiness=steadiness, **options)
        return np.array([result.recolour(f"{i}.jpg", photo.rgb) for i, photo in enumerate(thumbnails)])

    errors = abs(recoloured(0).astype(int) - [photo.rgb for photo in truth]).mean(axis=(1, 2, 3))
    assert errors[8] < 3 and not np.delete(errors, 8).any()
    assert recoloured(8)[7].mean() == pytest.approx(0.75 * truth[7].rgb.mean(), abs=3)
