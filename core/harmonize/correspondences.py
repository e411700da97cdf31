"""Colour correspondences: for each pair of photos that overlap, a few hundred samples of the same surfaces.

Keypoints lie only on texture, but sky and plain walls have colours to match too. So a pair's sparse matches
seed a dense `alignment`, and samples are drawn wherever the aligned pictures agree in structure.
S counts a pair's samples, and P pairs.
"""

from collections.abc import Callable, Sequence, Set
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from ..io.image import Thumbnail
from ..runtime import Workers
from ..sfm.features import MAX_DETECTORS, SiftFeatures, extract_coarse_sift, extract_sift
from ..sfm.matching import (
    MATCHING_ROUNDS,
    MatcherConfig,
    Matches,
    MatchingRound,
    Pair,
    TrackIndex,
    Tracks,
    match_features,
)
from ..sfm.retrieval import (
    bridging_pairs,
    candidate_pairs,
    component_labels,
    retrieval_scores,
    sequential_pairs,
)
from .alignment import AlignmentConfig, Canvas, align_densely, warp
from .sky import NO_SKY

_Matcher = Callable[[Set[Pair]], Callable[[Pair], Matches | None]]  # gets ready to match these pairs


@dataclass(frozen=True)
class OverlapConfig(AlignmentConfig):
    """Which pairs are tried, and how each is sampled."""

    max_fine_photos: int = 32  # more try their likely pairs coarsely, and only further ones finely
    fine_steps: tuple[int, ...] = (1, 2)  # neighbours in name order, that get the first fine try
    bridging_tries: tuple[int, ...] = (6, 12)  # for each separate group of photos, in each further round
    harder_passes: int = 3  # through the matcher's harder rounds, while groups stay apart
    max_harder_pairs: int = 60  # in each of the matcher's harder rounds, so that unrelated photos still end
    firm_links: int = 3  # a photo with fewer overlaps is given a few more tries
    max_threads: int = 24  # a pair needs about 40 MB
    canvas_side: int = 288  # pixels at which a pair is aligned
    min_confirmed_pixels: int = 60  # whose structure must then agree
    samples: int = 576  # S
    reference_samples: int = 1152  # S for the reference's pairs, whose colours are right by definition
    keypoint_share: float = 0.25  # of those, at most, that sit on the matches themselves
    plain_chance: float = 0.35  # of a plain pixel to be drawn, against a textured one
    min_samples: int = 8  # outside the masks
    coarse_area: float = 0.5  # the share of those pixels and samples that a coarse try takes

    def coarse(self) -> "OverlapConfig":
        """Scale the canvas and the samples down for a coarse try."""
        return replace(
            self,
            canvas_side=round(self.canvas_side * self.coarse_area**0.5),
            min_confirmed_pixels=round(self.min_confirmed_pixels * self.coarse_area),
            samples=round(self.samples * self.coarse_area),
        )


@dataclass(frozen=True)
class Overlap:
    """Samples of what two photos share, in random order. Axis 0 runs over the two photos."""

    pair: Pair
    xy: np.ndarray  # [2, 2, S] float32, in 0..1 of the width and height
    rgb: np.ndarray  # [2, 3, S] float32 in 0..1: the mean of a small patch
    contrast: np.ndarray  # [2, S] float32: the standard deviation within that patch
    clipped: np.ndarray  # [2, 3, S] float32: the share of the patch at the top of the range
    weight: np.ndarray  # [S] float32 in 0..1; 0 pads a small overlap to S samples
    subject: np.ndarray  # [S] float32 in 0..1: how surely texture proves that both show one surface
    extent: float  # the share of one photo that was found in the other
    error: float = 0  # the least that is expected of the colours, in 0..1, if the second's are only predicted

    def swapped(self) -> "Overlap":
        """Exchange the two photos."""
        xy, rgb, contrast, clipped = (both[::-1] for both in (self.xy, self.rgb, self.contrast, self.clipped))
        return replace(self, pair=self.pair[::-1], xy=xy, rgb=rgb, contrast=contrast, clipped=clipped)

    def seen_from(self, photo: int) -> "Overlap":
        """Put one of the two photos first."""
        return self if self.pair[0] == photo else self.swapped()


@dataclass(frozen=True)
class OverlapBatch:
    """P overlaps. The fields are those of `Overlap`, with one more axis in front."""

    pairs: np.ndarray  # [P, 2]
    xy: np.ndarray
    rgb: np.ndarray
    contrast: np.ndarray
    clipped: np.ndarray
    weight: np.ndarray
    subject: np.ndarray
    extent: np.ndarray
    error: np.ndarray

    @classmethod
    def stack(cls, overlaps: Sequence[Overlap], samples: int | None = None) -> "OverlapBatch":
        """Stack the first `samples` of each overlap, or as many as the smallest has."""
        count = min(len(each.weight[:samples]) for each in overlaps)
        names = ("xy", "rgb", "contrast", "clipped", "weight", "subject")
        arrays = [[getattr(each, name)[..., :count] for each in overlaps] for name in names]
        arrays += [[each.extent for each in overlaps], [each.error for each in overlaps]]
        return cls(np.array([each.pair for each in overlaps]), *(np.array(a, np.float32) for a in arrays))


def weighted_median(values: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """Take the weighted median of each row of [P, S]."""
    rows, order = np.arange(len(values)), np.argsort(values, axis=1)
    totals = np.cumsum(weights[rows[:, None], order], axis=1)
    return values[rows, order[rows, (totals < totals[:, -1:] / 2).sum(axis=1)]]


def viewpoint_change(overlaps: Sequence[Overlap]) -> float:
    """Rate from 0 to 1 how surely the viewpoint changes within most overlaps, and with it the gloss."""
    return min(float(np.median(parallax(OverlapBatch.stack(overlaps)))), 1) if overlaps else 0


def parallax(batch: OverlapBatch, full_warp: float = 0.004) -> np.ndarray:
    """Measure how far each pair's median sample lies from where a shift, turn and stretch would put it: [P].

    Args:
        full_warp: The unit, as a share of a photo's size. From there on the viewpoint has surely changed.
    """
    weight, (source, target) = batch.weight * batch.subject + 1e-9, batch.xy.astype(float).swapaxes(0, 1)
    design = np.concatenate([source, np.ones_like(source[:, :1])], axis=1)  # [P, 3, S]
    weighted = (design * weight[:, None] ** 2).swapaxes(1, 2)
    affine = target @ weighted @ np.linalg.pinv(design @ weighted)
    return weighted_median(np.linalg.norm(affine @ design - target, axis=1), weight) / full_warp


def find_overlaps(
    thumbnails: Sequence[Thumbnail],
    reference: int,
    tracks: Tracks | None,
    workers: Workers,
    seed: int,
    config: OverlapConfig = OverlapConfig(),
    skies: Sequence[np.ndarray] | None = None,
    joined: Sequence[Pair] = (),
) -> list[Overlap]:
    """Find and sample a few overlaps for each photo, so that all that can be connected are.

    A model's `tracks` serve where there are any. Keypoints are extracted only if that leaves photos apart.
    `skies` are as `find_skies` maps them. Photos that are `joined` need no overlap between them.
    """
    search = _OverlapSearch(
        thumbnails, skies or [NO_SKY] * len(thumbnails), joined, reference, workers, seed, config
    )
    if tracks is not None:
        index = TrackIndex(tracks, [(photo.rgb.shape[1], photo.rgb.shape[0]) for photo in thumbnails])
        search.run(index.shared_points, lambda _: index.matches)
    if search.groups().any():
        fine = first = _FeatureCache(extract_sift, thumbnails, workers)
        if len(thumbnails) > config.max_fine_photos:
            first = _FeatureCache(extract_coarse_sift, thumbnails, workers)
        scores = retrieval_scores(first.features(range(len(thumbnails))), np.random.default_rng(seed))
        search.run(scores, first.matcher, None if first is fine else fine.matcher)
        tried: dict[MatchingRound, set[Pair]] = {round: set() for round in MATCHING_ROUNDS}
        for round in MATCHING_ROUNDS * config.harder_passes:
            tried[round] |= search.bridge_harder(
                scores, round, partial(fine.matcher, round=round), tried[round]
            )
    return list(search.found.values())


class _OverlapSearch:
    """The graph of overlaps, as it grows."""

    def __init__(
        self,
        thumbnails: Sequence[Thumbnail],
        skies: Sequence[np.ndarray],
        joined: Sequence[Pair],
        reference: int,
        workers: Workers,
        seed: int,
        config: OverlapConfig,
    ) -> None:
        self._thumbnails, self._reference, self._seed, self._config = thumbnails, reference, seed, config
        self._skies, self._joined, self._workers = skies, joined, workers.at_most(config.max_threads)
        self.found: dict[Pair, Overlap] = {}

    def groups(self) -> np.ndarray:
        """Label each photo with its connected component."""
        return component_labels(len(self._thumbnails), [*self.found, *self._joined])

    def run(self, scores: np.ndarray, matcher: _Matcher, finer: _Matcher | None = None) -> None:
        """Try the likely pairs by `scores` [N, N], then bridges between groups, then loosely linked photos.

        A `finer` matcher takes over after the likely pairs. It may try those again, neighbours first.
        """
        count, firm_links, group = len(self._thumbnails), self._config.firm_links, self.groups()
        likely = {(a, b) for a, b in candidate_pairs(scores, self._reference) if group[a] != group[b]}
        self._try_pairs(likely, matcher, coarsely=count > self._config.max_fine_photos)
        tried = likely
        if finer:  # over a forest, say, order tells more than retrieval does
            group, matcher = self.groups(), finer
            tried = {
                (a, b) for a, b in sequential_pairs(count, self._config.fine_steps) if group[a] != group[b]
            }
            self._try_pairs(tried, matcher)
        tried = self._bridge(scores, matcher, tried)
        links = np.bincount(np.array(list(self.found), int).ravel(), minlength=count)
        loose = np.where((links > 0) & (links < firm_links), np.arange(count), -1)
        self._try_pairs(bridging_pairs(scores, loose, tried | set(self.found), firm_links + 1), matcher)

    def bridge_harder(
        self, scores: np.ndarray, round: MatchingRound, matcher: _Matcher, tried: Set[Pair]
    ) -> set[Pair]:
        """Try the best pairs between separate groups in a harder round of matching, and return them.

        If the round has `tried` pairs before, it goes on only for groups of several photos.
        """
        groups = self.groups()
        if tried:
            several = np.bincount(groups)[groups] > 1
            scores = np.where(np.outer(several, several), scores, -np.inf)
        bridges = sorted(
            bridging_pairs(scores, groups, tried, round.partners), key=lambda pair: (-scores[pair], pair)
        )
        best = set(bridges[: max(self._config.max_harder_pairs - len(tried), 0)])
        self._try_pairs(best, matcher)
        return best

    def _bridge(self, scores: np.ndarray, matcher: _Matcher, tried: set[Pair]) -> set[Pair]:
        """Try the best pairs between separate groups, and return them with those `tried` before."""
        for tries in self._config.bridging_tries:
            bridges = bridging_pairs(scores, self.groups(), tried, tries)
            self._try_pairs(bridges, matcher)
            tried = tried | bridges
        return tried

    def _try_pairs(self, pairs: Set[Pair], matcher: _Matcher, *, coarsely: bool = False) -> None:
        if not pairs:
            return
        match, config = matcher(pairs), self._config.coarse() if coarsely else self._config
        overlaps = self._workers.map(
            lambda pair: self._sample(pair, match(pair), config), sorted(pairs), "Matching"
        )
        self.found.update({overlap.pair: overlap for overlap in overlaps if overlap})

    def _sample(self, pair: Pair, matches: Matches | None, config: OverlapConfig) -> Overlap | None:
        if matches is None:
            return None
        rng = np.random.default_rng([self._seed, *pair])
        first, second = (self._thumbnails[photo] for photo in pair)
        skies = [self._skies[photo] for photo in pair]
        if self._reference in pair:
            config = replace(self._config, samples=config.reference_samples)
        if pair[0] % 2 == 0:
            return sample_overlap(pair, first, second, matches, rng, config, skies)
        # The photo whose pixels are drawn keeps a little more contrast than the one that is resampled.
        # That would add up along a chain, so the earlier and the later photo take turns.
        backwards = sample_overlap(pair[::-1], second, first, matches.swapped(), rng, config, skies[::-1])
        return backwards and backwards.swapped()


class _FeatureCache:
    """Each photo's keypoints, extracted when they are first needed."""

    def __init__(
        self, extract: Callable[[Thumbnail], SiftFeatures], thumbnails: Sequence[Thumbnail], workers: Workers
    ) -> None:
        self._extract, self._thumbnails, self._workers = extract, thumbnails, workers.at_most(MAX_DETECTORS)
        self._cached: dict[int, SiftFeatures] = {}

    def features(self, photos: Sequence[int]) -> list[SiftFeatures]:
        new = [photo for photo in photos if photo not in self._cached]
        found = self._workers.map(self._extract, [self._thumbnails[p] for p in new], "Finding keypoints")
        self._cached.update(zip(new, found, strict=True))
        return [self._cached[photo] for photo in photos]

    def matcher(
        self, pairs: Set[Pair], round: MatchingRound | None = None
    ) -> Callable[[Pair], Matches | None]:
        photos = sorted({photo for pair in pairs for photo in pair})
        self.features(photos)
        if round is None:
            return lambda pair: match_features(self._cached[pair[0]], self._cached[pair[1]])

        def with_views(photo: int) -> SiftFeatures:
            return self._cached[photo].with_views(self._thumbnails[photo], round.views)

        viewed = dict(
            zip(photos, self._workers.map(with_views, photos, "Finding more keypoints"), strict=True)
        )
        return lambda pair: match_features(
            viewed[pair[0]], viewed[pair[1]], view_pairs=round.view_pairs, config=MatcherConfig()
        )


def sample_overlap(
    pair: Pair,
    first: Thumbnail,
    second: Thumbnail,
    matches: Matches,
    rng: np.random.Generator,
    config: OverlapConfig,
    skies: Sequence[np.ndarray] = (NO_SKY, NO_SKY),
) -> Overlap | None:
    """Align two photos at one scale and sample what they share. None if their pixels belie the matches."""
    zoom = _spread(matches.second_xy) / _spread(matches.first_xy)
    scale = min(config.canvas_side / max(first.rgb.shape[:2]), zoom, 1)
    canvases = Canvas.of(first, skies[0], scale), Canvas.of(second, skies[1], scale / zoom)
    matches = Matches(matches.first_xy * canvases[0].scale, matches.second_xy * canvases[1].scale)
    alignment = align_densely(*canvases, matches, config)
    if alignment is None or (alignment.agreement * alignment.structure).sum() < config.min_confirmed_pixels:
        return None

    trust = alignment.trust()
    keypoints = matches.select(rng.permutation(len(matches))[: int(config.keypoint_share * config.samples)])
    chance = trust * (config.plain_chance + (1 - config.plain_chance) * alignment.structure)
    rows, columns = _draw_pixels(chance, canvases[0].rgb, config.samples - len(keypoints), rng)
    xy = np.zeros((2, config.samples, 2), np.float32)
    count = len(keypoints) + len(rows)
    order = rng.permutation(count)
    xy[0, order] = np.concatenate([keypoints.first_xy - 0.5, np.column_stack([columns, rows])])
    xy[1, order] = np.concatenate([keypoints.second_xy - 0.5, alignment.xy[rows, columns]])

    weight = (np.arange(config.samples) < count).astype(np.float32)
    for canvas, at in zip(canvases, xy, strict=True):
        weight *= warp(canvas.ignored, at[None])[0] == 0
    if np.count_nonzero(weight) < config.min_samples:
        return None
    patches = np.stack([canvas.patches(at) for canvas, at in zip(canvases, xy, strict=True)])
    patches = np.ascontiguousarray(patches.transpose(0, 3, 2, 1))  # [2, 3, 9, S]
    sizes = np.array([canvas.rgb.shape[1::-1] for canvas in canvases], np.float32)
    return Overlap(
        pair,
        xy=((xy + 0.5) / sizes[:, None]).clip(0, 1).transpose(0, 2, 1),
        rgb=patches.mean(axis=2),
        contrast=np.sqrt(patches.var(axis=2).mean(axis=1)),
        clipped=((patches - 0.955) / 0.03).clip(0, 1).mean(axis=2),
        weight=weight,
        subject=warp(alignment.structure, xy[:1])[0] ** 2,
        extent=float(trust.mean()),
    )


def _spread(xy: np.ndarray) -> float:
    """Measure the median distance of points from their middle, in pixels."""
    middle = len(xy) // 2  # np.median is several times slower
    return max(float(np.sort(np.hypot(*(xy - np.sort(xy, axis=0)[middle]).T))[middle]), 1.0)


def _draw_pixels(
    trust: np.ndarray, rgb: np.ndarray, count: int, rng: np.random.Generator
) -> tuple[np.ndarray, np.ndarray]:
    """Draw the rows and columns of up to `count` trusted pixels. Rare colours get more than their share."""
    trust, rgb = trust[1::2, 1::2], rgb[1::2, 1::2]
    rows, columns = np.nonzero(trust > 0.005)
    if len(rows) > count:
        colours = rgb[rows, columns].astype(np.float32)
        bins = ((colours * (7.99 / max(colours.max(), 1))).astype(int) @ [64, 8, 1]).astype(int)
        chance = trust[rows, columns] / np.sqrt(np.bincount(bins)[bins] + 20)
        chosen = np.argpartition(rng.exponential(size=len(rows)) / chance, count)[:count]
        rows, columns = rows[chosen], columns[chosen]
    return 2 * rows + 1, 2 * columns + 1
