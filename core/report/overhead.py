"""A scene as a map: its Gaussians and cameras, seen from above."""

from collections.abc import Sequence
from dataclasses import dataclass

import cv2
import numpy as np

from ...kernels.rasterize.inputs import Camera, Splats
from ..scene.colours import colour_bytes
from ..scene.layout import poses_of
from .pictures import Picture, embed

WIDTH, HEIGHT = 1000, 600
_PAPER = (28, 31, 36)
_MARGIN = 40
_FURTHEST = 4  # times the Gaussians' median distance from the cameras' middle; beyond lies backdrop
_DETAIL = 1.5  # pixels of the picture per unit of the map


@dataclass(frozen=True)
class Overhead:
    ground: Picture
    xy: np.ndarray  # [V, 2] of the cameras
    degrees: np.ndarray  # [V] where each looks, clockwise from the map's top
    reach: np.ndarray  # [V] 1 for a level camera, 0 for one that looks straight down


def draw_overhead(splats: Splats, cameras: Sequence[Camera], up: np.ndarray | None) -> Overhead:
    rotations, centres = poses_of(cameras)
    forwards = rotations[:, 2]
    axes = _axes(-rotations[:, 1].mean(axis=0) if up is None else up, forwards.mean(axis=0))
    points, colours = _solid_points(splats, centres.mean(axis=0))
    points, centres, forwards = points @ axes.T, centres @ axes.T, forwards @ axes.T

    bounds = [*centres[:, :2], *(np.percentile(points[:, :2], (3, 97), axis=0) if len(points) else ())]
    low, high = np.min(bounds, axis=0), np.max(bounds, axis=0)
    scale = ((np.array([WIDTH, HEIGHT]) - 2 * _MARGIN) / np.maximum(high - low, 1e-9)).min()

    def on_map(xyz: np.ndarray) -> np.ndarray:
        return (xyz[:, :2] - (low + high) / 2) * scale + (WIDTH / 2, HEIGHT / 2)

    (ground,) = embed([_scatter(on_map(points), points[:, 2], colours)], 200_000)
    degrees = np.degrees(np.arctan2(forwards[:, 0], -forwards[:, 1]))
    return Overhead(ground, on_map(centres).round(1), degrees.round(), np.hypot(*forwards[:, :2].T).round(2))


def _axes(up: np.ndarray, gaze: np.ndarray) -> np.ndarray:
    """[3, 3]: the map's right, its bottom, and depth. The cameras look towards its top, on the whole."""
    down = -up / np.linalg.norm(up) if np.linalg.norm(up) > 1e-6 else np.array([0.0, 1, 0])
    right = max((np.cross(down, way) for way in (gaze, *1e-3 * np.eye(3))), key=lambda way: way @ way)
    right /= np.linalg.norm(right)
    return np.array([right, np.cross(down, right), down])


def _solid_points(splats: Splats, middle: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """[P, 3] positions and [P, 3] uint8 colours."""
    means = splats.means.numpy()
    distances = np.linalg.norm(means - middle, axis=1)
    opacities = splats.opacity_logits.numpy()
    kept = (distances <= _FURTHEST * np.median(distances)) & (opacities >= min(np.median(opacities), -1))
    return means[kept], colour_bytes(splats)[kept]


def _scatter(xy: np.ndarray, depth: np.ndarray, colours: np.ndarray) -> np.ndarray:
    """The highest point of each place shows. Dots are larger where a scene has few."""
    width, height = round(WIDTH * _DETAIL), round(HEIGHT * _DETAIL)
    radius = int(np.clip(round(400 / max(len(xy), 1) ** 0.5), 1, 3))
    order = np.argsort(-depth)
    offsets = np.argwhere(cv2.getStructuringElement(cv2.MORPH_ELLIPSE, (2 * radius + 1,) * 2)) - radius
    x, y = np.moveaxis((xy[order] * _DETAIL).astype(np.int32)[:, None] + offsets, 2, 0)
    inside = (x >= 0) & (x < width) & (y >= 0) & (y < height)
    top = np.full((height, width), -1)
    np.maximum.at(top, (y[inside], x[inside]), np.nonzero(inside)[0])
    return np.vstack([colours[order], np.array(_PAPER, np.uint8)])[top]
