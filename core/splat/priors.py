"""What the photos alone say about the scene, before the fit: dense depth, the sky, and what might move.

These priors place the first Gaussians, supervise depth and opacity, and guide pruning and transient masks.
Stereo and DINOv2 run on *keyframes* only, so their cost follows the scene's extent and not the number of
photos. Every map is [h, w], at the size of the stereo's depth maps. The *scene scale* is the typical depth
plus the radius of the cameras.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace

import cv2
import numpy as np

from ..filters import erode, push_pull, region_means
from ..geometry import Camera, dominant_normal, estimate_up
from ..io.metadata import stored_planes, upright
from ..models.segmentation.model import Segmentation, Segmenter, load_segmenter
from ..runtime import Workers, thread_limit
from .free_space import FreeSpaceConfig, carve_depth_maps
from .ground import GroundConfig, fit_ground, has_ground
from .mvs import StereoConfig, StereoView, complete_depth, multi_view_stereo, select_neighbours
from .views import Capture, View

# Shares of the dome's radius. Viewers sort by depth along the axis, which brings the dome's discs at the side
# of the picture forward, so the clouds stand well inside it.
_FARTHEST_SURFACE, _BACKDROP, _CLOUDS = 0.3, 0.38, 0.5


@dataclass(frozen=True)
class PriorConfig:
    """The choice of keyframes, and the numbers of the sky."""

    min_keyframes: int = 32
    keyframe_spacing: float = 0.3  # in radians or depths: beyond those, a view this far from them is one too
    dinov2_side: int | None = 448  # the longer side that it sees, in pixels; None does without it
    feature_dim: int = 64  # principal components kept of its features
    movable: tuple[float, float] = (0.3, 0.55)  # the segmenter's probability at a thing's outline, and within
    sky_tolerance: float = 0.06  # the colour error between neighbours' skies beyond which the light varies

    sky_distance: float = 30  # in scene scales: too far for parallax, yet inside viewers' far planes
    cloud_distance: float = 5  # in scene scales; what stereo finds beyond may be a cloud
    min_sky_share: float = 0.005  # of the keyframes' pixels; less is taken for errors, and the scene has none
    max_measured_sky: float = 0.3  # a region of which stereo finds more than this to be nearer is no sky

    free_space: FreeSpaceConfig = field(default_factory=FreeSpaceConfig)
    ground: GroundConfig = field(default_factory=GroundConfig)


@dataclass(frozen=True)
class ViewPriors:
    """One view's priors, beside the photo at their size."""

    camera: Camera
    rgb: np.ndarray  # [h, w, 3] uint8
    valid: np.ndarray  # bool: neither masked nor transparent
    empty: np.ndarray  # bool: transparent
    depth: np.ndarray  # float32; interpolated where it is not measured, and the sky's distance in the sky
    measured: np.ndarray  # bool: stereo or a sparse point gave the depth
    triangulated: np.ndarray  # bool: a sparse point did
    sky: np.ndarray  # bool
    movable: np.ndarray  # bool: it looks like a person or a vehicle
    features: np.ndarray  # [rows, columns, C] whitened DINOv2 features of its patches; C may be 0
    is_keyframe: bool  # if not, its depth is a rough guess

    def smooth_sky(self) -> np.ndarray:
        """Blur the sky, and extend it behind everything else: [h, w, 3] float32 in 0..255."""
        interior = erode(self.sky, 5)
        known = interior if interior.any() else self.sky
        return cv2.GaussianBlur(push_pull(self.rgb.astype(np.float32), known.astype(np.float32)), (0, 0), 3)


@dataclass(frozen=True)
class ScenePriors:
    """The priors of all the views, and the scene's scale and orientation."""

    views: tuple[ViewPriors, ...]
    neighbours: tuple[list[int], ...]  # for each view, others that show the same surfaces, the best first
    typical_depth: float
    centre: np.ndarray  # [3], of the cameras and of the sky dome
    sky_distance: float  # the dome's radius
    up: np.ndarray  # [3]
    light_varies: bool  # as among tourists' photos. Then each has its own sky and shadows
    notes: tuple[str, ...]

    @property
    def keyframes(self) -> list[ViewPriors]:
        """The views that stereo was run on."""
        return [view for view in self.views if view.is_keyframe]

    def is_backdrop(self, means: np.ndarray) -> np.ndarray:
        """Tell which of [G, 3] positions are as far away as the sky."""
        return np.linalg.norm(means - self.centre, axis=1) > _BACKDROP * self.sky_distance


def estimate_priors(
    capture: Capture, config: PriorConfig, stereo: StereoConfig, workers: Workers
) -> ScenePriors:
    """Run stereo, segment the photos, and complete each view's depth map."""
    views = [
        StereoView.of(view, capture.points, seen, stereo.long_side)
        for view, seen in zip(capture.views, capture.seen, strict=True)
    ]
    typical_depth = _typical_depth(views)
    positions = np.array([view.camera.position for view in views])
    centre = positions.mean(axis=0)
    scene_scale = typical_depth + float(np.linalg.norm(positions - centre, axis=1).max())
    sky_distance = config.sky_distance * scene_scale
    ahead = ((view.camera, view.orientation) for view in capture.views if not view.cut_from)
    cameras, orientations = zip(*ahead, strict=True)
    up = (estimate_up(cameras, orientations) if capture.up is None else capture.up).astype(np.float32)

    keys = select_keyframes(views, typical_depth, config)
    segmenter = load_segmenter(workers)

    def segment(indices: list[int], side: int | None) -> dict[int, Segmentation]:
        def one(index: int) -> Segmentation:
            return _segment(segmenter, capture.views[index], views[index].camera, side)

        with thread_limit(1):
            return dict(zip(indices, workers.map(one, indices, "Finding the sky and people"), strict=True))

    segments = segment(keys, config.dinov2_side)
    skies = [(segments[key].sky > 0.5) & views[key].valid for key in keys]
    has_sky = bool(np.mean([sky.mean() for sky in skies]) > config.min_sky_share)

    for key in keys:
        views[key] = replace(views[key], movable=_hysteresis(segments[key].movable, *config.movable))
    if len(capture.points):
        for normal in (up, dominant_normal(capture.points, positions)):
            if has_sky or has_ground(capture.points, positions, normal, typical_depth, config.ground):
                ground = fit_ground(
                    capture.points, positions, capture.seen, normal, typical_depth, config.ground
                )
                views = [replace(view, ground=ground) for view in views]
                break

    keyframes = [views[key] for key in keys]
    key_depths, key_neighbours = multi_view_stereo(keyframes, typical_depth, stereo, workers)
    light_varies = sky_change(keyframes, skies, key_neighbours) > config.sky_tolerance
    others = sorted(set(range(len(views))) - set(keys))
    segments |= segment(others, config.dinov2_side if light_varies else None)

    raw = {index: views[index].sparse_depth for index in others} | dict(zip(keys, key_depths, strict=True))
    sky_masks = {
        index: _unless_measured(
            (segments[index].sky > 0.5) & views[index].valid & has_sky,
            known > 1 / (config.cloud_distance * scene_scale),
            config,
        )
        for index, known in raw.items()
    }
    key_depths = [raw[key] * ~sky_masks[key] for key in keys]
    carved = carve_depth_maps(
        keyframes, key_depths, typical_depth, config.free_space, stereo, workers, by_colour=not light_varies
    )
    key_maps = dict(zip(keys, carved, strict=True))

    def complete(index: int) -> ViewPriors:
        view, found, sky = views[index], segments.pop(index), sky_masks[index]
        camera, is_keyframe = view.camera, index in key_maps
        if is_keyframe:
            known, guess = key_maps[index]
        else:
            known = raw[index] * ~sky
            guess = complete_depth(known, typical_depth, stereo)
        dome_depth = sky_distance / np.sqrt(camera.rays() ** 2 @ np.ones(3, np.float32))
        depth = 1 / np.maximum(np.where(known > 0, known, guess), 1 / (_FARTHEST_SURFACE * dome_depth))
        no_tokens = np.zeros((camera.height // 16 + 1, camera.width // 16 + 1, 0), np.float32)
        return ViewPriors(
            camera=camera,
            rgb=view.rgb,
            valid=view.valid,
            empty=capture.views[index].empty_at(camera),
            depth=np.where(sky, _CLOUDS * dome_depth, depth),
            measured=known > 0,
            triangulated=view.sparse_depth > 0,
            sky=sky,
            movable=_hysteresis(found.movable, *config.movable),
            features=no_tokens if found.tokens is None else found.tokens,
            is_keyframe=is_keyframe,
        )

    completed = list(workers.map(complete, range(len(views))))
    neighbours = {keys[index]: [keys[other] for other in own] for index, own in enumerate(key_neighbours)}
    for index in others:
        best = select_neighbours(views[index], 1 / completed[index].depth, keyframes, stereo)
        neighbours[index] = [keys[other] for other in best]
    return ScenePriors(
        views=tuple(_whiten_features(completed, config.feature_dim)),
        neighbours=tuple(neighbours[index] for index in range(len(views))),
        typical_depth=typical_depth,
        centre=centre,
        sky_distance=sky_distance,
        up=up,
        light_varies=light_varies,
        notes=(segmenter.note,) if segmenter.note else (),
    )


def select_keyframes(views: Sequence[StereoView], typical_depth: float, config: PriorConfig) -> list[int]:
    """Choose views that differ in position, direction and focal length, by farthest-point sampling."""
    cameras = [view.camera for view in views]
    poses = np.array(
        [
            [*c.position / typical_depth, *c.rotation[2] * c.fx / c.width, np.log(c.fx / c.width)]
            for c in cameras
        ]
    )
    chosen, gaps = [0], np.linalg.norm(poses - poses[0], axis=1)
    gaps[0] = -1
    while len(chosen) < len(views) and (
        len(chosen) < config.min_keyframes or gaps.max() > config.keyframe_spacing
    ):
        chosen.append(int(gaps.argmax()))
        gaps = np.minimum(gaps, np.linalg.norm(poses - poses[chosen[-1]], axis=1))
        gaps[chosen[-1]] = -1
    return sorted(chosen)


def sky_change(
    views: Sequence[StereoView], skies: Sequence[np.ndarray], neighbours: Sequence[list[int]]
) -> float:
    """Measure how far neighbouring photos disagree, in 0..1, on the sky's colour in each direction."""
    errors = []
    for view, sky, others in zip(views, skies, neighbours, strict=True):
        directions, colours = (values[::4, ::4][sky[::4, ::4]] for values in (view.camera.rays(), view.rgb))
        for other in others[:3]:
            seen, pixels, _ = views[other].camera.project(views[other].camera.position + directions)
            if (shared := skies[other].flat[pixels]).sum() >= 50:
                theirs = views[other].rgb.reshape(-1, 3)[pixels[shared]]
                errors.append(np.median(cv2.absdiff(theirs, colours[seen[shared]]).max(axis=1)) / 255)
    return float(np.median(errors)) if len(errors) >= len(views) / 4 else 0.0


def _segment(segmenter: Segmenter, view: View, camera: Camera, dinov2_side: int | None) -> Segmentation:
    """Segment a view upright, and return its sky, movable things and DINOv2 tokens in stored order."""
    found = segmenter(upright(view.rgb, view.orientation), dinov2_side)
    sky, movable = (
        cv2.resize(
            np.ascontiguousarray(stored_planes(plane, view.orientation)), (camera.width, camera.height)
        )
        for plane in (found.sky, found.movable)
    )
    if found.tokens is None:
        return Segmentation(sky, movable, None)
    tokens = stored_planes(np.moveaxis(found.tokens, 2, 0), view.orientation)
    return Segmentation(sky, movable, np.moveaxis(tokens, 0, 2).astype(np.float16))


def _hysteresis(values: np.ndarray, low: float, high: float) -> np.ndarray:
    """Mask the connected regions above `low` that reach `high` somewhere."""
    return region_means(values > high, values > low) > 0


def _unless_measured(sky: np.ndarray, near: np.ndarray, config: PriorConfig) -> np.ndarray:
    """Drop the regions of sky that stereo found to be near. Their rims do not count: a roof matches there."""
    interior = erode(sky, 7)
    return sky & (region_means(interior & near, sky) <= config.max_measured_sky * region_means(interior, sky))


def _whiten_features(views: Sequence[ViewPriors], dim: int) -> list[ViewPriors]:
    """Project the tokens on the scene's principal components. A view without any gets their mean, zero."""
    tokens = [view.features.reshape(-1, view.features.shape[2]) for view in views if view.features.size]
    if not tokens:
        return list(views)
    sample = np.concatenate(tokens)
    sample = sample[:: len(sample) // 8000 + 1].astype(np.float32)
    mean = sample.mean(axis=0)
    variances, axes = np.linalg.eigh(np.cov(sample, rowvar=False))
    basis = (axes[:, -dim:] / np.sqrt(variances[-dim:].clip(1e-6))).astype(np.float32)

    def whitened(features: np.ndarray) -> np.ndarray:
        if features.size:
            return (features - mean) @ basis
        return np.zeros((*features.shape[:2], basis.shape[1]), np.float32)

    return [replace(view, features=whitened(view.features)) for view in views]


def _typical_depth(views: Sequence[StereoView]) -> float:
    """Return the sparse points' median depth, or without any, how far ahead the optical axes converge."""
    inverse_depths = np.concatenate([view.sparse_depth[view.sparse_depth > 0] for view in views])
    if len(inverse_depths):
        return 1 / float(np.median(inverse_depths))
    positions = np.array([view.camera.position for view in views], np.float64)
    axes = np.array([view.camera.rotation[2] for view in views], np.float64)
    projectors = np.eye(3) - axes[:, :, None] * axes[:, None]
    positions -= positions.mean(axis=0)
    focus = np.linalg.lstsq(projectors.sum(axis=0), np.einsum("vij,vj->i", projectors, positions))[0]
    ahead = np.median(((focus - positions) * axes).sum(axis=1))
    spread = np.linalg.norm(positions, axis=1).mean()
    return float(ahead if 0.5 * spread < ahead < 20 * spread else 4 * spread) or 1.0
