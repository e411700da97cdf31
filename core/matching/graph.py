"""Finding the overlaps of a whole collection."""

from collections.abc import Callable, Sequence, Set

import numpy as np

from ..photos.thumbnail import Thumbnail
from ..workers import Workers
from .features import Features, detect_coarse_features, detect_features
from .matches import Matches, Pair, match_features
from .overlap import Overlap, sample_overlap
from .pairs import bridging_pairs, connected_groups, likely_pairs, likeness
from .tracks import TrackIndex, Tracks

BRIDGING_TRIES = (6, 12)  # per group of photos, in each further round
FIRM_LINKS = 3  # a photo with fewer overlaps is given a few more tries
FEW_PHOTOS = 32  # more start with coarse keypoints, and get fine ones only for the further tries
MAX_DETECTORS = 12  # SIFT needs about 100 MB on each thread
MAX_MATCHERS = 24  # and a pair about 40 MB

_Matcher = Callable[[Set[Pair]], Callable[[Pair], Matches | None]]  # gets ready for these pairs


class _Keypoints:
    """Each photo's, detected when they are first needed."""

    def __init__(
        self, detect: Callable[[Thumbnail], Features], thumbnails: Sequence[Thumbnail], workers: Workers
    ) -> None:
        self._detect, self._thumbnails, self._workers = detect, thumbnails, workers.at_most(MAX_DETECTORS)
        self._found: dict[int, Features] = {}

    def of(self, photos: Sequence[int]) -> list[Features]:
        new = [photo for photo in photos if photo not in self._found]
        found = self._workers.map(self._detect, [self._thumbnails[p] for p in new], "Finding keypoints")
        self._found.update(zip(new, found, strict=True))
        return [self._found[photo] for photo in photos]

    def matcher(self, pairs: Set[Pair]) -> Callable[[Pair], Matches | None]:
        self.of(sorted({photo for pair in pairs for photo in pair}))
        return lambda pair: match_features(self._found[pair[0]], self._found[pair[1]])


def find_overlaps(
    thumbnails: Sequence[Thumbnail], reference: int, tracks: Tracks | None, workers: Workers, seed: int
) -> list[Overlap]:
    """Tracks serve where there are any; keypoints are detected only if that leaves photos apart."""
    count = len(thumbnails)
    found: dict[Pair, Overlap] = {}

    def groups() -> np.ndarray:
        return connected_groups(count, found)

    def compare_all(pairs: Set[Pair], matcher: _Matcher) -> None:
        match = matcher(pairs)

        def compare(pair: Pair) -> Overlap | None:
            matches = match(pair)
            if matches is None:
                return None
            rng = np.random.default_rng([seed, *pair])
            first, second = (thumbnails[photo] for photo in pair)
            if pair[0] % 2 == 0:
                return sample_overlap(pair, first, second, matches, rng)
            # The photo whose pixels are drawn keeps a little more contrast than the one that is resampled.
            # That would add up along a chain, so the earlier and the later photo take turns.
            backwards = sample_overlap(pair[::-1], second, first, matches.swapped(), rng)
            return backwards and backwards.swapped()

        overlaps = workers.at_most(MAX_MATCHERS).map(compare, sorted(pairs), "Matching")
        found.update({overlap.pair: overlap for overlap in overlaps if overlap})

    def search(alike: np.ndarray, matcher: _Matcher, finer: _Matcher | None = None) -> None:
        group = groups()
        likely = {(a, b) for a, b in likely_pairs(alike, reference) if group[a] != group[b]}
        compare_all(likely, matcher)
        tried, matcher = (set(), finer) if finer else (likely, matcher)
        for tries in BRIDGING_TRIES:
            bridges = bridging_pairs(alike, groups(), tried, tries)
            compare_all(bridges, matcher)
            tried |= bridges
        links = np.bincount(np.array(list(found), int).ravel(), minlength=count)
        loose = np.where((links > 0) & (links < FIRM_LINKS), np.arange(count), -1)
        compare_all(bridging_pairs(alike, loose, tried | set(found), FIRM_LINKS + 1), matcher)

    if tracks is not None:
        index = TrackIndex(tracks, [(photo.rgb.shape[1], photo.rgb.shape[0]) for photo in thumbnails])
        search(index.shared_points, lambda _: index.matches)
    if groups().any():
        fine = _Keypoints(detect_features, thumbnails, workers)
        first = fine if count <= FEW_PHOTOS else _Keypoints(detect_coarse_features, thumbnails, workers)
        alike = likeness(first.of(range(count)), np.random.default_rng(seed))
        search(alike, first.matcher, None if first is fine else fine.matcher)
    return list(found.values())
