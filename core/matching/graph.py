"""Finding the overlaps of a whole collection."""

from collections.abc import Callable, Sequence

import numpy as np

from ..photos.thumbnail import Thumbnail
from ..workers import Workers
from .features import detect_features
from .matches import Matches, Pair, match_features
from .overlap import Overlap, sample_overlap
from .pairs import bridging_pairs, connected_groups, likely_pairs, likeness
from .tracks import TrackIndex, Tracks

BRIDGING_TRIES = (6, 12)  # per group of photos, in each further round
FIRM_LINKS = 3  # a photo with fewer overlaps is given a few more tries
MAX_DETECTORS = 12  # SIFT needs about 100 MB on each thread
MAX_MATCHERS = 24  # and a pair about 40 MB


def find_overlaps(
    thumbnails: Sequence[Thumbnail], reference: int, tracks: Tracks | None, workers: Workers, seed: int
) -> list[Overlap]:
    """Tracks serve where there are any; keypoints are detected only if that leaves photos apart."""
    found: dict[Pair, Overlap] = {}

    def groups() -> np.ndarray:
        return connected_groups(len(thumbnails), found)

    def search(alike: np.ndarray, match: Callable[[Pair], Matches | None]) -> None:
        def compare(pair: Pair) -> Overlap | None:
            matches = match(pair)
            if matches is None:
                return None
            rng = np.random.default_rng([seed, *pair])
            return sample_overlap(pair, thumbnails[pair[0]], thumbnails[pair[1]], matches, rng)

        def compare_all(pairs: set[Pair]) -> None:
            overlaps = workers.at_most(MAX_MATCHERS).map(compare, sorted(pairs), "Matching")
            found.update({overlap.pair: overlap for overlap in overlaps if overlap})

        group = groups()
        tried = {(a, b) for a, b in likely_pairs(alike, reference) if group[a] != group[b]}
        compare_all(tried)
        for tries in BRIDGING_TRIES:
            bridges = bridging_pairs(alike, groups(), tried, tries)
            compare_all(bridges)
            tried |= bridges
        links = np.bincount(np.array(list(found), int).ravel(), minlength=len(thumbnails))
        loose = np.where((links > 0) & (links < FIRM_LINKS), np.arange(len(links)), -1)
        compare_all(bridging_pairs(alike, loose, tried | set(found), FIRM_LINKS + 1))

    if tracks is not None:
        index = TrackIndex(tracks, [(photo.rgb.shape[1], photo.rgb.shape[0]) for photo in thumbnails])
        search(index.shared_points, index.matches)
    if groups().any():
        features = list(workers.at_most(MAX_DETECTORS).map(detect_features, thumbnails, "Finding keypoints"))
        alike = likeness(features, np.random.default_rng(seed))
        search(alike, lambda pair: match_features(features[pair[0]], features[pair[1]]))
    return list(found.values())
