"""The network's prediction of the grids, and how sure it is.

`predict_photo_grids` is the `network` method: it runs CHROMA (Shin et al. 2025,
https://arxiv.org/abs/2507.15748) on photos as they are stored, whatever their orientation, profile and mask.

N counts the photos. An error is the expected difference from the right colour: a mean over channels, in 0..1.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import cv2
import numpy as np

from ...kernels.slicing.arrays import apply_grid
from ..colour import icc_conversion
from ..io.image import Thumbnail, shrink_mask
from ..io.metadata import stored_planes, upright_planes
from ..models.chroma.config import CONFIDENCE_BETA
from ..models.chroma.weights import ChromaWeights
from ..runtime import Workers
from ..sfm.matching import Pair
from .bilateral_grid import (
    GridConfig,
    PixelSample,
    fit_grid,
    grey_colours,
    grid_mapping,
    identity_grid,
    is_in_colour,
)
from .guess import GuessConfig
from .shrinkage import graph_laplacian


@dataclass(frozen=True)
class ConfidenceConfig:
    """How much of the network's error is left once matches have corrected it."""

    match_error: float = 0.0007  # of two photos that overlap wholly
    shared_variance: float = 0.02  # as a share of the network's: clipping and gloss mislead the matches too
    unforeseen_error: float = GuessConfig.unforeseen_error


@dataclass(frozen=True)
class UncertainGrids:
    """Grids, with their expected errors."""

    grids: np.ndarray  # [N, 12, D, H, W] float32, photo to reference
    errors: np.ndarray  # [N, 1, d, h, w] float32, a grid for each photo; zero for the reference
    mean_errors: np.ndarray  # [N] over each photo's pixels

    def confidence(self) -> np.ndarray:
        """Map the errors to grids [N, 1, d, h, w] in 0..1, where 1 is certain."""
        return 1 / (1 + self.errors / CONFIDENCE_BETA)

    def confidence_with_matches(
        self,
        extents: Mapping[Pair, float],
        known: np.ndarray,
        guessed: np.ndarray,
        config: ConfidenceConfig = ConfidenceConfig(),
    ) -> np.ndarray:
        """Rate the grids that the solver makes of these, by adding the precisions of both.

        Args:
            extents: Of each overlap.
            known: [N] bool, photos that have the reference's colours already.
            guessed: [N] bool, photos that no chain of overlaps links to those.
        """
        predicted = self.mean_errors**2 + config.unforeseen_error**2
        resistance = effective_resistance(extents, known | guessed)
        matched = config.match_error**2 * resistance + config.shared_variance * predicted
        left = np.select([known, guessed], [0, 1], np.sqrt(matched / (matched + predicted)))
        return 1 / (1 + left.astype(np.float32).reshape(-1, 1, 1, 1, 1) * self.errors / CONFIDENCE_BETA)


def predict_photo_grids(
    thumbnails: Sequence[Thumbnail],
    reference: int,
    weights: ChromaWeights,
    *,
    workers: Workers,
    device: str = "cpu",
    columns: int = GridConfig.columns,
    relay: bool = False,
) -> UncertainGrids:
    """Run the network, and refit each photo's prediction as a grid of `columns` vertices a side.

    With `relay`, further passes refine each prediction and pass it on to far photos, as no matches follow.
    """
    grid, profile = GridConfig(columns=columns), thumbnails[reference].icc_profile
    conversions = {icc: icc_conversion(icc, profile) for icc in {photo.icc_profile for photo in thumbnails}}

    def as_input(photo: Thumbnail) -> np.ndarray:
        planes = _square_input(photo, weights.config.side).transpose(2, 0, 1)
        converted = conversions[photo.icc_profile](planes.reshape(3, -1)).reshape(planes.shape)
        return upright_planes(converted, photo.orientation)

    inputs = np.stack(list(workers.map(as_input, thumbnails)))
    others = np.arange(len(inputs)) != reference
    network = weights.load(device)
    prediction = network.predict(inputs[others], inputs[reference], workers=workers)
    if relay:
        from ..models.chroma.relay import relay_prediction  # these load torch
        from .second_pass import add_second_pass

        prediction = add_second_pass(network, inputs[others], inputs[reference], prediction, workers=workers)
        prediction = relay_prediction(network, inputs[others], prediction, workers=workers)

    def refit(index: int) -> tuple[np.ndarray, np.ndarray, float]:
        if index == reference:
            return identity_grid(grid), np.zeros(prediction.confidence.shape[1:], np.float32), 0
        photo, row = thumbnails[index], index - (index > reference)
        predicted = grid_mapping(stored_planes(prediction.grids[row], photo.orientation))
        palette = PixelSample.of(photo, grid).rgb

        def mapping(rgb: np.ndarray, xy: np.ndarray) -> np.ndarray:
            mapped = predicted(conversions[photo.icc_profile](rgb), xy)
            return mapped if is_in_colour(palette) else grey_colours(mapped)

        errors = CONFIDENCE_BETA / prediction.confidence[row]
        mean_error = float(apply_grid(errors, inputs[index].transpose(1, 2, 0)).mean())
        return fit_grid(mapping, palette, grid), stored_planes(errors, photo.orientation), mean_error

    return UncertainGrids(*map(np.array, zip(*workers.map(refit, range(len(thumbnails))), strict=True)))


def _square_input(photo: Thumbnail, side: int) -> np.ndarray:
    """Resize to [side, side, 3] float32. Masked pixels take random valid colours, which match nothing."""
    rgb = cv2.resize(photo.unit_rgb(), (side, side), interpolation=cv2.INTER_AREA)
    if photo.valid is not None and photo.valid.any():
        masked = ~shrink_mask(photo.valid, (side, side), min_valid=1)
        colours = photo.unit_rgb()[photo.valid] if masked.all() else rgb[~masked]
        rgb[masked] = colours[np.random.default_rng(0).integers(len(colours), size=masked.sum())]
    return rgb


def effective_resistance(extents: Mapping[Pair, float], is_anchor: np.ndarray) -> np.ndarray:
    """Compute each photo's resistance [N] to the anchors, where an overlap conducts by its extent.

    That is the variance of a correction that is passed on by matches, if a whole overlap's is 1.
    """
    laplacian = graph_laplacian({pair: 1 / max(each, 1e-6) for pair, each in extents.items()}, len(is_anchor))
    resistance = np.zeros(len(is_anchor))
    resistance[~is_anchor] = np.linalg.inv(laplacian[np.ix_(~is_anchor, ~is_anchor)]).diagonal()
    return resistance
