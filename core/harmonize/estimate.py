"""From photos to one bilateral grid each, which gives it the colours of a reference photo.

Every command that harmonizes goes through these stages:

    photos = read_photos(entries, reference, ...)       thumbnails
    photos = choose_reference(photos, workers)          unless the user named one
    result = harmonize(photos, weights, ...)            grids

The grids are predicted by the network of CHROMA (Shin et al. 2025, https://arxiv.org/abs/2507.15748), solved
from the surfaces that the photos share, or by default solved with the prediction as the prior.
N counts the photos.
"""

from collections.abc import Container, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from ...kernels.slicing.arrays import apply_grid
from ..errors import InputError, first_few
from ..io.exposure import Exposure, ExposureTags
from ..models.chroma.weights import ChromaWeights
from ..runtime import Workers
from ..sfm.matching import Tracks
from .bilateral_grid import GridConfig, PixelSample, grey_grids, identity_grid, is_in_colour
from .grid_store import GridPhoto, GridReference, GridStore
from .guess import temper_grid
from .highlights import roll_off
from .match import MatchSolution, match_grids
from .network import predict_photo_grids
from .photo_set import PhotoSet
from .reference import rank_references
from .sky import find_skies
from .steadiness import Steadiness

ALL_KEPT = "the photos agree in colour, so none was recoloured"
_LEAST_PIXELS = 100  # of a reference's thumbnail, to tell its colours


@dataclass(frozen=True)
class Harmonization:
    """The correction of each of `photos`."""

    photos: PhotoSet
    grids: np.ndarray  # [N, 12, D, H, W] float32, photo to reference
    confidence: np.ndarray | None  # [N, 1, d, h, w] float32 grids in 0..1; None without the network
    solution: MatchSolution | None = None  # None if no matches were sought
    used_tracks: bool = False  # whether a COLMAP model gave matches

    @property
    def guessed(self) -> np.ndarray:
        """[N] bool: matches were sought, and no chain of them leads to the reference."""
        return self.solution.guessed if self.solution else np.zeros(len(self.grids), bool)

    @property
    def held_back(self) -> np.ndarray:
        """[N] bool: a full correction made it agree less with the rest."""
        return self.solution.held_back if self.solution else np.zeros(len(self.grids), bool)

    @property
    def notes(self) -> list[str]:
        """What the user should know about photos that were corrected less than they might expect."""
        if self.solution is None:
            return []
        names, notes = np.array(self.photos.names, object), []
        kept, held_back = self.solution.kept, self.held_back
        recoloured = (self.grids != identity_grid(GridConfig())).any(axis=(1, 2, 3, 4))
        if kept.sum() > 1 and not recoloured.any():
            notes.append(ALL_KEPT)
        elif kept.sum() > 1 and recoloured.mean() < 0.5:
            few = first_few(list(names[recoloured]))
            notes.append(f"most photos agree in colour, so only these were recoloured: {few}")
        if held_back.any():
            cause = "a full correction made these agree less with the rest, so they got a simpler one or none"
            notes.append(f"{cause}: {first_few(list(names[held_back]))}")
        return notes

    @property
    def guessed_names(self) -> list[str]:
        return [name for name, guessed in zip(self.photos.names, self.guessed, strict=True) if guessed]

    def confidence_by_name(self) -> dict[str, np.ndarray] | None:
        """Return each photo's confidence grid. As for `recolour`, the photos' names must differ."""
        if self.confidence is None:
            return None
        return dict(zip(self.photos.names, self.confidence, strict=True))

    def recolour(self, name: str, rgb: np.ndarray) -> np.ndarray:
        """Correct a copy [h, w, 3] of the named photo, at any size. The reference is returned as it is."""
        index = self.photos.names.index(name)
        return rgb if index == self.photos.reference else apply_grid(self.grids[index], rgb)

    def grey_if_reference_is(self) -> "Harmonization":
        """Make every photo black and white if the reference is, as a scene has only one look."""
        if is_in_colour(PixelSample.of(self.photos.reference_thumbnail).rgb):
            return self
        return replace(self, grids=grey_grids(self.grids))

    def to_store(self, settings: Mapping[str, Any]) -> GridStore:
        """Pack the grids of the collection's own photos for saving. `settings` says how they were made."""
        photos, names = self.photos, self.photos.own_names
        flags = self.guessed.tolist(), self.held_back.tolist()
        records = tuple(
            GridPhoto(name=name, width=width, height=height, guessed=guessed, held_back=held_back)
            for name, (width, height), guessed, held_back in zip(names, photos.sizes, *flags, strict=False)
        )
        reference = GridReference(
            name=photos.reference_entry.name, outside=photos.outside, chosen=photos.ranking is not None
        )
        icc_profile = photos.reference_thumbnail.icc_profile
        return GridStore(self.grids[: len(names)], records, reference, icc_profile, settings)


def choose_reference(photos: PhotoSet, workers: Workers, typical: Container[int] = ()) -> PhotoSet:
    """Rank the photos and make the best one the reference, unless they have one already."""
    if photos.reference is not None:
        return photos
    ranking = rank_references(photos.thumbnails, typical=typical, workers=workers)
    return replace(photos, reference=ranking.best, ranking=ranking)


def harmonize(
    photos: PhotoSet,
    weights: ChromaWeights | None,
    *,
    matching: bool = True,
    tracks: Tracks | None = None,
    steadiness: Steadiness | None = None,
    exposure_tags: Sequence[ExposureTags] = (),
    workers: Workers,
    seed: int,
    device: str,
) -> Harmonization:
    """Estimate the grid that takes each photo to the colours of the reference.

    Args:
        photos: They must have a reference.
        weights: The network's. Without them the grids come from matches alone.
        matching: Whether to solve from matches, with the network's prediction as the prior.
        tracks: A COLMAP model's, numbered like `photos`. They spare the search for keypoints.
        steadiness: Which photos agree as they are, if that is known. Otherwise the matches tell.
        exposure_tags: Each photo's, as evidence of whether the camera changed.
        device: Where the network runs: `cpu` or `cuda`.
    """
    thumbnails, reference = photos.thumbnails, photos.reference
    assert reference is not None
    valid = thumbnails[reference].valid
    if valid is not None and valid.sum() < min(_LEAST_PIXELS, valid.size / 2):
        cause = "is transparent or masked all over, so it has no colours to match; choose another reference"
        raise InputError(f"{photos.reference_entry.path}: {cause}", settings=["ref"])
    if weights and not matching:
        columns = max(weights.config.columns, GridConfig.columns)
        alone = predict_photo_grids(
            thumbnails, reference, weights, workers=workers, device=device, columns=columns, relay=True
        )

        def bounded(index: int) -> np.ndarray:
            grid = temper_grid(alone.grids[index], thumbnails[index], thumbnails[reference])
            return roll_off(grid, PixelSample.of(thumbnails[index]))

        grids = workers.map(bounded, range(len(thumbnails)))
        return Harmonization(photos, np.stack(list(grids)), alone.confidence())
    predicted, skies, confidence = None, None, None
    if weights:
        predicted = predict_photo_grids(thumbnails, reference, weights, workers=workers, device=device)
        skies = find_skies(thumbnails, workers)
    solution = match_grids(
        thumbnails,
        reference,
        tracks=tracks,
        workers=workers,
        seed=seed,
        predicted=predicted,
        skies=skies,
        steadiness=steadiness,
        stated_stops=[exposure.stops if exposure else None for exposure in map(Exposure.of, exposure_tags)],
    )
    if predicted:
        extents = solution.pairs | dict.fromkeys(solution.joined, 1.0)
        confidence = predicted.confidence_with_matches(extents, solution.kept, solution.guessed)
    return Harmonization(photos, solution.grids, confidence, solution, used_tracks=tracks is not None)
