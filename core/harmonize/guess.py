"""What a photo's colours should be, judged without matches: the solver's prior.

A guess is the network's prediction, or else the gain that gives a photo the reference's average colour. It
enters the normal equations as one more overlap, between the photo and its guessed self under the reference's
camera. Matches outweigh it nearby, while it holds the far end of a chain, and all that no chain reaches.

Triples are logarithms of linear light along brightness, warmth and greenness. S counts samples.
"""

from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike

from ..colour import icc_conversion, linear_to_srgb, srgb_to_linear
from ..io.image import Thumbnail
from .bilateral_grid import GridConfig, PixelSample, fit_grid, identity_grid, is_in_colour, slice_samples
from .correspondences import Overlap
from .response import OPPONENTS


@dataclass(frozen=True)
class GuessConfig:
    """How much a guess weighs, and how far it may go alone."""

    samples: int = 96  # S
    weight: float = 0.15  # against the slightest overlap
    independent_photos: int = 32  # the network's errors are alike, so more photos weigh only as much as these
    least_share: float = 0.02  # of the weight, that is left where matches are exact
    lone_error: float = 0.1  # of a guess for a photo that no chain links, in 0..1: any match overrules it
    unforeseen_error: float = 0.02  # real light differs in ways that the network's confidence never learned
    usual_difference: tuple[float, ...] = (0.5, 0.35, 0.2)  # between well-taken photos of different things
    network_difference: tuple[float, ...] = (0.1, 0.05, 0.03)  # what the network mistakes of that
    detail_deviations: float = 0.5  # how far a detail's average may lie from the whole's
    least_confirmed: float = 0.05  # in log brightness: tags are rounded, and so prove no less
    # How many times plainer than the other a photo is: the most that the network knows, and far beyond that.
    plain_ratios: tuple[float, float] = (4, 8)
    max_change: tuple[float, ...] = (2.5, 0.7, 0.4)


def matching_average(rgb: np.ndarray, reference: np.ndarray) -> np.ndarray:
    """Give colours [3, S] the exposure and white balance of the `reference` colours' average."""
    difference = _average(reference) - _average(rgb)
    difference[1:] *= is_in_colour(rgb) and is_in_colour(reference)
    return linear_to_srgb(np.exp(OPPONENTS @ difference).astype(np.float32)[:, None] * srgb_to_linear(rgb))


def _trusted_share(
    rgb: np.ndarray, guessed: np.ndarray, reference: np.ndarray, usual: ArrayLike, config: GuessConfig
) -> float:
    """Say how much of the change from colours [3, S] to the `guessed` ones their content cannot explain.

    Photos differ by what they show as much as by how they were taken: by the `usual` triple, and by more if
    one is a detail of the other. By the law of total variance, a detail's average strays by as much variance
    as the detail lacks; and the plainer it is, the less it tells of its camera. The change is shrunk by
    the non-negative garrote (Breiman 1995), and then bounded.
    """
    change = abs(_average(guessed) - _average(rgb)) + 1e-9
    lacking, plainness = _compare_spreads(rgb, reference)
    explained = np.square(usual) + config.detail_deviations**2 * lacking * plainness
    return float(min(max(1 - (explained / change**2).min(), 0), (config.max_change / change).min()))


def temper_guess(
    rgb: np.ndarray,
    guessed: np.ndarray,
    reference: np.ndarray,
    expected: float,
    stated_stops: float | None,
    config: GuessConfig,
) -> np.ndarray | None:
    """Go from colours [3, S] towards the `guessed` ones as far as there is evidence. None if there is none.

    Args:
        expected: In 0..1, how far the rest of the collection makes a change likely, and the guess credible.
        stated_stops: How much more the reference was exposed, by the tags. The light may have changed too, so
            they only confirm a guess; and a change of brightness beyond theirs is not expected.
    """
    start, credit = rgb, np.full(3, expected)
    if stated_stops is not None:
        confirmed = np.median([0, stated_stops * np.log(2), (_average(guessed) - _average(rgb))[0]])
        credit[0] = 0
        if abs(confirmed) > config.least_confirmed:
            start = linear_to_srgb(np.float32(np.exp(confirmed)) * srgb_to_linear(rgb))
    usual = np.power(config.network_difference, credit) * np.power(config.usual_difference, 1 - credit)
    if not (share := _trusted_share(start, guessed, reference, usual, config)):
        return None if start is rgb else start
    before, after = (np.log(srgb_to_linear(each.clip(0, 1)) + 1e-4) for each in (start, guessed))
    return linear_to_srgb(np.exp(before + np.float32(share) * (after - before)) - 1e-4)


def temper_grid(
    grid: np.ndarray, photo: Thumbnail, reference: Thumbnail, config: GuessConfig = GuessConfig()
) -> np.ndarray:
    """Bound the network's `grid` for a photo, where no solver follows.

    The network allows for what ordinary photos show, but not for a close-up of sky or a blank wall. So its
    grid is tempered as far as the photo is plain. A change of profile stays whole.
    """
    own, target = PixelSample.of(photo), PixelSample.of(reference).rgb
    convert = icc_conversion(photo.icc_profile, reference.icc_profile)
    rgb, guessed = convert(own.rgb), slice_samples(grid, own.rgb, own.xy)
    trusted = _trusted_share(rgb, guessed, target, config.usual_difference, config)
    share = np.interp(_compare_spreads(rgb, target)[1], config.plain_ratios, (1, trusted))
    layout = GridConfig(levels=grid.shape[1], columns=grid.shape[-1])
    unchanged = identity_grid(layout)
    if photo.icc_profile != reference.icc_profile:
        unchanged = fit_grid(lambda colours, xy: np.stack([convert(colours)] * len(xy)), own.rgb, layout)
    return unchanged + np.float32(share) * (grid - unchanged)


def prior_share(moved: float, photos: int, config: GuessConfig) -> float:
    """Say how much of its weight the guess keeps for linked photos, by how surely the viewpoint has `moved`.

    It checks the drift that gloss causes. From one viewpoint there is none, and it would cause one.
    """
    return max(moved**2 * min(config.independent_photos / photos, 1), config.least_share)


def guess_as_overlap(
    pair: tuple[int, int],
    pixels: PixelSample,
    guessed: np.ndarray,
    error: float,
    share: float,
    config: GuessConfig,
) -> Overlap:
    """State that the first photo's `pixels` would have the `guessed` colours [3, S] in the second."""
    rgb = np.stack([pixels.rgb, guessed.clip(0, 1)])[..., : config.samples]
    ones = np.ones(rgb.shape[-1], np.float32)
    return Overlap(
        pair,
        xy=np.stack([pixels.xy[:, : config.samples]] * 2),
        rgb=rgb,
        contrast=np.zeros_like(rgb[:, 0]),
        clipped=np.zeros_like(rgb),
        weight=share * config.weight * ones,
        subject=ones,
        extent=0,
        error=float(np.hypot(error, config.unforeseen_error)),
    )


def gain_of(guess: Overlap) -> np.ndarray:
    """Measure the triple by which a guess changes its photo's average."""
    return _average(guess.rgb[1]) - _average(guess.rgb[0])


def _average(rgb: np.ndarray) -> np.ndarray:
    """Measure the triple of colours [3, S]. A mean of roots heeds neither shadows nor lamps too much."""
    levels = np.sqrt(srgb_to_linear(rgb.clip(0, 1))).mean(axis=1) ** 2
    return np.linalg.solve(OPPONENTS, np.log(levels + 0.002))


def _compare_spreads(rgb: np.ndarray, other: np.ndarray) -> tuple[np.ndarray, float]:
    """Find the triple of variances that the plainer colours [3, S] lack, and the ratio of the two spreads."""
    narrow, wide = np.sort([_opponents(each).var(axis=1) for each in (rgb, other)], axis=0)
    return wide - narrow, float(np.sqrt(wide.sum() / (narrow.sum() + 1e-9)))


def _opponents(rgb: np.ndarray) -> np.ndarray:
    """Convert colours [3, S] to triples. The floor follows their level, so exposure leaves their spread."""
    linear = srgb_to_linear(rgb.clip(0, 1))
    return np.linalg.solve(OPPONENTS, np.log(linear + 0.1 * linear.mean() + 1e-4))
