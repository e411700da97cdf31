"""Bilateral grids solved jointly from the surfaces that the photos share.

Photos that already agree count as one camera, and every other photo as its own. A photo's correction is:

1. its camera's response, and the inverse of the reference's;
2. its residual field;
3. shrinkage, by as much as the viewpoint could have changed its colours;
4. a toe and a shoulder, for blacks that those would lift and highlights that they would clip.

A grid is fitted to that, and checked at the photo's matches. It needs no poses, and takes the network's
prediction as its prior if there is one. N counts the photos.
"""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from ..colour import icc_conversion
from ..io.image import Thumbnail
from ..runtime import Workers
from ..sfm.matching import Pair, Tracks
from ..sfm.retrieval import component_labels
from .bilateral_grid import (
    ColourMapping,
    GridConfig,
    GridFit,
    PixelSample,
    grey_colours,
    identity_grid,
    is_in_colour,
    slice_samples,
)
from .correspondences import Overlap, OverlapConfig, find_overlaps, viewpoint_change
from .guess import GuessConfig, gain_of, guess_as_overlap, matching_average, prior_share, temper_guess
from .highlights import HighlightConfig, Shoulder, Toe, keep_shadows, lift_highlights
from .network import UncertainGrids
from .residual_field import ResidualFieldConfig, fit_residual_field
from .response import BRIGHTNESS, GLOBAL_COUNT, CameraResponse
from .shrinkage import Shrinkage, ShrinkageConfig, pair_variances
from .sky import NO_SKY
from .solver import SolverConfig, discount_crushed_samples, solve_responses
from .steadiness import Steadiness, SteadinessConfig, find_steady_overlaps
from .verification import VerificationConfig, Witnesses

_UNMIRRORED = {2: 1, 4: 3, 5: 8, 7: 6}  # EXIF's mirrored orientations, once left and right are swapped


@dataclass(frozen=True)
class MatchConfig:
    """The method's stages."""

    overlaps: OverlapConfig = field(default_factory=OverlapConfig)
    steadiness: SteadinessConfig = field(default_factory=SteadinessConfig)
    guess: GuessConfig = field(default_factory=GuessConfig)
    solver: SolverConfig = field(default_factory=SolverConfig)
    residual_field: ResidualFieldConfig = field(default_factory=ResidualFieldConfig)
    shrinkage: ShrinkageConfig = field(default_factory=ShrinkageConfig)
    highlights: HighlightConfig = field(default_factory=HighlightConfig)
    grid: GridConfig = field(default_factory=GridConfig)
    verification: VerificationConfig = field(default_factory=VerificationConfig)


@dataclass(frozen=True)
class MatchSolution:
    """The grids, and what they rest on."""

    grids: np.ndarray  # [N, 12, D, H, W] float32, photo to reference
    guessed: np.ndarray  # [N] bool: no chain of overlaps joins the photo to the reference
    kept: np.ndarray  # [N] bool: the photo agrees with the reference as it is
    held_back: np.ndarray  # [N] bool: its correction failed the check, so it got a simpler one or none
    stops: np.ndarray  # [N, 2, 3], as `Witnesses.stops` measures them; NaN for a guessed or lone photo
    pairs: dict[Pair, float]  # the extent of each overlap
    joined: list[Pair]  # photos that agree as they are, whether or not they overlap


def match_grids(
    thumbnails: Sequence[Thumbnail],
    reference: int,
    *,
    tracks: Tracks | None,
    workers: Workers,
    seed: int,
    predicted: UncertainGrids | None = None,
    skies: Sequence[np.ndarray] | None = None,
    steadiness: Steadiness | None = None,
    stated_stops: Sequence[float | None] = (),
    config: MatchConfig = MatchConfig(),
) -> MatchSolution:
    """Find what the photos share, and solve for the grids that take them to the reference's colours.

    Args:
        predicted: The network's grids.
        skies: As `find_skies` maps them.
        steadiness: Which photos agree as they are. By default the overlaps tell.
        stated_stops: Each photo's exposure by its tags, which helps them to, and may confirm a guess.
    """
    skies = skies or [NO_SKY] * len(thumbnails)
    joined = steadiness.chain if steadiness else []
    overlaps = _find_unmirrored_overlaps(
        thumbnails, skies, joined, reference, tracks, workers, seed, config.overlaps
    )
    count, pairs = len(thumbnails), {overlap.pair: overlap.extent for overlap in overlaps}
    stated_stops = stated_stops or [None] * count
    steadiness = steadiness or find_steady_overlaps(overlaps, stated_stops, config.steadiness)
    pixels = [PixelSample.of(photo, config.grid, sky) for photo, sky in zip(thumbnails, skies, strict=True)]
    cameras, groups = steadiness.cameras, component_labels(count, [*pairs, *steadiness.chain])
    kept, guessed = cameras == cameras[reference], groups != groups[reference]
    moved = viewpoint_change(overlaps[:: len(overlaps) // 64 + 1])

    guesser = _Guesser(thumbnails, pixels, reference, predicted, stated_stops, config.guess)
    share = prior_share(moved, count, config.guess)
    linked = np.flatnonzero(~kept & ~guessed).tolist() if predicted else []
    guesses = list(workers.map(lambda photo: guesser.beside_matches(photo, share), linked))
    varying = float(np.mean((np.bincount(groups)[groups] > 1) & ~steadiness.steady))
    changing = [first for first, second in pairs if cameras[first] != cameras[second]]
    for photo in np.flatnonzero(guessed).tolist():
        guess, is_change = guesser.alone(photo, varying)
        guesses.append(guess)
        if is_change:
            changing.append(photo)
    untouched = kept | ~np.isin(groups, groups[changing])

    stated = np.array(stated_stops, float)
    other_exposure = abs(stated - stated[reference]) > config.steadiness.same_stops  # False without tags
    corrections = _Corrections(
        overlaps, guesses, guessed, other_exposure, cameras, reference, pixels, moved, workers, config
    )
    identity, shares = identity_grid(config.grid), steadiness.shares(reference, moved, config.steadiness)

    def full_grid(photo: int) -> np.ndarray:
        if untouched[photo]:
            return identity
        return identity + shares[photo] * (corrections.full(photo) - identity)

    grids = np.stack(list(workers.map(full_grid, range(count))))
    seen_from = _overlaps_by_photo(overlaps, np.array([is_in_colour(own.rgb) for own in pixels]))

    def checked(photo: int) -> tuple[np.ndarray, bool, np.ndarray]:
        grid = grids[photo]
        if not seen_from[photo]:
            return grid, False, np.full((2, 3), np.nan)
        witnesses = Witnesses.of(seen_from[photo], grids, reference, config.verification)
        if failed := witnesses.is_harmed_by(grid, config.verification):
            grid = corrections.simple(photo)
            grid = identity if witnesses.is_harmed_by(grid, config.verification) else grid
        return grid, failed, witnesses.stops(grid)

    final, held_back, stops = map(np.array, zip(*workers.map(checked, range(count)), strict=True))
    stops[guessed] = np.nan
    return MatchSolution(final, guessed, kept, held_back, stops, pairs, steadiness.chain)


def measure_grids(
    thumbnails: Sequence[Thumbnail],
    reference: int,
    grids: np.ndarray,
    workers: Workers,
    seed: int,
    config: MatchConfig = MatchConfig(),
) -> np.ndarray:
    """Find matches only to measure `grids` that were made without any, as in `MatchSolution.stops`."""
    count = len(thumbnails)
    overlaps = _find_unmirrored_overlaps(
        thumbnails, [NO_SKY] * count, [], reference, None, workers, seed, config.overlaps
    )
    groups = component_labels(count, [overlap.pair for overlap in overlaps])
    stops = np.full((count, 2, 3), np.nan)
    for photo, own in enumerate(_overlaps_by_photo(overlaps, np.ones(count, bool))):
        if own and groups[photo] == groups[reference]:
            stops[photo] = Witnesses.of(own, grids, reference, config.verification).stops(grids[photo])
    return stops


@dataclass(frozen=True)
class _Guesser:
    """Makes each photo's prior: an overlap with its guessed self."""

    thumbnails: Sequence[Thumbnail]
    pixels: Sequence[PixelSample]
    reference: int
    predicted: UncertainGrids | None
    stated_stops: Sequence[float | None]
    config: GuessConfig

    def beside_matches(self, photo: int, share: float) -> Overlap:
        """Take the network's prediction as it is, for a photo that matches link to the reference."""
        assert self.predicted
        own, error = self.pixels[photo], self.predicted.mean_errors[photo]
        colours = slice_samples(self.predicted.grids[photo], own.rgb, own.xy)
        return guess_as_overlap((photo, self.reference), own, colours, error, share, self.config)

    def alone(self, photo: int, varying: float) -> tuple[Overlap, bool]:
        """Temper the guess for a photo that nothing links, and tell whether it still asks for a change.

        `varying` is the share of all photos whose matches show that their camera or light changed.
        """
        own, target, pair = self.pixels[photo], self.pixels[self.reference].rgb, (photo, self.reference)
        profile, wanted_profile = (self.thumbnails[each].icc_profile for each in pair)
        stops, wanted_stops = (self.stated_stops[each] for each in pair)
        rgb = icc_conversion(profile, wanted_profile)(own.rgb)
        if self.predicted:
            colours, expected = slice_samples(self.predicted.grids[photo], own.rgb, own.xy), varying
        else:
            colours, expected = matching_average(rgb, target), 0
        stated = None if stops is None or wanted_stops is None else wanted_stops - stops
        tempered = temper_guess(rgb, colours, target, expected, stated, self.config)
        colours = rgb if tempered is None else tempered
        guess = guess_as_overlap(pair, own, colours, self.config.lone_error, 1, self.config)
        return guess, tempered is not None or profile != wanted_profile


class _Corrections:
    """The cameras' responses, solved; and from them each photo's grid.

    Args:
        guessed: [N] bool, photos that only their guess links to the reference.
        other_exposure: [N] bool, those whose tags state another exposure than the reference's.
        cameras: [N], numbered from 0. Photos that agree as they are have the same one.
        moved: How surely the viewpoint changes, in 0..1.
    """

    def __init__(
        self,
        overlaps: Sequence[Overlap],
        guesses: Sequence[Overlap],
        guessed: np.ndarray,
        other_exposure: np.ndarray,
        cameras: np.ndarray,
        reference: int,
        pixels: Sequence[PixelSample],
        moved: float,
        workers: Workers,
        config: MatchConfig,
    ) -> None:
        def between_cameras(listed: Sequence[Overlap]) -> list[Overlap]:
            renumbered = (replace(each, pair=tuple(cameras[list(each.pair)].tolist())) for each in listed)
            return [each for each in renumbered if each.pair[0] != each.pair[1]]

        self._cameras, self._reference, self._pixels, self._config = (
            cameras,
            int(cameras[reference]),
            pixels,
            config,
        )
        self._target = pixels[reference]
        self._in_colour = np.bincount(cameras, [is_in_colour(own.rgb) for own in pixels]) > 0
        anchors = np.arange(len(self._in_colour)) == self._reference
        overlaps = discount_crushed_samples(between_cameras(overlaps), anchors, config.solver)
        self._seen_from = _overlaps_by_photo(overlaps, self._in_colour)
        gains = defaultdict(list)
        for guess in between_cameras([each for each in guesses if guessed[each.pair[0]]]):
            gains[guess.pair[0]].append(gain_of(guess))
        self._parameters = solve_responses(
            [*overlaps, *between_cameras(guesses)],
            anchors,
            self._in_colour,
            moved,
            workers,
            config.solver,
            {camera: np.mean(own, axis=0) for camera, own in gains.items()},
        )
        fields = self._parameters[~anchors, BRIGHTNESS]
        self._unevenness = float(np.median(np.sqrt((fields**2).mean(axis=1)))) if len(fields) else 0
        typical = [pixels[photo] for photo in np.unique(cameras, return_index=True)[1]]
        self._shrinkage = Shrinkage.of(
            [(own.rgb, self._solved(camera, own.rgb, own.xy)) for camera, own in enumerate(typical)],
            pair_variances(overlaps, self._solved, config.shrinkage),
            anchors | (np.bincount(cameras, guessed) > 0),
            np.bincount(cameras, other_exposure) > 0,
            config.shrinkage,
        )

    def full(self, photo: int) -> np.ndarray:
        """Fit a grid to the photo's response and its residual field."""
        camera, config = self._cameras[photo], self._config
        if not (own := self._seen_from[camera]):
            return self._fit(photo, lambda rgb, xy: self._solved(camera, rgb, xy))
        residual = fit_residual_field(
            own,
            self._pixels[photo],
            self._reference,
            self._unevenness,
            self._solved,
            config.solver.noise,
            config.residual_field,
        )

        def mapping(rgb: np.ndarray, xy: np.ndarray) -> np.ndarray:
            return self._shrinkage(camera, rgb, residual(self._solved(camera, rgb, xy), xy))

        toe = Toe.of(mapping, self._pixels[photo], self._target, residual.other_light, config.highlights)
        return self._fit(photo, lambda rgb, xy: toe(mapping(rgb, xy)))

    def simple(self, photo: int) -> np.ndarray:
        """Fit a grid to the photo's response without its fields: the same change all over the frame."""
        return self._fit(photo, lambda rgb, xy: self._solved(self._cameras[photo], rgb, xy, GLOBAL_COUNT))

    def _solved(
        self, cameras: int | np.ndarray, rgb: np.ndarray, xy: np.ndarray, count: int | None = None
    ) -> np.ndarray:
        """Map the colours of a camera, or of an array of them, to the reference's."""
        own = CameraResponse.from_parameters(self._parameters[cameras, :count], xy)
        reference = CameraResponse.from_parameters(self._parameters[self._reference, :GLOBAL_COUNT], xy)
        return lift_highlights(rgb, own.to_photo(reference, rgb), self._config.highlights)

    def _fit(self, photo: int, mapping: ColourMapping) -> np.ndarray:
        camera, own, config = self._cameras[photo], self._pixels[photo], self._config
        shared = [each for each in self._seen_from[camera] if each.pair[1] == self._reference]
        shoulder, fit = Shoulder.of(mapping, own, shared, config.highlights), GridFit.of(own.rgb, config.grid)
        mapped = keep_shadows(fit.colours, mapping(fit.colours, fit.positions), config.highlights)
        mapped = mapped if self._in_colour[camera] else grey_colours(mapped)
        return shoulder.fit_grid(fit, mapped, own, config.highlights)


def _find_unmirrored_overlaps(
    thumbnails: Sequence[Thumbnail],
    skies: Sequence[np.ndarray],
    joined: Sequence[Pair],
    reference: int,
    tracks: Tracks | None,
    workers: Workers,
    seed: int,
    config: OverlapConfig,
) -> list[Overlap]:
    """Find overlaps among photos of which some are stored in mirror image, where keypoints do not match."""
    mirrored = np.array([thumbnail.orientation in _UNMIRRORED for thumbnail in thumbnails])
    flips = np.outer(mirrored, [1, 0]).astype(np.float32)
    thumbnails = [_flip(photo) if flip else photo for photo, flip in zip(thumbnails, mirrored, strict=True)]
    skies = [sky[:, ::-1].copy() if flip else sky for sky, flip in zip(skies, mirrored, strict=True)]
    if tracks is not None:
        tracks = replace(tracks, xy=abs(flips[tracks.photo] - tracks.xy))
    overlaps = find_overlaps(thumbnails, reference, tracks, workers, seed, config, skies, joined)
    return [replace(each, xy=abs(flips[list(each.pair), :, None] - each.xy)) for each in overlaps]


def _overlaps_by_photo(overlaps: Sequence[Overlap], in_colour: np.ndarray) -> list[list[Overlap]]:
    """List what each photo may learn from, with itself first. A grey photo cannot teach a colour one."""
    listed: list[list[Overlap]] = [[] for _ in in_colour]
    for overlap in overlaps:
        for photo, other in (overlap.pair, overlap.pair[::-1]):
            if in_colour[other] or not in_colour[photo]:
                listed[photo].append(overlap.seen_from(photo))
    return listed


def _flip(thumbnail: Thumbnail) -> Thumbnail:
    valid = None if thumbnail.valid is None else thumbnail.valid[:, ::-1].copy()
    return replace(
        thumbnail,
        rgb=thumbnail.rgb[:, ::-1].copy(),
        valid=valid,
        orientation=_UNMIRRORED[thumbnail.orientation],
    )
