"""Multi-view stereo: a small depth map for each view, by plane-sweep stereo around the sparse points.

The sweep is that of Collins 1996, "A space-sweep approach to true multi-image matching", scored by zero-mean
normalized cross-correlation (ZNCC). In place of fronto-parallel planes it sweeps offsets from a smooth
surface through the sparse points, so a window on a slanted floor stays on the floor. Semi-global matching
(Hirschmüller 2008) smooths the cost volume. A depth counts as *measured* once a neighbouring view finds the
same surface.

Maps are [h, w] float32 inverse depth, with 0 for unknown. A plane's inverse depth is linear in the pixel,
which makes it the quantity to interpolate.
"""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass, replace

import cv2
import numpy as np
from scipy.spatial import KDTree

from ..filters import WindowStatistics, label_regions, push_pull
from ..geometry import Camera
from ..io.image import shrink_mask
from ..runtime import Workers
from .ground import Ground
from .views import View


@dataclass(frozen=True)
class StereoConfig:
    """The numbers of plane-sweep stereo. Tolerances of depth are relative."""

    long_side: int = 256  # of the depth maps, in pixels
    rounds: int = 2  # each starts from what the view and its neighbours measured before
    enough_measured: float = 0.6  # the share of a view's pixels that spares it a further round
    # A first round at half the size searches far from the sparse points, for a tree's crown, say.
    coarse_hypotheses: int = 65
    coarse_spacing_growth: float = 1.5

    # View selection
    neighbours: int = 10  # for each view, at most; any of them may confirm a depth
    sources: int = 4  # how many of the best are matched in the sweep
    best_angle_degrees: float = 12  # of triangulation: less is imprecise, and more looks too different

    # The sweep
    hypotheses: int = 33  # surfaces swept
    spacing_growth: float = 3  # the offsets are sinh of -this..this, so they are densest near the guess
    window: int = 7  # the side of the matching window, in pixels
    noise_variance: float = 4.0  # in grey levels squared; a window with less texture matches nothing
    min_zncc: float = 0.4
    lone_source_cost: float = 0.15  # what a match loses at most, if no second source has it
    max_underground: float = 0.15  # a match further beyond the ground is chance
    min_movable_zncc: float = 0.7  # one crowd matches another by chance
    step_penalty: float = 0.15  # of semi-global matching, for a neighbouring hypothesis in the next pixel
    jump_penalty: float = 1.2  # and for any other
    consistency_tolerance: float = 0.04  # within it, two views' depths are the same surface
    min_speckle: int = 40  # pixels; a smaller patch of depths is chance, unless two views confirm it

    # The initial surface
    min_points: int = 8  # fewer say nothing about a surface
    plane_tolerance: float = 0.03  # the scale of the Cauchy loss in the dominant plane's fit
    outlier_neighbours: int = 6  # a sparse point is compared with this many around it in the image
    outlier_tolerance: float = 0.15  # and is a false match unless two of them are this close in depth


@dataclass(frozen=True)
class StereoView:
    """A view at the size of its depth map."""

    photo: str  # the name of its photo, from which other views may be cut too
    camera: Camera
    rgb: np.ndarray  # [h, w, 3] uint8
    valid: np.ndarray  # [h, w] bool
    sparse_depth: np.ndarray  # [h, w] inverse depth of the sparse points that it observes
    point_indices: np.ndarray  # which points those are
    clearance: float  # from its camera to the nearest sparse points, outliers aside
    movable: np.ndarray | None = None  # [h, w] bool: it looks like a person or a vehicle
    ground: Ground | None = None

    @classmethod
    def of(cls, view: View, points: np.ndarray, point_indices: np.ndarray, long_side: int) -> "StereoView":
        """Downscale a view, and project into it those of the [P, 3] points that it observes."""
        camera = view.camera.downscaled(long_side)
        sparse_depth = np.zeros(camera.shape, np.float32)
        _, pixels, depths = camera.project(points[point_indices])
        sparse_depth.flat[pixels] = 1 / depths
        rgb, valid = view.downscaled_to(camera)
        distances = np.linalg.norm(points[:: len(points) // 5000 + 1] - camera.position, axis=1)
        clearance = float(np.quantile(distances, 0.005)) if len(points) else 0.0
        valid &= ~view.empty_at(camera)
        return cls(view.photo, camera, rgb, valid, sparse_depth, point_indices, clearance)

    def halved(self) -> "StereoView":
        """Return the view at half its size."""
        camera = self.camera.downscaled(max(self.camera.shape) / 2)
        size = camera.width, camera.height
        sparse_depth = np.zeros(camera.shape, np.float32)
        _, pixels, depths = camera.project(self.points(self.sparse_depth))
        sparse_depth.flat[pixels] = 1 / depths
        rgb = cv2.resize(self.rgb, size, interpolation=cv2.INTER_AREA)
        valid = shrink_mask(self.valid, size, 0.99)
        movable = None if self.movable is None else shrink_mask(self.movable, size, 0.1)
        return replace(self, camera=camera, rgb=rgb, valid=valid, sparse_depth=sparse_depth, movable=movable)

    def above_ground(self, inverse_depth: np.ndarray) -> np.ndarray:
        """Bring the pixels of a guessed surface that lie below the ground up to it."""
        if self.ground is None:
            return inverse_depth
        return np.maximum(inverse_depth, self.ground.inverse_depth(self.camera))

    def grey(self) -> np.ndarray:
        """Return the [h, w] float32 grey levels, centred on zero to keep the variances precise."""
        return cv2.cvtColor(self.rgb, cv2.COLOR_RGB2GRAY).astype(np.float32) - 128

    def points(self, inverse_depth: np.ndarray) -> np.ndarray:
        """Unproject the pixels whose depth is known to [P, 3] points in the world."""
        known = inverse_depth > 0
        return self.camera.position + self.camera.rays()[known] / inverse_depth[known][:, None]


def multi_view_stereo(
    views: Sequence[StereoView],
    typical_depth: float,
    config: StereoConfig,
    workers: Workers,
) -> tuple[list[np.ndarray], list[list[int]]]:
    """Measure the views' depths. A view with too few sparse points is searched around `typical_depth`.

    Returns:
        Each view's inverse depth, and the indices of its neighbours, the best first.
    """
    halved = [view.halved() for view in views]
    coarse = replace(
        config, rounds=1, hypotheses=config.coarse_hypotheses, spacing_growth=config.coarse_spacing_growth
    )
    hints, _ = _sweep_views(
        halved, [0 * view.sparse_depth for view in halved], typical_depth, coarse, workers
    )
    hints = [
        cv2.resize(hint, view.valid.shape[::-1], interpolation=cv2.INTER_NEAREST)
        for hint, view in zip(hints, views, strict=True)
    ]
    return _sweep_views(views, hints, typical_depth, config, workers)


def _sweep_views(
    views: Sequence[StereoView],
    hints: Sequence[np.ndarray],
    typical_depth: float,
    config: StereoConfig,
    workers: Workers,
) -> tuple[list[np.ndarray], list[list[int]]]:
    """Sweep and check all views at one size. A hinted inverse depth stands where nothing finer is found."""
    sparse = [_without_outliers(view.sparse_depth, config) for view in views]
    sparse = [np.where(points > 0, points, hint) for points, hint in zip(sparse, hints, strict=True)]
    neighbours: list[list[int]] = [[] for _ in views]
    swept = [np.zeros_like(inverse_depth) for inverse_depth in sparse]
    measured = sparse

    def sweep(index: int) -> None:
        view, known = views[index], measured[index]
        for other in neighbours[index][: config.sources]:
            known = np.where(known > 0, known, _reproject(views[other], measured[other], view))
        guess, search_range = _initial_surface(known, typical_depth, config)
        guess = view.above_ground(guess)
        neighbours[index] = select_neighbours(view, guess, views, config)
        sources = [views[other] for other in neighbours[index][: config.sources]]
        swept[index] = plane_sweep(view, guess, search_range, sources, config)

    def check(index: int) -> np.ndarray:
        others = [(views[other], swept[other]) for other in neighbours[index]]
        consistent = filter_by_consistency(views[index], swept[index], others, config)
        return np.where(consistent > 0, consistent, sparse[index])

    pending = list(range(len(views)))
    for _ in range(config.rounds):
        list(workers.map(sweep, pending, "Measuring depth"))
        measured = list(workers.map(check, range(len(views))))
        pending = [
            i for i in pending if (measured[i] > 0).sum() < config.enough_measured * views[i].valid.sum()
        ]
    return measured, neighbours


def select_neighbours(
    view: StereoView, guess: np.ndarray, views: Sequence[StereoView], config: StereoConfig
) -> list[int]:
    """Rank the views that see the surface `guess`, by triangulation angle, like scale and shared points."""
    camera, sample = view.camera, np.s_[:: len(guess) // 12 + 1, :: guess.shape[1] // 12 + 1]
    depths = 1 / guess[sample].ravel()
    rays = camera.rays()[sample].reshape(-1, 3)
    points = camera.position + rays * depths[:, None]
    scores = np.zeros(len(views))
    for index, other in enumerate(views):
        seen, _, other_depths = other.camera.project(points)
        cosines = (_unit(rays[seen]) * _unit(points[seen] - other.camera.position)).sum(1)
        angles = np.arccos(cosines.clip(-1, 1)) / np.radians(config.best_angle_degrees)
        log_scales = np.log(
            other.camera.intrinsics[0, 0] / other_depths * depths[seen] / camera.intrinsics[0, 0]
        )
        useful = angles / (1 + angles**2) * np.exp(-(log_scales**2))
        shared = len(np.intersect1d(view.point_indices, other.point_indices, assume_unique=True))
        scores[index] = (other.photo != view.photo) * useful.sum() * np.sqrt(1 + shared)
    best = np.argsort(-scores, kind="stable")[: config.neighbours]
    return [int(index) for index in best if scores[index] > 0]


def plane_sweep(
    view: StereoView,
    guess: np.ndarray,
    search_range: float,
    sources: Sequence[StereoView],
    config: StereoConfig,
) -> np.ndarray:
    """Find the inverse depth within `search_range` of `guess` at which the sources match each pixel best.

    The winner of the cost volume is refined by a parabola. Pixels that match nowhere get 0.
    """
    if not sources:
        return np.zeros_like(guess)
    count, growth = config.hypotheses, config.spacing_growth
    offsets = (search_range * np.sinh(np.linspace(-growth, growth, count)) / np.sinh(growth)).astype(
        np.float32
    )
    surfaces = np.maximum(guess + offsets[:, None, None], 1e-3 * guess)
    best, second = np.zeros((2, *surfaces.shape), np.float32)
    for source in sources:
        scores = _zncc_volume(view, source, surfaces, config)
        np.maximum(second, np.minimum(best, scores), out=second)
        np.maximum(best, scores, out=best)
    # Only the best two sources count, as a corner or a passer-by may occlude the rest.
    scores = np.maximum((best + second) / 2, best - config.lone_source_cost) if len(sources) > 2 else best
    scores *= (1 + config.max_underground) * surfaces > view.above_ground(0 * guess)
    scores = np.stack([cv2.blur(score, (3, 3)) for score in scores])

    peak = semi_global_costs(1 - scores, config).argmin(axis=0).clip(1, count - 2)
    before, at, after = (np.take_along_axis(scores, peak[None] + step, 0)[0] for step in (-1, 0, 1))
    subpixel = ((after - before) / np.maximum(2 * (2 * at - before - after), 1e-6)).clip(-1, 1)
    inverse_depth = guess + np.interp(peak + subpixel, np.arange(count), offsets).astype(np.float32)
    least = (
        config.min_zncc
        if view.movable is None
        else np.where(view.movable, config.min_movable_zncc, config.min_zncc)
    )
    matched = (at > least) & (peak > 1) & (peak < count - 2) & view.valid
    return np.where(matched, np.maximum(inverse_depth, 1e-3 * guess), 0)


def semi_global_costs(costs: np.ndarray, config: StereoConfig) -> np.ndarray:
    """Aggregate an [S, h, w] cost volume along rows and columns, with penalties for changes of hypothesis."""
    total = np.zeros_like(costs)
    for axis in (1, 2):
        lines = np.moveaxis(costs, axis, 0)
        paths = np.concatenate([lines, lines[::-1]], axis=2)  # both directions at once
        for previous, current in itertools.pairwise(paths):
            relative = previous - previous.min(axis=0)
            cheapest, stepped = np.minimum(relative, config.jump_penalty), relative + config.step_penalty
            np.minimum(cheapest[1:], stepped[:-1], out=cheapest[1:])
            np.minimum(cheapest[:-1], stepped[1:], out=cheapest[:-1])
            current += cheapest
        forward, backward = np.split(paths, 2, axis=2)
        total += np.moveaxis(forward + backward[::-1], 0, axis)
    return total


def filter_by_consistency(
    view: StereoView,
    inverse_depth: np.ndarray,
    others: Sequence[tuple[StereoView, np.ndarray]],
    config: StereoConfig,
) -> np.ndarray:
    """Keep the depths that agree with some other view's depth map, and drop isolated ones."""
    known, points = np.flatnonzero(inverse_depth), view.points(inverse_depth)
    votes = np.zeros(inverse_depth.shape, np.int32)
    for other, other_inverse_depth in others:
        seen, pixels, depths = other.camera.project(points)
        votes.flat[known[seen]] += (
            abs(other_inverse_depth.flat[pixels] * depths - 1) < config.consistency_tolerance
        )
    mask = (votes > 0) & (cv2.blur((votes > 0).astype(np.float32), (config.window, config.window)) > 0.5)
    labels = label_regions(mask)
    large = np.bincount(labels.ravel()) >= config.min_speckle
    return np.where(mask & (large[labels] | (votes > 1)), inverse_depth, 0)


def complete_depth(inverse_depth: np.ndarray, typical_depth: float, config: StereoConfig) -> np.ndarray:
    """Interpolate an inverse depth for every pixel. Far from known ones it follows their dominant plane."""
    known = inverse_depth > 0
    if known.sum() < config.min_points:
        return np.where(known, inverse_depth, np.float32(1 / typical_depth))
    rows, columns = np.indices(known.shape, np.float32)
    pixels = np.dstack([rows, columns, np.ones_like(rows)])
    stride = int(known.sum()) // 2000 + 1
    design, values = pixels[known][::stride], inverse_depth[known][::stride]
    tolerance, weights = config.plane_tolerance * np.median(values), np.ones_like(values)
    for _ in range(6):  # iteratively reweighted least squares
        plane = np.linalg.lstsq(design * weights[:, None], values * weights)[0]
        weights = (1 + ((design @ plane - values) / tolerance) ** 2) ** -0.5
    planar = np.clip(pixels @ plane, 0.5 * np.quantile(values, 0.02), 1.5 * np.quantile(values, 0.98))
    return planar * push_pull(inverse_depth / planar, known.astype(np.float32))


def _initial_surface(
    known: np.ndarray, typical_depth: float, config: StereoConfig
) -> tuple[np.ndarray, float]:
    """Return a smooth inverse depth through the known ones, and how far from it the truth may lie."""
    if np.count_nonzero(known) < config.min_points:
        return np.full_like(known, 1 / typical_depth), 1.5 / typical_depth
    low, median, high = np.quantile(known[known > 0], [0.02, 0.5, 0.98])
    surface = cv2.GaussianBlur(complete_depth(known, typical_depth, config), (0, 0), 3)
    return surface, float(max(high - low, 0.5 * median))


def _zncc_volume(
    view: StereoView, source: StereoView, surfaces: np.ndarray, config: StereoConfig
) -> np.ndarray:
    """Warp the source onto each of [S, h, w] surfaces, and correlate it with the view."""
    projection = source.camera.intrinsics @ source.camera.rotation
    x, y, z = np.moveaxis(view.camera.rays() @ projection.T, 2, 0).copy()
    dx, dy, dz = projection @ (view.camera.position - source.camera.position)
    windows, source_grey = (
        WindowStatistics.of(view.grey(), config.window),
        np.where(source.valid, source.grey(), 0),
    )
    scores = np.empty_like(surfaces)
    for score, inverse_depth in zip(scores, surfaces, strict=True):
        scale = 1 / np.maximum(z + dz * inverse_depth, 1e-6)
        columns, rows = (x + dx * inverse_depth) * scale - 0.5, (y + dy * inverse_depth) * scale - 0.5
        warped = cv2.remap(source_grey, columns, rows, cv2.INTER_LINEAR)
        score[:] = windows.correlation(WindowStatistics.of(warped, config.window), config.noise_variance)
    return scores


def _reproject(source: StereoView, inverse_depth: np.ndarray, target: StereoView) -> np.ndarray:
    """Z-buffer the source's depth map into the target."""
    _, pixels, depths = target.camera.project(source.points(inverse_depth))
    result = np.zeros(target.camera.shape, np.float32)
    np.maximum.at(result.reshape(-1), pixels, 1 / depths)
    return result


def _without_outliers(sparse_depth: np.ndarray, config: StereoConfig) -> np.ndarray:
    """Drop the sparse points whose depth those around them do not share."""
    pixels = np.argwhere(sparse_depth)
    if len(pixels) <= config.outlier_neighbours:
        return sparse_depth
    values = sparse_depth[sparse_depth > 0]
    around = values[KDTree(pixels).query(pixels, config.outlier_neighbours + 1)[1][:, 1:]]
    kept = sparse_depth.copy()
    kept[sparse_depth > 0] *= (abs(around / values[:, None] - 1) < config.outlier_tolerance).sum(axis=1) >= 2
    return kept


def _unit(vectors: np.ndarray) -> np.ndarray:
    return vectors / np.maximum(np.linalg.norm(vectors, axis=-1, keepdims=True), 1e-12)
