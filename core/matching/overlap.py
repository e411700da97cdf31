"""What two photos share, boiled down to a few hundred samples of the same surfaces."""

from collections.abc import Sequence
from dataclasses import dataclass

import cv2
import numpy as np

from ..photos.thumbnail import Thumbnail
from .alignment import align, warp
from .matches import Matches, Pair

SAMPLES = 384
KEYPOINT_SAMPLES = 64  # of those, at most this many sit on the matches themselves
CANVAS_SIDE = 288  # pixels
PATCH = np.array([(x, y) for y in (-1, 0, 1) for x in (-1, 0, 1)], np.float32)
MIN_CONFIRMED_PIXELS = 60


@dataclass(frozen=True)
class Overlap:
    """Axis 0 runs over the pair's two photos, the last over S samples."""

    pair: Pair
    xy: np.ndarray  # [2, 2, S] float32, in 0..1 of the width and height
    rgb: np.ndarray  # [2, 3, S] float32 in 0..1: the mean of a small patch
    contrast: np.ndarray  # [2, S] float32: the standard deviation within that patch
    clipped: np.ndarray  # [2, 3, S] float32: the share of the patch at the top of the range
    weight: np.ndarray  # [S] float32 in 0..1; 0 pads a small overlap to S samples
    extent: float  # the share of one photo that was found in the other

    def swapped(self) -> "Overlap":
        xy, rgb, contrast, clipped = (both[::-1] for both in (self.xy, self.rgb, self.contrast, self.clipped))
        return Overlap(self.pair[::-1], xy, rgb, contrast, clipped, self.weight, self.extent)


@dataclass(frozen=True)
class OverlapStack:
    """P overlaps. The fields are those of `Overlap`, with one more axis in front."""

    pairs: np.ndarray  # [P, 2]
    xy: np.ndarray
    rgb: np.ndarray
    contrast: np.ndarray
    clipped: np.ndarray
    weight: np.ndarray
    extent: np.ndarray


def stack_overlaps(overlaps: Sequence[Overlap]) -> OverlapStack:
    names = ("xy", "rgb", "contrast", "clipped", "weight", "extent")
    arrays = {name: np.array([getattr(overlap, name) for overlap in overlaps], np.float32) for name in names}
    return OverlapStack(np.array([overlap.pair for overlap in overlaps]), **arrays)


@dataclass(frozen=True)
class _Canvas:
    """A thumbnail at the scale of a comparison."""

    rgb: np.ndarray  # [h, w, 3] uint8 or uint16
    ignored: np.ndarray  # [h, w] uint8, above 0 near masked pixels
    scale: np.ndarray  # [2] float32, from the thumbnail's pixels

    @classmethod
    def of(cls, thumbnail: Thumbnail, scale: float) -> "_Canvas":
        full = np.array(thumbnail.rgb.shape[1::-1])
        size = np.maximum(full * min(scale, 1), 1).round().astype(int).tolist()
        ignored = np.zeros(size[::-1], np.uint8)
        if thumbnail.valid is not None:
            ignored = cv2.dilate(_shrink(np.uint8(255) * ~thumbnail.valid, size), np.ones((5, 5), np.uint8))
        return cls(_shrink(thumbnail.rgb, size), ignored, (size / full).astype(np.float32))

    def grey(self) -> np.ndarray:
        """[h, w] uint8. Deep photos are stretched first, which keeps a dark one's detail."""
        grey = cv2.cvtColor(self.rgb, cv2.COLOR_RGB2GRAY)
        return (
            grey if grey.dtype == np.uint8 else cv2.convertScaleAbs(grey, alpha=255 / max(int(grey.max()), 1))
        )

    def patches(self, xy: np.ndarray) -> np.ndarray:
        """[S, 9, 3] float32 in 0..1, around [S, 2] positions."""
        return warp(self.rgb, xy[:, None] + PATCH) * np.float32(1 / np.iinfo(self.rgb.dtype).max)


def sample_overlap(
    pair: Pair, first: Thumbnail, second: Thumbnail, matches: Matches, rng: np.random.Generator
) -> Overlap | None:
    """Samples of what the photos share, or None if their pixels do not bear the matches out."""
    zoom = _spread(matches.second_xy) / _spread(matches.first_xy)
    scale = min(CANVAS_SIDE / max(first.rgb.shape[:2]), zoom, 1)
    canvases = _Canvas.of(first, scale), _Canvas.of(second, scale / zoom)
    matches = Matches(matches.first_xy * canvases[0].scale, matches.second_xy * canvases[1].scale)
    alignment = align(canvases[0].grey(), canvases[1].grey(), matches)
    if alignment is None or (alignment.agreement * alignment.structure).sum() < MIN_CONFIRMED_PIXELS:
        return None

    trust = alignment.agreement * _support(alignment.agreement, alignment.structure)
    keypoints = matches.select(rng.permutation(len(matches))[:KEYPOINT_SAMPLES])
    rows, columns = _draw_pixels(trust, canvases[0].rgb, SAMPLES - len(keypoints), rng)
    xy = np.zeros((2, SAMPLES, 2), np.float32)
    count = len(keypoints) + len(rows)
    xy[0, :count] = np.concatenate([keypoints.first_xy - 0.5, np.column_stack([columns, rows])])
    xy[1, :count] = np.concatenate([keypoints.second_xy - 0.5, alignment.xy[rows, columns]])

    weight = (np.arange(SAMPLES) < count).astype(np.float32)
    for canvas, at in zip(canvases, xy, strict=True):
        weight *= warp(canvas.ignored, at[None])[0] == 0
    if np.count_nonzero(weight) < 8:
        return None
    patches = np.stack([canvas.patches(at) for canvas, at in zip(canvases, xy, strict=True)]).transpose(
        0, 3, 2, 1
    )
    sizes = np.array([canvas.rgb.shape[1::-1] for canvas in canvases], np.float32)
    return Overlap(
        pair,
        xy=((xy + 0.5) / sizes[:, None]).clip(0, 1).transpose(0, 2, 1),
        rgb=patches.mean(axis=2),
        contrast=np.sqrt(patches.var(axis=2).mean(axis=1)),
        clipped=((patches - 0.955) / 0.03).clip(0, 1).mean(axis=2),
        weight=weight,
        extent=float(trust.mean()),
    )


def _support(agreement: np.ndarray, structure: np.ndarray) -> np.ndarray:
    """[h, w] in 0..1: how well the structure around each pixel agrees.

    Any two plain areas look alike, so they are trusted only as far as what surrounds them.
    """
    window = (max(agreement.shape) // 6 | 1,) * 2
    confirmed, present = cv2.blur(agreement * structure, window), cv2.blur(structure, window)
    overall = confirmed.mean() / max(present.mean(), 1e-6)
    return ((confirmed + 0.02 * overall) / (present + 0.02)) ** 2


def _draw_pixels(
    trust: np.ndarray, rgb: np.ndarray, count: int, rng: np.random.Generator
) -> tuple[np.ndarray, np.ndarray]:
    """Rows and columns of up to `count` trusted pixels. Rare colours get more than their share."""
    trust, rgb = trust[1::2, 1::2], rgb[1::2, 1::2]
    rows, columns = np.nonzero(trust > 0.01)
    if len(rows) > count:
        colours = rgb[rows, columns].astype(np.float32)
        bins = ((colours * (7.99 / max(colours.max(), 1))).astype(int) @ [64, 8, 1]).astype(int)
        chance = trust[rows, columns] / np.sqrt(np.bincount(bins)[bins] + 20)
        chosen = np.argpartition(rng.exponential(size=len(rows)) / chance, count)[:count]
        rows, columns = rows[chosen], columns[chosen]
    return 2 * rows + 1, 2 * columns + 1


def _spread(xy: np.ndarray) -> float:
    return max(float(np.median(np.linalg.norm(xy - np.median(xy, axis=0), axis=1))), 1.0)


def _shrink(picture: np.ndarray, size: list[int]) -> np.ndarray:
    """Halvings and one bilinear step: nearly an area average, and several times quicker."""
    while picture.shape[1] >= 1.9 * size[0] and min(picture.shape[:2]) > 1:
        picture = cv2.resize(picture, (picture.shape[1] // 2, picture.shape[0] // 2))
    return cv2.resize(picture, size)
