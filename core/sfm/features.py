"""RootSIFT keypoints that depend little on how a photo was exposed, or on where it was taken from.

SIFT (Lowe 2004) runs on a histogram-equalized grey image, which no exposure or tone curve can change.
Descriptors are RootSIFT (Arandjelović and Zisserman 2012): the square root of the L1-normalized descriptor,
so that a dot product is the Hellinger kernel.

SIFT alone cannot match a surface that is seen from far to the side. As in ASIFT (Morel and Yu 2009), such a
view is simulated by a *tilt*: the image is shortened along one direction.
"""

from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Self

import cv2
import numpy as np
from scipy.spatial import KDTree

from ...kernels.sift.interface import detect_sift
from ..io.image import Thumbnail

MAX_DETECTORS = 12  # threads; SIFT needs about 60 MB on each, for a thumbnail
_TOP_DEGREES = {3: 180, 4: 180, 5: 270, 6: 270, 7: 90, 8: 90}  # as in `geometry`, which would import torch


@dataclass(frozen=True)
class SiftConfig:
    """How many keypoints to find, and how faint."""

    pixels_per_keypoint: int = 160  # sets the count, unless the caller does
    min_keypoints: int = 500  # that count's floor, and the count of a coarse extraction
    upright_factor: int = 2  # an untilted upright view has so many times the count
    min_contrast: float = 0.02 / 3  # of the difference of Gaussians: half of what OpenCV asks
    # The cap on a histogram bin, in mean bins. Without it, a plain sky would take most of the equalized
    # range and turn its noise into keypoints.
    clip_limit: float = 4
    coarse_side: int = 320  # pixels: the long side of a coarse extraction
    merge_radius: float = 1.0  # pixels within which keypoints of different views are one


@dataclass(frozen=True)
class AffineView:
    """One way to look at a photo: an ASIFT tilt, and the kind of descriptor."""

    upright: bool = False  # descriptors do not turn with the gradient: more distinct, if photos are level
    tilt: float = 1.0  # the factor by which the image is shortened
    direction: float = 0.0  # of the tilt, in degrees from the horizon


IDENTITY_VIEW = AffineView()


@dataclass(frozen=True)
class ViewFeatures:
    """The features found in one view, by falling response times scale: the most distinct first."""

    xy: np.ndarray  # [K, 2] float32 pixels of the untilted image
    descriptors: np.ndarray  # [K, 128] uint8, 512 to the unit as in COLMAP
    keypoint_ids: np.ndarray  # [K] int: each one's row of `SiftFeatures.keypoints`

    def unit_descriptors(self, rows: slice | np.ndarray) -> np.ndarray:
        """Unpack some descriptors to float32 rows of length 1."""
        return self.descriptors[rows] * self._inverse_lengths[rows]

    @cached_property
    def tree(self) -> KDTree:
        """An index of `xy`."""
        return KDTree(self.xy)

    @cached_property
    def _inverse_lengths(self) -> np.ndarray:
        return 1 / np.maximum(np.linalg.norm(self.descriptors.astype(np.float32), axis=1, keepdims=True), 1)


@dataclass(frozen=True, kw_only=True)
class SiftFeatures:
    """An image's keypoints, from one or more views. `keypoints` only grows, so earlier matches stay valid."""

    extent: tuple[float, float]  # the image's width and height, in the pixels of `keypoints`
    keypoints: np.ndarray = field(default_factory=lambda: np.empty((0, 2), np.float32))  # [K, 2]
    views: dict[AffineView, ViewFeatures] = field(default_factory=dict)

    def with_views(
        self,
        thumbnail: Thumbnail,
        views: Iterable[AffineView],
        count: int | None = None,
        config: SiftConfig = SiftConfig(),
    ) -> Self:
        """Add the features of the `views` that are lacking, from the valid part of a copy of any size.

        Args:
            count: About how many keypoints the plain view has. By default, in proportion to the copy's area.
        """
        height, width, _ = thumbnail.rgb.shape
        count = count or max(height * width // config.pixels_per_keypoint, config.min_keypoints)
        scale, features = np.divide(self.extent, (width, height)), self
        for view in views:
            if view not in features.views:
                xy, descriptors = _extract_view(thumbnail, view, count, config)
                features = features._with_view(view, (xy * scale).astype(np.float32), descriptors, config)
        return features

    def _with_view(
        self, view: AffineView, xy: np.ndarray, descriptors: np.ndarray, config: SiftConfig
    ) -> Self:
        """Merge the keypoints that lie at one place, so that a track runs on whichever of them matched."""
        _, first, place = np.unique(xy.view(np.int64).ravel(), return_index=True, return_inverse=True)
        distance, ids = KDTree(self.keypoints).query(xy[first], distance_upper_bound=config.merge_radius)
        new = np.isinf(distance)
        ids[new] = len(self.keypoints) + np.arange(new.sum())
        views = self.views | {view: ViewFeatures(xy, descriptors, ids[place])}
        return replace(self, keypoints=np.concatenate([self.keypoints, xy[first[new]]]), views=views)


def extract_sift(thumbnail: Thumbnail, count: int | None = None) -> SiftFeatures:
    """Detect and describe about `count` keypoints in an image's plain view."""
    height, width, _ = thumbnail.rgb.shape
    return SiftFeatures(extent=(width, height)).with_views(thumbnail, [IDENTITY_VIEW], count)


def extract_coarse_sift(thumbnail: Thumbnail, config: SiftConfig = SiftConfig()) -> SiftFeatures:
    """Extract only the larger keypoints, from a reduced copy, in about a quarter of the time."""
    height, width, _ = thumbnail.rgb.shape
    scale = min(config.coarse_side / max(width, height), 1)
    small = thumbnail.shrunk([max(round(side * scale), 1) for side in (width, height)])
    return SiftFeatures(extent=(width, height)).with_views(
        small, [IDENTITY_VIEW], config.min_keypoints, config
    )


def _extract_view(
    thumbnail: Thumbnail, view: AffineView, count: int, config: SiftConfig
) -> tuple[np.ndarray, np.ndarray]:
    """Find one view's keypoints, at their [K, 2] positions in the thumbnail, and their descriptors."""
    top = _TOP_DEGREES.get(thumbnail.orientation, 0)
    angle = top if view.upright else None
    if view.tilt == 1:
        return _root_sift(thumbnail, count * (config.upright_factor if view.upright else 1), angle, config)
    tilted, untilt = _simulate_tilt(thumbnail, view.tilt, np.radians(view.direction + top))
    xy, descriptors = _root_sift(tilted, round(count / view.tilt), angle, config)
    return xy @ untilt[:, :2].T + untilt[:, 2], descriptors


def _root_sift(
    thumbnail: Thumbnail, count: int, angle: float | None, config: SiftConfig
) -> tuple[np.ndarray, np.ndarray]:
    """Detect and describe keypoints. An `angle`, in degrees clockwise, replaces their own orientations."""
    grey = _equalized_grey(thumbnail, config.clip_limit)
    found = detect_sift(grey, count, config.min_contrast, valid=thumbnail.valid, degrees=angle)
    order = np.argsort(-found.contrast * found.sigma, kind="stable")
    root = np.sqrt(found.descriptors / np.maximum(found.descriptors.sum(axis=1, keepdims=True), 1))
    return found.xy[order], np.minimum(root * 512 + 0.5, 255).astype(np.uint8)[order]


def _equalized_grey(thumbnail: Thumbnail, clip_limit: float) -> np.ndarray:
    """Convert to [h, w] uint8 grey, and equalize the valid pixels' histogram with its bins clipped."""
    grey = cv2.cvtColor(thumbnail.unit_rgb(), cv2.COLOR_RGB2GRAY)
    levels = (np.sqrt(grey) * 1023).astype(np.uint16)  # finest in the shadows
    counted = levels if thumbnail.valid is None else levels[thumbnail.valid]
    counts = np.bincount(counted.ravel(), minlength=1024)
    clipped = np.minimum(counts, clip_limit * counts.sum() / max(np.count_nonzero(counts), 1))
    ranks = (np.cumsum(clipped) - clipped / 2) / max(clipped.sum(), 1)
    return (ranks * 255).round().astype(np.uint8)[levels]


def _simulate_tilt(thumbnail: Thumbnail, tilt: float, direction: float) -> tuple[Thumbnail, np.ndarray]:
    """Shorten an image along a direction, in radians. Also returns the [2, 3] affine map back."""
    height, width, _ = thumbnail.rgb.shape
    along = np.array([np.cos(direction), np.sin(direction)])
    linear = np.eye(2) - (1 - 1 / tilt) * np.outer(along, along)
    corners = np.array([[0, 0], [width, 0], [0, height], [width, height]]) @ linear
    origin, size = corners.min(axis=0), np.ceil(np.ptp(corners, axis=0)).astype(int).tolist()
    forward = np.column_stack([linear, linear @ [0.5, 0.5] - origin - 0.5])  # OpenCV's centres are whole

    offsets = np.dstack(np.meshgrid(np.arange(-3, 4), np.arange(-3, 4)))
    covariance = 0.25 * (tilt**2 - 1) * np.outer(along, along) + 0.15 * np.eye(2)  # against aliasing
    kernel = np.exp(-0.5 * ((offsets @ np.linalg.inv(covariance)) * offsets).sum(axis=2))
    blurred = cv2.filter2D(thumbnail.rgb, -1, kernel / kernel.sum())
    rgb = cv2.warpAffine(blurred, forward, size, borderMode=cv2.BORDER_REPLICATE)

    valid = np.ones((height, width), bool) if thumbnail.valid is None else thumbnail.valid
    warped = cv2.warpAffine(valid.astype(np.uint8), forward, size, flags=cv2.INTER_NEAREST)
    back = np.linalg.inv(linear)
    inside = cv2.erode(warped, np.ones((5, 5), np.uint8)) > 0
    return Thumbnail(rgb, inside), np.column_stack([back, back @ origin])
