"""When each thing happens in a fit. Times are shares of the whole, so a short fit has every stage."""

import numpy as np

from .settings import FitSettings

POSES_FROM = 0.1
FEATURES_FROM = 0.2  # once the transients are found, or the features would learn to paint them
FULL_SIZE_FROM = 0.75  # half size until then
HARMONICS_FROM = 0.6
# Of what to believe in each photo: early, before it is learned.
REVIEWS = (0.01, 0.04, 0.1, 0.2, 0.33, 0.5, FULL_SIZE_FROM)
REGROWTHS = np.linspace(0.1, 0.7, 15)
REFERENCE_SHARE = 0.08  # extra turns for the reference, per view: it alone fixes the colours


class Schedule:
    def __init__(
        self, settings: FitSettings, view_count: int, reference: int | None, counts: tuple[int, int]
    ) -> None:
        """`counts` are the numbers of Gaussians to start and to end with."""
        self._steps = settings.steps
        extra = [] if reference is None else [reference] * int(REFERENCE_SHARE * view_count)
        random, one_round = np.random.default_rng(settings.seed), [*range(view_count), *extra]
        rounds = [random.permutation(one_round) for _ in range(self._steps // view_count + 1)]
        self.views: list[int] = np.concatenate(rounds).tolist()  # one for each step
        self.reviews = {self.step_at(time) for time in REVIEWS if settings.appearance == "looks"}
        growing = np.linspace(*counts, len(REGROWTHS) + 1)[1:]
        self.regrowths = {
            self.step_at(time): int(count) for time, count in zip(REGROWTHS, growing, strict=True)
        }
        self.ends_with_every_view = self._steps - max(self.regrowths) > 2 * len(one_round)

    def step_at(self, time: float) -> int:
        return int(time * self._steps)


def between(ends: tuple[float, float], progress: float) -> float:
    """A rate or weight that goes from the first of `ends` to the last by a constant factor a step."""
    first, last = ends
    return float(first * (last / first) ** progress)
