"""Part of a scene: what is in a box, the subject alone, or all but the sky.

A Gaussian belongs to a region if its mean does. One that reaches out of the region is shortened, or it would
stand out of the cut as a spike. G counts the whole scene's Gaussians, K the kept ones and P points.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Self

import numpy as np
import torch
from scipy import ndimage
from torch import Tensor

from ...kernels.rasterize._torch_impl import quat_to_rotmat
from ..filters import dilate
from ..geometry import Camera
from ..splats import SceneLayout, Splats
from .ply import Triple
from .render import render_image
from .scene import Scene
from .sky_segmentation import SkySegmentationConfig, segment_sky
from .subject import Subject, pixel_sums, weighted_quantile
from .trajectory import farthest_views

# To a cube's faces, edges and corners, and between those: the normals of a 98-DOP.
_DIRECTIONS = np.array([step for step in np.indices((5, 5, 5)).reshape(3, -1).T - 2 if abs(step).max() == 2])


@dataclass(frozen=True)
class CropConfig:
    """How a region is found and cut out."""

    extent: float = 2.0  # deviations along each axis of a Gaussian, that must lie in the region
    min_shrink: float = 0.15  # of an axis; a Gaussian that must shrink more is dropped
    clearance: float = 0.025  # of the subject's radius, between it and the faces of its region
    stray_share: float = 0.02  # of a place's coverage, that is left outside each face of its box
    views: int = 16  # well spread, in which sky and haze are sought
    sky_side: int = 256  # pixels, of those views
    outline_side: int = 512
    margin: int = 1  # pixels, by which the subject's silhouette is widened
    # Of what a clear Gaussian draws, and an opaque one, the share that may lie outside that silhouette.
    max_outside: tuple[float, float] = (0.03, 0.7)
    dark: Triple = (0.12, 0.12, 0.13)  # the background of a bright subject
    light: Triple = (0.94, 0.94, 0.94)  # and of a dark one
    bright_luma: float = 0.4


@dataclass(frozen=True)
class Region:
    """A convex part of space: the points `x` with `normals @ x <= offsets`."""

    normals: np.ndarray  # [F, 3], outwards
    offsets: np.ndarray  # [F]

    @classmethod
    def box(cls, corners: np.ndarray) -> Self:
        """Make the box along the axes that has these [2, 3] opposite corners."""
        return cls(np.r_[-np.eye(3), np.eye(3)], np.r_[-corners.min(axis=0), corners.max(axis=0)])

    def contains(self, points: np.ndarray) -> np.ndarray:
        """Mask the [P, 3] points that lie inside."""
        inside = np.ones(len(points), bool)
        for normal, offset in zip(self.normals, self.offsets, strict=True):
            inside &= points @ normal <= offset
        return inside

    def room(self, points: np.ndarray, steps: np.ndarray) -> np.ndarray:
        """Measure the share of [P, A, 3] steps, up to 1, that fits both ways from [P, 3] points inside."""
        shares = np.ones(steps.shape[:2])
        for normal, offset in zip(self.normals, self.offsets, strict=True):
            gaps = (offset - points @ normal)[:, None]
            np.minimum(shares, gaps / abs(steps @ normal).clip(1e-30), out=shares)
        return shares


@dataclass(frozen=True)
class Crop:
    """Which Gaussians stay, and at what size. It holds for the scene in any look."""

    region: Region | None  # None if only the sky goes
    kept: Tensor  # [G] bool
    log_scales: Tensor  # [K, 3]
    background: Triple
    up: np.ndarray | None  # [3]; a floor that was cut away may have told it

    @classmethod
    def of(
        cls, scene: Scene, candidates: Tensor, region: Region | None, config: CropConfig = CropConfig()
    ) -> Self:
        """Keep those of the [G] masked `candidates` that are in the region. That may be none."""
        splats, kept = scene.splats.to("cpu"), candidates.clone()
        log_scales = splats.log_scales.clone()
        if region:
            kept &= torch.from_numpy(region.contains(splats.means.numpy()))
            inside = splats.select(kept)
            axes = quat_to_rotmat(inside.quats_wxyz).nan_to_num().mT * inside.log_scales.exp()[..., None]
            shrink = torch.from_numpy(region.room(inside.means.numpy(), config.extent * axes.numpy())).float()
            log_scales[kept] += shrink.log()
            kept[kept.clone()] = shrink.amin(dim=1) >= config.min_shrink
        background = scene.background
        if not any(background):  # black would swallow a dark subject's outline
            background = config.dark if splats.luma()[kept].median() > config.bright_luma else config.light
        return cls(region, kept, log_scales[kept], background, scene.up)

    def apply(self, scene: Scene) -> Scene:
        """Cut the scene down."""
        splats = scene.splats.select(self.kept)
        return replace(
            scene,
            splats=replace(splats, log_scales=self.log_scales.to(splats.log_scales)),
            features=scene.features[self.kept],
            background=self.background,
            up=self.up,
            backdrop=scene.backdrop and scene.backdrop.among(self.kept),
        )


def sky_mask(scene: Scene, views: Sequence[Camera], config: CropConfig = CropConfig()) -> Tensor:
    """Mask the sky, the bits of it that hang about roofs, and the dome that closes the scene: [G]."""
    layout = SceneLayout.of(scene.splats, views, scene.up)
    views = _small_views(views, layout.viewing_distance, config.sky_side, config)
    sky = segment_sky(scene.splats, layout, views, scene.backdrop).share.cpu() > 0.5
    if scene.backdrop:
        return sky | scene.backdrop.mask(len(sky))
    # No dome is recorded, so it is whatever is far and broad.
    thresholds, distances = SkySegmentationConfig(), scene.splats.distances_from(layout.centre)
    is_broad = scene.splats.log_scales.amax(dim=1).exp() > thresholds.angular_size[1] * distances
    return sky | (is_broad & (distances > thresholds.distance[1] * layout.radius())).cpu()


def crop_to_subject(
    scene: Scene, views: Sequence[Camera], config: CropConfig = CropConfig(), *, are_guessed: bool = False
) -> Crop:
    """Cut out what the views are of, without its floor, its surroundings, sky or haze.

    Of a place, that is the box which holds nearly all that they see. If the views `are_guessed`, a thing
    that stands alone is kept whole, as its photos may have shown sides that these do not.
    """
    candidates = ~sky_mask(scene, views, config)
    splats = scene.splats.select(candidates)
    subject = Subject.of(splats, views, scene.up) if len(splats) else None
    if subject is None or not subject.coverage.any():
        return Crop.of(scene, torch.zeros_like(candidates), None, config)
    if subject.is_cut_out and are_guessed:
        return Crop.of(scene, candidates, None, config)
    means = splats.means.numpy(force=True)
    if not subject.is_framed:
        shares = config.stray_share, 1 - config.stray_share
        low, high = (weighted_quantile(means, subject.coverage, share) for share in shares)
        margin = config.stray_share * (high - low).max()
        return Crop.of(scene, candidates, Region.box(np.array([low - margin, high + margin])), config)

    crop = Crop.of(scene, candidates, _hull(means[subject.members], subject, config), config)
    if not crop.kept.any():
        return crop
    solid = splats.select(torch.from_numpy(subject.members))
    views = _small_views(views, subject.radius, config.outline_side, config)
    is_haze = torch.from_numpy(_outside_silhouettes(crop.apply(scene).splats, solid, views, config))
    kept = crop.kept.masked_scatter(crop.kept, ~is_haze)
    return replace(crop, kept=kept, log_scales=crop.log_scales[~is_haze], up=subject.up)


def _small_views(views: Sequence[Camera], distance: float, side: int, config: CropConfig) -> list[Camera]:
    return [view.with_long_side(side) for view in farthest_views(views, distance, config.views)]


def _hull(points: np.ndarray, subject: Subject, config: CropConfig) -> Region:
    """Wrap [P, 3] points in a convex polytope, just clear of them, and cut it off just above the floor."""
    size = config.clearance * subject.radius
    normals = _DIRECTIONS / np.linalg.norm(_DIRECTIONS, axis=1, keepdims=True)
    if subject.floor:  # the subject reaches down to it, though no view may see under it
        points = np.r_[points, points - subject.floor.heights(points)[:, None] * subject.floor.normal]
    offsets = np.array([(points @ normal).max() + size for normal in normals])
    if not subject.floor:
        return Region(normals, offsets)
    return Region(np.r_[normals, [-subject.floor.normal]], np.r_[offsets, -subject.floor.offset - size / 2])


def _outside_silhouettes(
    splats: Splats, solid: Splats, views: Sequence[Camera], config: CropConfig
) -> np.ndarray:
    """Mask the Gaussians that draw beside the `solid` ones' opaque outline: haze, and bits of background."""
    silhouettes = (render_image(solid, view).alpha > 0.5 for view in views)
    outside = (~ndimage.binary_fill_holes(dilate(mask, 2 * config.margin + 1)) for mask in silhouettes)
    drawn, drawn_outside = pixel_sums(splats, views, outside)
    allowed = np.interp(splats.opacity_logits.sigmoid().numpy(force=True), (0, 1), config.max_outside)
    return drawn_outside > allowed * drawn
