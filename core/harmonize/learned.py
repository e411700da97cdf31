"""The `network` method: photos as they are stored in, and the network's grids for them out."""

from collections.abc import Sequence
from dataclasses import dataclass

import cv2
import numpy as np

from ...kernels.slicing.arrays import apply_grid
from ..colour import LUMA
from ..network.architecture import CONFIDENCE_BETA
from ..network.predicting import predict
from ..network.weights import Weights
from ..photos.orientation import stored_planes, upright_planes
from ..photos.thumbnail import Thumbnail
from ..workers import Workers
from .bake import WIDTH, bake_grid, grid_mapping, identity_grid
from .guess import profile_conversion
from .palette import is_in_colour, palette_of


@dataclass(frozen=True)
class Opinion:
    """An error is the expected difference from the right colour: a mean over channels, in 0..1."""

    grids: np.ndarray  # [N, 12, D, H, W] float32, photo to reference
    errors: np.ndarray  # [N, 1, d, h, w] float32, a grid for each photo; zero for the reference
    typical_errors: np.ndarray  # [N] over each photo's pixels


def network_grids(
    thumbnails: Sequence[Thumbnail],
    reference: int,
    weights: Weights,
    *,
    workers: Workers,
    device: str = "cpu",
    columns: int | None = None,
) -> Opinion:
    """The grids have `columns` vertices each way: by default the more of the network's and `match`'s."""
    architecture = weights.architecture
    columns = columns or max(architecture.columns, WIDTH)
    profile = thumbnails[reference].icc_profile
    conversions = {icc: profile_conversion(icc, profile) for icc in {t.icc_profile for t in thumbnails}}

    def as_input(photo: Thumbnail) -> np.ndarray:
        planes = _reduced(photo, architecture.side).transpose(2, 0, 1)
        converted = conversions[photo.icc_profile](planes.reshape(3, -1)).reshape(planes.shape)
        return upright_planes(converted, photo.orientation)

    pictures = np.stack(list(workers.map(as_input, thumbnails)))
    others = np.arange(len(pictures)) != reference
    prediction = predict(weights, pictures[others], pictures[reference], workers=workers, device=device)

    def finish(index: int) -> tuple[np.ndarray, np.ndarray, float]:
        if index == reference:
            return identity_grid(columns), np.zeros(prediction.confidence.shape[1:], np.float32), 0
        photo, row = thumbnails[index], index - (index > reference)
        predicted = grid_mapping(stored_planes(prediction.grids[row], photo.orientation))
        colours = palette_of(photo)

        def mapping(rgb: np.ndarray, xy: np.ndarray) -> np.ndarray:
            mapped = predicted(conversions[photo.icc_profile](rgb), xy)
            return mapped if is_in_colour(colours) else (LUMA @ mapped)[:, None].repeat(3, axis=1)

        errors = CONFIDENCE_BETA / prediction.confidence[row]
        typical = float(apply_grid(errors, pictures[index].transpose(1, 2, 0)).mean())
        return bake_grid(mapping, colours, columns), stored_planes(errors, photo.orientation), typical

    return Opinion(*map(np.array, zip(*workers.map(finish, range(len(thumbnails))), strict=True)))


def _reduced(photo: Thumbnail, side: int) -> np.ndarray:
    """[side, side, 3] float32. A masked pixel takes a random valid colour, which matches nothing."""
    rgb = cv2.resize(photo.unit_rgb(), (side, side), interpolation=cv2.INTER_AREA)
    if photo.valid is not None and photo.valid.any():
        masked = cv2.resize((~photo.valid).astype(np.float32), (side, side), interpolation=cv2.INTER_AREA) > 0
        spare = photo.unit_rgb()[photo.valid] if masked.all() else rgb[~masked]
        rgb[masked] = spare[np.random.default_rng(0).integers(len(spare), size=masked.sum())]
    return rgb
