"""The change of colours that makes a scene's picture most like a photo from the same camera.

Blending is linear in the colours, so each term has a picture of its own, and the photo is a weighted sum
of those: a linear regression, made robust because passers-by are in the photo and not in the scene.
"""

from collections.abc import Iterator
from dataclasses import replace

import cv2
import numpy as np
import torch

from ...kernels.rasterize.inputs import SH_DC, Camera, Splats
from ..photos.thumbnail import Thumbnail
from ..render.drawing import draw
from .terms import Terms, base_colours

S = dict(cells=224, neff=300, tol=3.0, floor=0.03, blur=1.5)
_ROUNDS, _REWEIGHTINGS = 3, 3
_CLIPPED = 0.98
_LEAST_NOISE = 0.01
_LEAST_CELLS = 50


def solve_look(splats: Splats, terms: Terms, photo: Thumbnail, camera: Camera) -> np.ndarray | None:
    """The terms' coefficients; None if the camera sees next to nothing of the scene."""
    scale = min(1.0, S["cells"] / max(camera.width, camera.height))
    size = max(1, round(camera.width * scale)), max(1, round(camera.height * scale))

    def cells(image: np.ndarray) -> np.ndarray:
        """Averaging forgives a pixel of misalignment, which a regression would answer with lost contrast."""
        return cv2.resize(image, size, interpolation=cv2.INTER_AREA)

    alpha = draw(splats, camera).alpha
    counted = (
        cells(((alpha > 0.5) & (True if photo.valid is None else photo.valid)).astype(np.float32)) > 0.99
    )
    if counted.sum() < _LEAST_CELLS:
        return None
    pictures = [cells(picture) for picture in _term_pictures(splats, terms, camera, alpha)]
    design = np.dstack(pictures)[..., : len(terms.mean)].astype(np.float64)
    target = cells(photo.unit_rgb())

    coefficients, weights = terms.mean, np.repeat(counted[..., None], 3, axis=2).astype(np.float64)
    noise = float(target[counted].std())
    for _ in range(_ROUNDS):  # colours stop at zero, which is not linear: draw again, and solve for the rest
        unexplained = cells(draw(terms.applied(splats, coefficients), camera).rgb) - design @ coefficients
        for _ in range(_REWEIGHTINGS):
            coefficients = _posterior_mean(design, target - unexplained, weights, noise, terms)
            weights, noise = _reweigh(unexplained + design @ coefficients, target, counted)
    return coefficients


def _term_pictures(splats: Splats, terms: Terms, camera: Camera, alpha: np.ndarray) -> Iterator[np.ndarray]:
    """[h, w, 3] pictures, of three rows of the coefficients each."""
    for region in terms.regions.T[..., None]:
        sh_dc, sh_rest = (region * base_colours(splats) - 0.5) / SH_DC, region[..., None] * splats.sh_rest
        yield draw(replace(splats, sh_dc=sh_dc, sh_rest=sh_rest), camera).rgb
    for values in terms.offsets.split(3, dim=1):
        values = torch.nn.functional.pad(values, (0, 3 - values.shape[1]))
        lowest = values.amin(dim=0)  # the rasterizer draws no negative colours
        painted = replace(splats, sh_dc=(values - lowest - 0.5) / SH_DC, sh_rest=splats.sh_rest[:, :0])
        yield draw(painted, camera).rgb + alpha[..., None] * lowest.cpu().numpy()


def _posterior_mean(
    design: np.ndarray, target: np.ndarray, weights: np.ndarray, noise: float, terms: Terms
) -> np.ndarray:
    """[T, 3], from a design of [h, w, T], and a target and weights of [h, w, 3]."""
    count = design.shape[2]
    rows, misfit = design.reshape(-1, count), (target - design @ terms.mean).reshape(-1, 3)
    weights = weights.reshape(-1, 3) * S["neff"] / (len(rows) * max(noise, _LEAST_NOISE) ** 2)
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
    patches = (cv2.GaussianBlur(errors, (0, 0), S["blur"]) ** 2).mean(axis=2)
    usual = max(np.median(patches[counted]), S["floor"] ** 2)
    trust = counted / (1 + patches / (S["tol"] ** 2 * usual)) ** 2
    noise = np.sqrt(np.average((errors**2).mean(axis=2), weights=trust))
    return informative * trust[..., None], float(noise)
