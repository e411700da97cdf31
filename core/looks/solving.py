"""The change of colours that makes a scene's picture most like a photo from the same camera.

Blending is linear in the colours, so each term has a picture of its own, and the photo is a weighted sum
of those: a linear regression, made robust because passers-by are in the photo and not in the scene.
"""

import cv2
import numpy as np

from ...kernels.rasterize.inputs import Camera
from ..photos.thumbnail import Thumbnail
from ..render.drawing import draw, draw_values, with_long_side
from .terms import Terms

_CELLS = 48  # along the longer side
_INDEPENDENT_CELLS = 300  # what all of them are worth against the prior, as neighbours err alike
_PATCH_BLUR = 0.5  # cells
_OUTLYING = 5.0  # times the usual error of a patch, at which it keeps a quarter of its weight
_LEAST_USUAL_ERROR = 0.03
_ROUNDS, _REWEIGHTINGS = 3, 3
_CLIPPED = 0.98
_LEAST_NOISE = 0.01
_LEAST_CELLS = 20


def solve_look(terms: Terms, photo: Thumbnail, camera: Camera) -> np.ndarray | None:
    """The terms' coefficients; None if the camera, of any size, sees next to nothing of the scene."""
    grid = with_long_side(camera, min(_CELLS, max(photo.rgb.shape[:2])))

    def cells(image: np.ndarray) -> np.ndarray:
        """Averaging forgives blur and misalignment, which a regression would answer with lost contrast."""
        return cv2.resize(image, (grid.width, grid.height), interpolation=cv2.INTER_AREA)

    start = draw(terms.splats, camera)
    counted = cells(start.alpha) > 0.5
    if photo.valid is not None:
        counted &= cells(photo.valid.astype(np.float32)) > 0.99
    if counted.sum() < _LEAST_CELLS:
        return None
    features = [cells(draw_values(terms.splats, three, camera)) for three in terms.features.split(3, dim=1)]
    design = np.dstack([cells(start.rgb), cells(start.alpha), *features]).astype(np.float64)
    target = cells(photo.unit_rgb())

    coefficients, weights = terms.mean, np.repeat(counted[..., None], 3, axis=2).astype(np.float64)
    noise = float(target[counted].std())
    for _ in range(_ROUNDS):  # colours stop at zero, which is not linear: draw again, and solve for the rest
        unexplained = cells(draw(terms.applied(coefficients), camera).rgb) - design @ coefficients
        for _ in range(_REWEIGHTINGS):
            coefficients = _posterior_mean(design, target - unexplained, weights, noise, terms)
            weights, noise = _reweigh(unexplained + design @ coefficients, target, counted)
    return coefficients


def _posterior_mean(
    design: np.ndarray, target: np.ndarray, weights: np.ndarray, noise: float, terms: Terms
) -> np.ndarray:
    """[T, 3], from a design of [h, w, T], and a target and weights of [h, w, 3]."""
    count = design.shape[2]
    rows, misfit = design.reshape(-1, count), (target - design @ terms.mean).reshape(-1, 3)
    weights = weights.reshape(-1, 3) * _INDEPENDENT_CELLS / (len(rows) * max(noise, _LEAST_NOISE) ** 2)
    information = np.zeros((count, 3, count, 3))
    for channel in range(3):
        weighted = rows * np.sqrt(weights[:, channel, None])
        information[:, channel, :, channel] = weighted.T @ weighted
    system = information.reshape(3 * count, -1) @ terms.covariance + np.eye(3 * count)
    step = terms.covariance @ np.linalg.solve(system, (rows.T @ (weights * misfit)).ravel())
    return terms.mean + step.reshape(count, 3)


def _reweigh(predicted: np.ndarray, target: np.ndarray, counted: np.ndarray) -> tuple[np.ndarray, float]:
    """[h, w, 3] weights and the noise. A passer-by is a patch of wrong colour; detail that differs is not."""
    informative = counted[..., None] & ~((target > _CLIPPED) & (predicted > target))
    errors = np.where(informative, predicted - target, 0)
    patches = (cv2.GaussianBlur(errors, (0, 0), _PATCH_BLUR) ** 2).mean(axis=2)
    usual = max(np.median(patches[counted]), _LEAST_USUAL_ERROR**2)
    trust = counted / (1 + patches / (_OUTLYING**2 * usual)) ** 2
    noise = np.sqrt(np.average((errors**2).mean(axis=2), weights=trust))
    return informative * trust[..., None], float(noise)
