"""Reading and choosing the reference. test_network.py and test_match.py have the last stage."""

import os

import pytest
from chroma3d.core.errors import InputError
from chroma3d.core.harmonize.estimate import choose_reference
from chroma3d.core.harmonize.photo_set import read_photos
from chroma3d.core.io.collection import PhotoEntry
from chroma3d.core.runtime import Workers
from shoots import save, shot


@pytest.fixture
def entries(tmp_path):
    return [PhotoEntry(name, save(tmp_path / name, shot(0))) for name in ("a.jpg", "b.jpg", "c.jpg")]


def read(entries, reference=None):
    return read_photos(entries, reference, workers=Workers(), max_pixels=10**6, long_side=64)


def test_an_unreadable_photo_is_listed_but_an_unreadable_reference_is_refused(entries):
    os.truncate(entries[0].path, 900)
    photos = read(entries, entries[2])
    assert (photos.names, photos.reference_entry) == (["b.jpg", "c.jpg"], entries[2])
    assert [failure.name for failure in photos.failures] == ["a.jpg"]
    for own in (entries, entries[1:]):
        with pytest.raises(InputError, match=r"a\.jpg: damaged"):
            read(own, entries[0])


def test_an_outside_reference_comes_last_and_may_share_a_name(entries):
    photos = read(entries[:2], PhotoEntry("a.jpg", entries[2].path))
    assert (photos.names, photos.own_names) == (["a.jpg", "b.jpg", "a.jpg"], ["a.jpg", "b.jpg"])
    assert (photos.reference, photos.outside) == (2, True)
    assert choose_reference(photos, Workers()) is photos


def test_a_selection_keeps_the_reference(entries):
    photos = read(entries, entries[0])
    assert photos.select({"a.jpg", "c.jpg"}).reference == 0
    without = photos.select({"c.jpg"})
    assert (without.names, without.reference) == (["c.jpg", "a.jpg"], 1)


def test_the_reference_is_chosen_among_the_selected(entries):
    photos = choose_reference(read(entries).select({"b.jpg"}), Workers())
    assert (photos.reference_entry, len(photos.ranking.scores)) == (entries[1], 1)
