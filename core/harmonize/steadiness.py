"""Finding the photos that already agree in colour: telling a change of camera from a change of viewpoint.

A surface point looks different from photo to photo for two reasons. The camera or the light changed, which
moves all the points of a photo together; or the point is glossy or was sampled at another scale, which moves
each point in its own way. So the log colours along tracks are fitted, robustly, as

    colour[photo, point] = albedo[point] + change[photo] + residual

where a photo's change is a gain per channel, plus smooth terms in place and colour for vignetting, uneven
light, tone curves and saturation. The size of the changes tells little: around a glossy table they add up to
a stop that no camera made. What tells is the *residual ratio*: the median difference between two photos of a
point once the changes are taken off, over that before. Near 1, the changes explain nothing.

N counts the photos, and M the observations of points.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import pairwise

import cv2
import numpy as np
from scipy import sparse

from ..colour import LUMA_64
from ..io.image import Thumbnail
from ..runtime import Workers
from ..sfm.matching import Pair, Tracks
from ..sfm.retrieval import component_labels
from .correspondences import Overlap, OverlapBatch


@dataclass(frozen=True)
class SteadinessConfig:
    """How colours are sampled and fitted, and the residual ratios below which photos differ."""

    side: int = 200  # pixels, that photos are reduced to: averaging forgives blur and misalignment
    darkest: float = 0.04  # of a sample's luma; darker ones are noise
    clipped: float = 0.98
    offset: float = 0.05  # added to a colour before its logarithm is taken
    observations_per_photo: int = 1000  # on average, at most
    overlap_samples: int = 128  # of each overlap
    min_observations: int = 30  # a photo with fewer is not known to agree
    reweightings: int = 4
    outlier_scale: float = 2.5  # times the median residual, at which a sample keeps half its weight
    noise: float = 0.005  # in log colour: a difference that is too small to matter
    max_gloss: float = 0.1  # in log colour: a residual or a change beyond this has another cause
    ridge: float = 0.5  # on the smooth terms, in samples: a photo's points may lie in one corner

    neighbours: int = 6  # of a photo: those that share most of its points, and so stand nearest
    min_shared: int = 10  # points, for two photos to be compared
    partners: int = 4  # other photos of its point, drawn at random, that each observation is compared with
    min_near_ratio: float = 0.85  # of the median pair of neighbours
    min_far_ratio: float = 0.72  # of the median photo against all that it overlaps, where gloss counts too
    min_pair_ratio: float = 0.45  # of the neighbours between two clusters, which may be a single pair
    min_photo_ratio: float = 0.4  # likewise, of any one photo against all
    max_drift: float = 1.6  # the median photo's change from the usual, in median residuals
    min_share: float = 0.5  # of the photos; no more than this are no majority
    fade: float = 1.25  # corrections lose this power of the share of the changes that gloss could explain

    same_stops: float = 0.1  # between the tags of two photos of one exposure
    locked_share: float = 0.8  # of the tagged photos, that state one exposure if it was locked
    tags_weight: float = 2  # gloss may explain this many times as much if it was, or as little if it was not


@dataclass(frozen=True)
class Steadiness:
    """Which photos agree as they are with the majority of their group."""

    steady: np.ndarray  # [N] bool; all False unless most photos do
    groups: np.ndarray  # [N] labels from 0: photos that a chain of comparisons links have the same
    changes: np.ndarray  # [N, 3], each photo's mean change in log colour
    by_gloss: np.ndarray  # [N] in 0..1: the share of a small change that is put down to gloss

    @classmethod
    def none(cls, count: int) -> "Steadiness":
        """State that no photos are known to agree."""
        return cls(np.zeros(count, bool), np.arange(count), np.zeros((count, 3)), np.zeros(count))

    @property
    def indices(self) -> set[int]:
        """The steady photos."""
        return set(np.flatnonzero(self.steady).tolist())

    @property
    def cameras(self) -> np.ndarray:
        """[N] labels from 0. The steady photos of a group have one camera, and every other photo its own."""
        labels = np.where(self.steady, -1 - self.groups, np.arange(len(self.steady)))
        return np.unique_inverse(labels).inverse_indices

    @property
    def chain(self) -> list[Pair]:
        """Pairs that join the photos of each camera."""
        cameras = self.cameras
        return sorted(pair for own in _rows_by(cameras, cameras.max() + 1) for pair in pairwise(own.tolist()))

    def kept(self, reference: int | None) -> np.ndarray:
        """Mask the photos that keep their colours, [N]: those that share a steady reference's camera."""
        if reference is None:
            return np.zeros_like(self.steady)
        return self.steady & (self.cameras == self.cameras[reference])

    def shares(self, reference: int, moved: float, config: SteadinessConfig) -> np.ndarray:
        """Say how much of each photo's correction to apply, [N] float32: all, if no gloss is so large.

        Gloss changes only as surely as the viewpoint has `moved`, in 0..1.
        """
        sizes = np.maximum(_rms(self.changes - self.changes[reference]) / config.max_gloss, 1)
        by_gloss = moved**2 * np.minimum(self.by_gloss, self.by_gloss[reference])
        return (1 - by_gloss / sizes**4).astype(np.float32)


def find_steady_photos(
    thumbnails: Sequence[Thumbnail],
    tracks: Tracks | None,
    workers: Workers,
    config: SteadinessConfig = SteadinessConfig(),
) -> Steadiness:
    """Judge photos by their colours at a model's tracks, which is quick."""
    if tracks is None:
        return Steadiness.none(len(thumbnails))
    config = replace(config, max_drift=np.inf)  # tracks join far photos too, which tell a drift directly
    return _judge(*_sample_tracks(thumbnails, tracks, workers, config), len(thumbnails), 1, config)


def find_steady_overlaps(
    overlaps: Sequence[Overlap],
    stated_stops: Sequence[float | None],
    config: SteadinessConfig = SteadinessConfig(),
) -> Steadiness:
    """Judge photos by their overlaps, in which each sample is a track of two observations.

    Args:
        stated_stops: Each photo's exposure by its tags, if it has any. Tags outlive edits, and say nothing of
            the light, so they only shift the benefit of the doubt.
    """
    count = len(stated_stops)
    if not overlaps:
        return Steadiness.none(count)
    few = OverlapBatch.stack(overlaps, config.overlap_samples)
    usable = (few.weight > 0) & _is_usable(few.rgb.swapaxes(2, 3), config).all(axis=1)  # [P, S]
    xy, rgb = (each.transpose(0, 3, 1, 2)[usable] for each in (few.xy, few.rgb))
    photo = few.pairs[np.nonzero(usable)[0]].ravel()
    tracks = Tracks(photo, np.arange(len(photo)) // 2, xy.reshape(-1, 2))

    stops, doubt = np.array([each for each in stated_stops if each is not None]), 1.0
    if len(stops) > config.min_share * count:
        locked = np.mean(abs(stops - np.median(stops)) < config.same_stops) >= config.locked_share
        doubt = config.tags_weight if locked else 1 / config.tags_weight
    return _judge(tracks, np.log(rgb.reshape(-1, 3) + config.offset, dtype=float), count, doubt, config)


def _judge(
    tracks: Tracks, colours: np.ndarray, count: int, doubt: float, config: SteadinessConfig
) -> Steadiness:
    """Find the majority of photos between which a change of [M, 3] log colours explains little, if any.

    They must be chained by neighbours that agree, since gloss vanishes between near viewpoints and a step in
    exposure does not; and agree with farther photos too, which tells a slow drift. That nothing links two
    groups is no sign of a change, so each has its own majority. `doubt` multiplies the variance that is put
    down to gloss.
    """
    nothing = Steadiness.none(count)
    judged = np.bincount(tracks.photo, minlength=count) >= config.min_observations
    if judged.mean() <= config.min_share:
        return nothing
    changes = _fit_changes(tracks, colours, count, config)
    corrected = colours - changes

    def residual_ratio(first: np.ndarray, second: np.ndarray) -> float:
        if len(first) < config.min_shared:
            return 0.0
        after, before = (np.median(_rms(each[first] - each[second])) for each in (corrected, colours))
        if after > config.max_gloss:
            after, before = config.max_gloss, np.sqrt(max(before**2 - after**2, 0) + config.max_gloss**2)
        return float(np.hypot(after, config.noise) / np.hypot(before, config.noise))

    shared, rows = _neighbours(tracks, count, config), _rows_by(tracks.photo, count)
    near = np.zeros((count, count))
    for a, b in np.argwhere(np.triu(shared) * np.outer(judged, judged)):
        _, in_a, in_b = np.intersect1d(tracks.point[rows[a]], tracks.point[rows[b]], return_indices=True)
        near[a, b] = residual_ratio(rows[a][in_a], rows[b][in_b])
    groups = component_labels(count, [(a, b) for a, b in np.argwhere(near).tolist()])
    clusters = _cluster(near, config.min_pair_ratio)
    chained = np.bincount(clusters)[clusters] > np.maximum(config.min_share * np.bincount(groups)[groups], 1)
    if chained.mean() <= config.min_share:
        return nothing

    first, second = _random_partners(tracks.point, np.flatnonzero(chained[tracks.photo]), config.partners)
    far = np.array([residual_ratio(first[own], second[own]) for own in _rows_by(tracks.photo[first], count)])
    if not len(first):
        return nothing
    near_ratio = float(np.median(near[(near > 0) & np.outer(chained, chained)]))
    far_ratio, steady = float(np.median(far[chained])), far >= config.min_photo_ratio
    # Where only near photos share points, a slow drift shows in no pair, but in the changes that add up.
    means = np.array([changes[own].sum(axis=0) / max(len(own), 1) for own in rows])
    drift = np.median(_rms(means[judged] - np.median(means[judged], axis=0)))
    residual = np.median(_rms(corrected[first] - corrected[second]))
    by_gloss = doubt * min(
        (config.max_drift * (residual + config.noise) / (drift + 1e-9)) ** 2,
        _explained(config.min_near_ratio) / _explained(near_ratio),
        _explained(config.min_far_ratio) / _explained(far_ratio),
    )
    if by_gloss >= 1 and steady.mean() > config.min_share:
        return Steadiness(steady, groups, means, nothing.by_gloss)
    return Steadiness(nothing.steady, groups, means, judged * min(by_gloss, 1) ** config.fade)


def _is_usable(rgb: np.ndarray, config: SteadinessConfig) -> np.ndarray:
    """Mask the colours [..., 3] that are neither noise nor clipped."""
    return (rgb @ LUMA_64 > config.darkest) & (rgb.max(axis=-1) < config.clipped)


def _sample_tracks(
    thumbnails: Sequence[Thumbnail], tracks: Tracks, workers: Workers, config: SteadinessConfig
) -> tuple[Tracks, np.ndarray]:
    """Return the usable, shared observations, with points numbered from 0, and their [M, 3] log colours."""
    rows = _rows_by(tracks.photo, len(thumbnails))

    def sample(photo: int) -> np.ndarray:
        size = np.array(thumbnails[photo].rgb.shape[1::-1])
        size = np.maximum(size * min(config.side / size.max(), 1), 1).round().astype(int)
        small = thumbnails[photo].shrunk(size.tolist())
        rgb = small.unit_rgb()
        if small.valid is not None:
            rgb[~small.valid] = 100  # a sample that touches it counts as clipped
        x, y = np.minimum(tracks.xy[rows[photo]] * size, size - 1).astype(int).T
        return cv2.blur(rgb, (3, 3))[y, x]

    rgb = np.concatenate(list(workers.map(sample, range(len(thumbnails)))))
    usable = _is_usable(rgb, config)
    order, rgb = np.concatenate(rows)[usable], rgb[usable]
    _, point, lengths = np.unique(tracks.point[order], return_inverse=True, return_counts=True)
    stride = len(order) // (config.observations_per_photo * len(thumbnails)) + 1
    kept = (lengths[point] > 1) & (point % stride == 0)
    order, point = order[kept], np.unique_inverse(point[kept]).inverse_indices
    return Tracks(tracks.photo[order], point, tracks.xy[order]), np.log(
        rgb[kept] + config.offset, dtype=float
    )


def _fit_changes(tracks: Tracks, colours: np.ndarray, count: int, config: SteadinessConfig) -> np.ndarray:
    """Find the [M, 3] change at each observation: the gains jointly, then each photo's smooth terms."""
    gains, albedo, weights = _fit_gains(tracks, colours, count, config)
    residuals, luma = colours - gains - albedo, albedo @ LUMA_64
    x, y = (2 * tracks.xy - 1).T
    design = np.c_[np.ones_like(x), x, y, x * x + y * y, luma - luma.mean(), albedo - luma[:, None]]
    ridge = config.ridge * np.eye(design.shape[1])
    rows = _rows_by(tracks.photo, count)
    terms = np.zeros((count, design.shape[1], 3))
    for photo, own in enumerate(rows):
        weighted = design[own].T * weights[own]
        terms[photo] = np.linalg.solve(weighted @ design[own] + ridge, weighted @ residuals[own])
    for own, coefficients in zip(rows, terms - np.median(terms, axis=0), strict=True):  # less the lens's own
        gains[own] += design[own] @ coefficients
    return gains


def _fit_gains(
    tracks: Tracks, colours: np.ndarray, count: int, config: SteadinessConfig
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Solve for the gains by IRLS, with the albedos eliminated (the Schur complement).

    Returns:
        For each observation, its photo's [M, 3] gain, its point's [M, 3] albedo, and its [M] weight.
    """
    photo, point, weights = tracks.photo, tracks.point, np.ones(len(colours))

    def sums(index: np.ndarray, values: np.ndarray, length: int = 0) -> np.ndarray:
        return np.column_stack([np.bincount(index, weights * column, length) for column in values.T])

    for _ in range(config.reweightings):
        totals = np.bincount(point, weights)
        links = sparse.csr_array((weights / np.sqrt(totals[point]), (photo, point)), (count, len(totals)))
        laplacian = np.diag(np.bincount(photo, weights, count) + 1e-3) - (links @ links.T).toarray()
        centred = colours - (sums(point, colours) / totals[:, None])[point]
        gains = np.linalg.solve(laplacian, sums(photo, centred, count))[photo]
        albedo = (sums(point, colours - gains) / totals[:, None])[point]
        errors = _rms(colours - gains - albedo)
        weights = 1 / (1 + (errors / (config.outlier_scale * max(np.median(errors), config.noise))) ** 2)
    return gains, albedo, weights


def _neighbours(tracks: Tracks, count: int, config: SteadinessConfig) -> np.ndarray:
    """Count the points that each photo shares with its neighbours, by Jaccard's index: [N, N], symmetric."""
    seen = (sparse.csr_array((np.ones(len(tracks.point)), (tracks.photo, tracks.point))) > 0).astype(
        np.float32
    )
    seen.resize((count, seen.shape[1]))
    shared = (seen @ seen.T).toarray()
    own = shared.diagonal().copy()
    np.fill_diagonal(shared, 0)
    nearest = np.argsort(-shared / (own[:, None] + own - shared + 1), axis=1)[:, : config.neighbours]
    is_near = np.zeros((count, count), bool)
    np.put_along_axis(is_near, nearest, True, axis=1)
    return shared * (is_near | is_near.T)


def _cluster(ratios: np.ndarray, least: float) -> np.ndarray:
    """Cluster photos by the mean ratio of the pairs between them: [N] labels.

    `ratios` is [N, N], and 0 where photos were not compared. Average linkage, because across a step in
    exposure one pair of many may agree by chance.
    """
    count, pairs = len(ratios), np.argwhere(ratios)
    cluster, values = np.arange(count), ratios[ratios > 0]
    while (apart := cluster[pairs[:, 0]] != cluster[pairs[:, 1]]).any():
        pairs, values = pairs[apart], values[apart]
        links, link = np.unique_inverse(np.sort(cluster[pairs]) @ [count, 1])
        means = np.bincount(link, values) / np.bincount(link)
        if means.max() < least:
            break
        kept, merged = divmod(links[means.argmax()], count)
        cluster[cluster == merged] = kept
    return cluster


def _random_partners(point: np.ndarray, rows: np.ndarray, partners: int) -> tuple[np.ndarray, np.ndarray]:
    """Pair each of the observations `rows` with others among them of the same point."""
    rows = rows[np.argsort(point[rows], kind="stable")]
    start, end = (np.searchsorted(point[rows], point[rows], side) for side in ("left", "right"))
    own = np.tile(np.flatnonzero(end - start > 1), partners)
    start, length = start[own], (end - start)[own]
    return rows[own], rows[start + (own - start + np.random.default_rng(0).integers(1, length)) % length]


def _explained(ratio: float) -> float:
    """Turn a residual ratio into the variance that the changes explain, over that which they leave."""
    return max(1 / max(ratio, 1e-3) ** 2 - 1, 1e-6)


def _rows_by(photo: np.ndarray, count: int) -> list[np.ndarray]:
    order = np.argsort(photo, kind="stable")
    return np.split(order, np.searchsorted(photo[order], np.arange(1, count)))


def _rms(differences: np.ndarray) -> np.ndarray:
    return np.sqrt(np.einsum("mc,mc->m", differences, differences) / 3)
