"""What a scene's photos are of: where the subject is, what it stands on, and which Gaussians make it up.

People put their subject in the middle of the picture. So each Gaussian gets two weights from the views: its
share of all their pixels (coverage), and of the pixels near their centres (attention). This is the centre
prior of saliency detection, lifted to 3D. No step assumes a scale, a frame or a baseline between the views.
G counts Gaussians and P points.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Self

import numpy as np
import torch
from scipy import ndimage
from scipy.spatial.distance import cdist

from ...kernels.rasterize.interface import SH_DC
from ...kernels.rasterize.render import rasterize
from ..geometry import Camera, normalize, stack_poses, upright_rolls
from ..splats import SceneLayout, Splats
from .render import render_image
from .trajectory import farthest_views

_NEIGHBOURS = np.ones((3, 3, 3), bool)  # of a voxel


@dataclass(frozen=True)
class SubjectConfig:
    """How the subject is sought. A radius is half of what a typical view takes in, at the subject."""

    views: int = 32  # well spread, that are rendered
    side: int = 128  # pixels, of those renders
    sky_radii: float = 5.0  # of the whole scene; what lies further is no subject
    centre_deviation: float = 0.12  # of attention about a picture's centre, in its widths and heights
    focus: float = 0.8  # views are of one thing if most attention lies within so many radii of one point, ...
    min_framing: float = 0.75  # ... and this share of them show that point
    samples: int = 2000  # points that stand for what is seen
    reach: float = 1.6  # radii from the centre, within which the subject and its floor lie
    cut_out_share: float = 0.98  # the subject stands alone if this much of the coverage is within reach, ...
    cut_out_opacity: float = 0.7  # ... and the views' mean opacity is less than this

    plane_trials: int = 2000
    plane_tolerance: float = 0.025  # radii
    plane_refinements: int = 20
    min_floor_support: float = 0.05  # the share of the coverage within reach that lies on it
    max_under_floor: float = 0.2  # of the attention
    min_over_floor: float = 0.1  # likewise; it is low, as a subject may be small, or framed high
    max_roughness: float = 0.1  # radii; what lies deeper under the floor is no hollow in it
    bump_deviations: float = 3.0  # of its hollows' depth, up to which its bumps rise
    max_roll_degrees: float = 5.0  # views that lean more were not held level, and say little about up

    min_part_framing: float = 0.5  # the share of the views that have a part of the subject in their frame
    depth_tolerance: float = 0.08  # radii, within which a Gaussian lies on the surface that a view shows
    voxels: int = 128  # across the reach
    haze_share: float = 0.01  # of the coverage: the emptiest voxels that together hold this are no surface
    min_piece: float = 0.1  # of the attention that the best connected piece has


@dataclass(frozen=True)
class Plane:
    """The points `x` with `normal @ x == offset`."""

    normal: np.ndarray  # [3], of length 1
    offset: float

    def heights(self, points: np.ndarray) -> np.ndarray:
        """Measure how far [..., 3] points lie on the side of the normal."""
        return points @ self.normal - self.offset


@dataclass(frozen=True)
class Subject:
    """What the views show. If they are of a place and not of one thing, that is the whole place."""

    centre: np.ndarray  # [3]
    radius: float  # half of what a typical view takes in along its longer side, at the centre's distance
    depth: float  # the median distance from what is seen to the nearest camera
    up: np.ndarray  # [3], of length 1
    coverage: np.ndarray  # [G], which sums to 1 unless nothing is seen
    members: np.ndarray  # [G] bool: the Gaussians on the one thing's surface; none for a place
    floor: Plane | None = None  # what it stands on, facing it
    is_cut_out: bool = False  # it has no floor and no surroundings

    @property
    def is_framed(self) -> bool:
        """Whether the views are of one thing."""
        return bool(self.members.any())

    @classmethod
    def of(
        cls,
        splats: Splats,
        views: Sequence[Camera],
        up: np.ndarray | None = None,
        config: SubjectConfig = SubjectConfig(),
    ) -> Self:
        """Find the subject of at least one view."""
        layout, nothing = SceneLayout.of(splats, views, up), np.zeros(len(splats), bool)
        views = farthest_views(views, layout.viewing_distance, config.views)
        views = [view.with_long_side(config.side) for view in views]
        sums = pixel_sums(splats, views, (_centre_prior(view, config.centre_deviation) for view in views))
        opacity = sums[0].sum() / len(views)
        sums *= (splats.distances_from(layout.centre) < config.sky_radii * layout.radius()).numpy(force=True)
        coverage, attention = sums / sums.sum(axis=1, keepdims=True).clip(1e-30)
        if not attention.any():
            return cls(layout.centre, layout.radius(), layout.viewing_distance, layout.up, coverage, nothing)

        means, (rotations, eyes) = splats.means.numpy(force=True), stack_poses(views)
        centre = weighted_quantile(means, attention, 0.5)
        half_angles = [max(view.width / view.fx, view.height / view.fy) / 2 for view in views]
        radius = float(np.median(np.linalg.norm(eyes - centre, axis=1) * half_angles)) or layout.radius()
        depth = float(np.median(cdist(sample(means, coverage, config.samples), eyes).min(axis=1)))
        place = cls(centre, radius, depth, layout.up, coverage, nothing)
        radii = np.linalg.norm(means - centre, axis=1) / radius
        is_focused = attention[radii < config.focus].sum() > 0.5
        if not is_focused or _framing(centre[None], views)[0] < config.min_framing:
            return place

        floor, members, up, is_bump = None, radii < config.reach, layout.up, nothing
        is_cut_out = coverage[members].sum() > config.cut_out_share and opacity < config.cut_out_opacity
        if not is_cut_out:
            rows = (upright_rolls(rotations, up) @ rotations)[:, 0]
            is_level = np.median(abs(rows @ up)) < np.sin(np.radians(config.max_roll_degrees))
            seen, attended = (sample(means, members * each, config.samples) for each in (coverage, attention))
            members[members] = _framing(means[members], views) >= config.min_part_framing
            if floor := _find_floor(seen, attended, eyes, up if is_level else None, radius, config):
                members &= floor.heights(means) > config.plane_tolerance * radius
                is_bump = floor.heights(means) < _roughness(floor, seen, attended, radius, config)
                up = up if is_level else floor.normal
        tolerance = config.depth_tolerance * radius
        members[members] = ~_seen_through(splats.select(torch.tensor(members)), views, tolerance)
        members[members] = place._surfaces(
            splats.select(torch.tensor(members)),
            coverage[members],
            attention[members],
            is_bump[members],
            config,
        )
        return replace(place, up=up, members=members, floor=floor, is_cut_out=bool(is_cut_out))

    def _surfaces(
        self,
        splats: Splats,
        coverage: np.ndarray,
        attention: np.ndarray,
        is_bump: np.ndarray,
        config: SubjectConfig,
    ) -> np.ndarray:
        """Mask the Gaussians in those connected voxels that hold surfaces, and much of the attention.

        What is as low as the floor's bumps connects nothing. The pieces then grow back down through it.
        """
        if not attention.any():
            return np.zeros(len(splats), bool)
        size, shape = 2 * config.reach * self.radius / config.voxels, (config.voxels,) * 3
        indices = (splats.means.numpy(force=True) - self.centre) / size + config.voxels / 2
        cells = np.ravel_multi_index(tuple(indices.astype(int).T), shape, "clip")

        def voxel_sums(values: np.ndarray) -> np.ndarray:
            return np.bincount(cells, values, config.voxels**3).reshape(shape)

        # A broad Gaussian spreads its coverage over many voxels, so only the share of one counts.
        areas = splats.log_scales.topk(2).values.sum(dim=1).exp().numpy(force=True) * (2 / size) ** 2
        density, is_low = voxel_sums(coverage / areas.clip(1)), voxel_sums(is_bump) > 0
        is_surface = density >= weighted_quantile(density.ravel(), density.ravel(), config.haze_share)
        pieces, count = ndimage.label(is_surface & ~is_low, _NEIGHBOURS)
        of_pieces = np.bincount(pieces.flat[cells], attention * (pieces.flat[cells] > 0), count + 1)
        kept = of_pieces[pieces] > config.min_piece * of_pieces.max()
        steps = int(np.ceil(config.max_roughness * self.radius / size))
        return ndimage.binary_dilation(kept, _NEIGHBOURS, steps, mask=is_surface & is_low).flat[cells]


def weighted_quantile(values: np.ndarray, weights: np.ndarray, share: float) -> np.ndarray:
    """Find the quantile of each column of [P, ...] values, given [P] weights that are not all zero."""
    counted = weights > 0
    quantile = np.quantile(values[counted], share, axis=0, weights=weights[counted], method="inverted_cdf")
    return np.asarray(quantile, np.float64)


def sample(rows: np.ndarray, weights: np.ndarray, count: int) -> np.ndarray:
    """Draw from P rows, by [P] weights that are not all zero. The draw is always the same."""
    return np.random.default_rng(0).choice(rows, count, p=weights / weights.sum())


def pixel_sums(splats: Splats, views: Sequence[Camera], maps: Iterable[np.ndarray]) -> np.ndarray:
    """Sum over the views each Gaussian's share of the image: [2, G], plain and weighted by [h, w] maps.

    Blending is linear, so a colour's gradient is its Gaussian's weighted sum over the pixels.
    """
    sums = torch.zeros_like(splats.sh_dc, requires_grad=True)
    for view, values in zip(views, maps, strict=True):
        with torch.enable_grad():
            rgb = rasterize(replace(splats, sh_dc=sums), view, sh_degree=0).rgb
            (rgb[..., 0] + rgb.new_tensor(values) * rgb[..., 1]).mean().backward()
    assert sums.grad is not None
    return sums.grad[:, :2].T.numpy(force=True).astype(np.float64) / SH_DC


def _centre_prior(view: Camera, deviation: float) -> np.ndarray:
    y, x = ((np.arange(side) + 0.5) / side - 0.5 for side in view.shape)
    return np.exp(-0.5 * (x**2 + y[:, None] ** 2) / deviation**2)


def _framing(points: np.ndarray, views: Sequence[Camera]) -> np.ndarray:
    """Measure the share of the views that have each of [P, 3] points in their frame."""
    framed = np.concatenate([view.project(points)[0] for view in views])
    return np.bincount(framed, minlength=len(points)) / len(views)


def _seen_through(splats: Splats, views: Sequence[Camera], tolerance: float) -> np.ndarray:
    """Mask the floaters: more views look through them than see a surface there (Merrell et al. 2007)."""
    means, (conflicts, support) = splats.means.numpy(force=True), np.zeros((2, len(splats)))
    for view in views if len(splats) else ():
        surface = render_image(splats, view).depth()
        surface[surface == 0] = np.inf
        seen, pixels, depths = view.project(means)
        is_through = ndimage.minimum_filter(surface, 3).flat[pixels] > depths + tolerance  # outlines are soft
        conflicts[seen] += is_through
        support[seen] += ~is_through & (surface.flat[pixels] > depths - tolerance)
    return conflicts > support


def _roughness(
    floor: Plane, seen: np.ndarray, attended: np.ndarray, radius: float, config: SubjectConfig
) -> float:
    """Measure how high a floor's bumps rise, by its hollows, in which no subject can stand."""
    depths, limit = -floor.heights(seen), config.max_roughness * radius
    hollows = np.r_[0, depths[(depths > 0) & (depths < limit)]]
    rise = config.bump_deviations * np.sqrt(np.mean(hollows**2))
    return float(min(rise, limit, np.quantile(floor.heights(attended), 1 - config.min_over_floor) / 2))


def _find_floor(
    seen: np.ndarray,
    attended: np.ndarray,
    eyes: np.ndarray,
    up: np.ndarray | None,
    radius: float,
    config: SubjectConfig,
) -> Plane | None:
    """Find the plane that the views see most of, among those that have the subject above them.

    This is RANSAC with MSAC's score (Torr and Zisserman 2000). A facade is a plane too, but it has the
    attention on it, not above it.

    Args:
        seen: [P, 3], drawn by coverage.
        attended: [P, 3], drawn by attention.
        eyes: [V, 3], the cameras.
        up: [3], if it is known to within a few degrees.
        radius: The subject's.
    """
    rng, tolerance = np.random.default_rng(0), config.plane_tolerance * radius
    a, b, c = rng.choice(seen, (3, config.plane_trials))
    if up is None:
        normals = np.cross(b - a, c - a)
        normals *= np.sign(((eyes.mean(axis=0) - a) * normals).sum(axis=1, keepdims=True))
    else:
        normals = rng.normal(up, np.radians(config.max_roll_degrees) / 2, a.shape)
    normals /= np.linalg.norm(normals, axis=1, keepdims=True).clip(1e-30)
    offsets = (normals * a).sum(axis=1)
    of_seen, of_attended = (points @ normals.T - offsets for points in (seen, attended))

    support = (1 - (of_seen / tolerance) ** 2).clip(0).mean(axis=0)
    support[(of_attended < -tolerance).mean(axis=0) > config.max_under_floor] = 0
    support[(of_attended > 2 * tolerance).mean(axis=0) < config.min_over_floor] = 0
    if support[best := support.argmax()] < config.min_floor_support:
        return None
    plane = Plane(normals[best], offsets[best])
    for _ in range(config.plane_refinements):  # least squares, with a ridge in case the inliers form a line
        inliers = seen[abs(plane.heights(seen)) < tolerance]
        normal = normalize(np.linalg.solve(np.cov(inliers.T) + tolerance**2 * np.eye(3), plane.normal))
        plane = Plane(normal, float(np.median(inliers @ normal)))
    return plane
