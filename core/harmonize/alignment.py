"""Dense alignment of two photos that differ in tone: where each pixel of one lies in the other.

Sparse matches seed an optical flow (DIS: Kroeger et al. 2016, https://arxiv.org/abs/1603.03590), and the
aligned pictures are compared in structure.
"""

from dataclasses import dataclass
from functools import lru_cache

import cv2
import numpy as np

from ..io.image import Thumbnail
from ..sfm.matching import Matches

_PATCH = np.array([(x, y) for y in (-1, 0, 1) for x in (-1, 0, 1)], np.float32)  # a sample's 3 x 3 pixels


@dataclass(frozen=True)
class AlignmentConfig:
    """How a pair is aligned and compared. Lengths are in pixels of the canvas."""

    window: int = 7  # the side over which structure is compared
    plain_variance: float = 12.0  # in grey levels squared; below it a window shows no structure
    match_reach: int = 7  # pixels around a match that show one surface, even if other shadows fall on it
    match_agreement: float = 0.4  # the least that those are given
    unmatched_weight: float = 0.1  # in a pair's histograms, of a pixel outside the area that its matches span
    min_shared_pixels: int = 256  # that the matches must place in both photos


@dataclass(frozen=True)
class Canvas:
    """A thumbnail at the scale of a comparison."""

    rgb: np.ndarray  # [h, w, 3] uint8 or uint16
    ignored: np.ndarray  # [h, w] uint8, above 0 near masked pixels
    sky: np.ndarray  # [h, w] uint8, its probability
    scale: np.ndarray  # [2] float32, from the thumbnail's pixels

    @classmethod
    def of(cls, thumbnail: Thumbnail, sky: np.ndarray, scale: float) -> "Canvas":
        full = np.array(thumbnail.rgb.shape[1::-1])
        size = np.maximum(full * min(scale, 1), 1).round().astype(int).tolist()
        ignored = np.zeros(size[::-1], np.uint8)
        if thumbnail.valid is not None:
            masked = _shrink_by_halving(np.uint8(255) * ~thumbnail.valid, size)
            ignored = cv2.dilate(masked, np.ones((5, 5), np.uint8))
        return cls(
            _shrink_by_halving(thumbnail.rgb, size),
            ignored,
            cv2.resize(sky, size),
            (size / full).astype(np.float32),
        )

    def grey(self) -> np.ndarray:
        """Convert to [h, w] uint8. Deep photos are stretched first, which keeps a dark one's detail."""
        grey = cv2.cvtColor(self.rgb, cv2.COLOR_RGB2GRAY)
        if grey.dtype == np.uint8:
            return grey
        return cv2.convertScaleAbs(grey, alpha=255 / max(int(grey.max()), 1))

    def patches(self, xy: np.ndarray) -> np.ndarray:
        """Cut the patches around positions [S, 2]: [S, 9, 3] float32 in 0..1."""
        return warp(self.rgb, xy[:, None] + _PATCH) * np.float32(1 / np.iinfo(self.rgb.dtype).max)


def _shrink_by_halving(picture: np.ndarray, size: list[int]) -> np.ndarray:
    """Halve, then take one bilinear step: nearly an area average, and several times quicker for each pair."""
    while picture.shape[1] >= 1.9 * size[0] and min(picture.shape[:2]) > 1:
        picture = cv2.resize(picture, (picture.shape[1] // 2, picture.shape[0] // 2))
    return cv2.resize(picture, size)


@dataclass(frozen=True)
class DenseAlignment:
    """Where each pixel of one picture lies in another."""

    xy: np.ndarray  # [h, w, 2] float32, as cv2.remap takes it: centres at whole numbers
    agreement: np.ndarray  # [h, w] float32 in 0..1: how surely both show the same surface
    structure: np.ndarray  # [h, w] float32 in 0..1: 0 where both are plain, or either is sky

    def trust(self) -> np.ndarray:
        """Weigh each pixel's agreement by that of the structure around it: [h, w] in 0..1.

        Any two plain areas look alike, so they are trusted only as far as what surrounds them.
        """
        window = (max(self.agreement.shape) // 6 | 1,) * 2
        confirmed, present = (
            cv2.blur(self.agreement * self.structure, window),
            cv2.blur(self.structure, window),
        )
        overall = confirmed.mean() / max(present.mean(), 1e-6)
        return self.agreement * ((confirmed + 0.02 * overall) / (present + 0.02)) ** 2


def align_densely(
    first: Canvas, second: Canvas, matches: Matches, config: AlignmentConfig
) -> DenseAlignment | None:
    """Align two pictures of about one scale by optical flow, seeded by matches."""
    initial = _interpolate_matches(matches, first.sky.shape)
    if initial is None:
        return None
    shared = _inside(initial, second.sky.shape)
    if shared.sum() < config.min_shared_pixels:
        return None
    spanned, matched = _around_matches(matches, first.sky.shape, config.match_reach)
    sky = cv2.dilate(np.maximum(first.sky, warp(second.sky, initial)), np.ones((5, 5), np.uint8))
    ground = 1 - sky * np.float32(1 / 255)

    # A sky may be darker than the subject in one photo and brighter in the other, so it sets no tones.
    weight = shared * (spanned + config.unmatched_weight) * (ground + 0.02)
    first_grey, second_grey = first.grey(), second.grey()
    first_table, second_table = _midway_equalization(first_grey, warp(second_grey, initial), weight)
    first_grey, second_grey = cv2.LUT(first_grey, first_table), cv2.LUT(second_grey, second_table)

    flow = _optical_flow(first_grey, np.where(shared, warp(second_grey, initial), first_grey))
    xy = warp(initial, _pixel_grid(shared.shape) + flow)
    agreement, structure = _structural_similarity(first_grey, warp(second_grey, xy), config)
    agreement = np.maximum(agreement, config.match_agreement * matched)
    return DenseAlignment(xy, agreement * (shared & _inside(xy, second.sky.shape)), structure * ground)


def _around_matches(matches: Matches, shape: tuple[int, ...], reach: int) -> np.ndarray:
    """Mask what lies within the matches' convex hull, and within `reach` of one: [2, h, w]."""
    masks = spanned, matched = np.zeros((2, *shape), np.uint8)
    points = matches.first_xy.clip(0, np.array(shape[::-1]) - 1).astype(np.int32)
    cv2.fillConvexPoly(spanned, cv2.convexHull(points), 1)
    matched[points[:, 1], points[:, 0]] = 1
    cv2.dilate(matched, np.ones((2 * reach + 1,) * 2, np.uint8), matched)
    return masks.astype(np.float32)


def _interpolate_matches(matches: Matches, shape: tuple[int, ...]) -> np.ndarray | None:
    """Place every pixel [h, w, 2] by the dominant homography, bent towards the matches that lie off it."""
    homography, _ = cv2.findHomography(matches.first_xy, matches.second_xy, cv2.RANSAC, 5.0, maxIters=200)
    if homography is None:
        return None
    height, width = shape
    depth = np.array([[0, 0, 1], [width, 0, 1], [0, height, 1], [width, height, 1]]) @ homography[2]
    if depth.min() < 0.1 * depth.max():  # the plane's horizon is in view, where its motion is boundless
        affine, _ = cv2.estimateAffine2D(matches.first_xy, matches.second_xy, ransacReprojThreshold=10.0)
        if affine is None:
            return None
        homography = np.vstack([affine, [0, 0, 1]])

    few = matches.select(np.arange(0, len(matches), len(matches) // 300 + 1))
    parallax = few.second_xy - cv2.perspectiveTransform(few.first_xy[None], homography)[0]
    nodes = (_pixel_grid((16, 16)).reshape(-1, 1, 2) + 0.5) * np.array([width, height], np.float32) / 16
    squared_distance = (nodes[..., 0] - few.first_xy[:, 0]) ** 2 + (nodes[..., 1] - few.first_xy[:, 1]) ** 2
    weights = 1 / (squared_distance + (max(shape) / 24) ** 2) ** 3
    bend = (weights @ parallax / weights.sum(axis=1, keepdims=True)).reshape(16, 16, 2)
    planar = cv2.perspectiveTransform(_pixel_grid(shape) + 0.5, homography)
    return planar + cv2.resize(bend, (width, height)) - 0.5


def _midway_equalization(
    first: np.ndarray, second: np.ndarray, weight: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Build two lookup tables that give two aligned grey pictures one weighted histogram.

    The common contrast is the geometric mean of the two, so tones that either photo clips go plain in both.
    """
    steps = np.linspace(0, 1, 65)
    weight = weight.ravel()[::3]  # a third of the pixels tell the tones well enough
    counts = [np.bincount(greys.ravel()[::3], weight, 256) / weight.sum() for greys in (first, second)]
    totals = [np.cumsum(count) for count in counts]
    spans = [np.diff(np.searchsorted(total, steps.clip(0.002, 0.998))) + 0.2 for total in totals]
    tones = np.concatenate([[0], np.cumsum(np.sqrt(spans[0] * spans[1]))])
    tones *= min(255 / tones[-1], 3)
    first_table, second_table = (
        np.interp(total - count / 2, steps, tones).round().astype(np.uint8)
        for total, count in zip(totals, counts, strict=True)
    )
    return first_table, second_table


def _optical_flow(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """Compute the flow [h, w, 2] float32, by dense inverse search."""
    if min(first.shape) < 32:  # too small for its pyramid
        return np.zeros((*first.shape, 2), np.float32)
    search = cv2.DISOpticalFlow.create(cv2.DISOPTICAL_FLOW_PRESET_FAST)
    search.setFinestScale(1)
    search.setVariationalRefinementIterations(0)
    return search.calc(first, second, None)  # type: ignore[call-overload]


def _structural_similarity(
    first: np.ndarray, second: np.ndarray, config: AlignmentConfig
) -> tuple[np.ndarray, np.ndarray]:
    """Rate agreement and structure by SSIM's contrast-structure term, which is blind to local brightness."""
    window, plain = (config.window, config.window), config.plain_variance
    a, b = first.astype(np.float32), second.astype(np.float32)
    mean_a, mean_b = cv2.blur(a, window), cv2.blur(b, window)
    variance = np.maximum(cv2.blur(a * a + b * b, window) - mean_a**2 - mean_b**2, 0)
    covariance = cv2.blur(a * b, window) - mean_a * mean_b
    similarity = (2 * covariance + plain) / (variance + plain)
    return np.clip((similarity - 0.6) / 0.3, 0, 1), variance / (variance + 4 * plain)


def warp(picture: np.ndarray, xy: np.ndarray) -> np.ndarray:
    return cv2.remap(picture, xy, None, cv2.INTER_LINEAR, borderMode=cv2.BORDER_REPLICATE)


@lru_cache(8)
def _pixel_grid(shape: tuple[int, ...]) -> np.ndarray:
    """Return each pixel's own position [h, w, 2]. Callers share it, and must not change it."""
    height, width = shape
    return np.dstack(np.meshgrid(np.arange(width, dtype=np.float32), np.arange(height, dtype=np.float32)))


def _inside(xy: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
    return cv2.inRange(xy, (0, 0), (shape[1] - 1, shape[0] - 1)) > 0
