"""How much work a fit does. Importing this does not import torch."""

from dataclasses import dataclass, replace
from typing import Literal

_USUAL_VIEWS = 20  # the number of views that the presets' steps are meant for
_VIEWS_FOR_DEGREE = (8, 40, 120)  # fewer views than this let a degree of harmonics memorize them

# What explains the differences between photos. Only with looks are transients masked too.
Appearance = Literal["looks", "grids", "none"]


@dataclass(frozen=True)
class FitSettings:
    gaussians: int  # at most, the sky's included
    long_side: int  # of the views, in pixels
    steps: int
    sh_degree: int | None = None  # None: as far as the views support
    refine_poses: bool = False
    seed: int = 0
    appearance: Appearance = "looks"

    def for_views(self, count: int) -> "FitSettings":
        """A preset, stretched so that each of many views still gets its turns, and few are not overfitted."""
        stretch = min(max((count / _USUAL_VIEWS) ** 0.5, 0.5), 3.0)
        return replace(self, steps=round(self.steps * stretch), gaussians=round(self.gaussians * stretch))

    def overridden(self, gaussians: int | None, long_side: int | None, steps: int | None) -> "FitSettings":
        """With those numbers that the user gave."""
        return replace(
            self,
            gaussians=gaussians or self.gaussians,
            long_side=long_side or self.long_side,
            steps=steps or self.steps,
        )

    def degree_for(self, count: int) -> int:
        if self.sh_degree is not None:
            return self.sh_degree
        return sum(count >= needed for needed in _VIEWS_FOR_DEGREE)


def feature_count(view_count: int) -> int:
    """The ways each Gaussian has of taking the light. Far fewer than views, so they cannot hold a photo."""
    return min(view_count // 4 + 1, 8)


QUALITIES = {
    "draft": FitSettings(gaussians=25_000, long_side=384, steps=1200),
    "standard": FitSettings(gaussians=70_000, long_side=512, steps=2600),
    "high": FitSettings(gaussians=400_000, long_side=1280, steps=9000),
}
