"""Deciding what to believe of each photo, given the scene so far."""

from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np

from ..render.drawing import Picture
from ..workers import Workers
from .comparing import compare, hear
from .survey import Survey
from .transients import find_crowd, find_transients, with_legs


@dataclass(frozen=True)
class Verdict:
    """At the size of the view's depth map."""

    transients: np.ndarray  # [h, w] bool
    doubt: np.ndarray  # [h, w] float32 in 0..1: detail that no other photo shows

    @classmethod
    def trusting(cls, shape: tuple[int, int]) -> "Verdict":
        return cls(np.zeros(shape, bool), np.zeros(shape, np.float32))


def review(found: Survey, pictures: Iterable[Picture], workers: Workers) -> list[Verdict]:
    """`pictures` are the scene from each view, in that view's look and at its depth map's size."""
    pairs = list(zip(found.maps, pictures, strict=True))
    comparisons = list(workers.map(lambda pair: compare(*pair), pairs))

    def judge(view: int) -> Verdict:
        own, photo = comparisons[view], found.maps[view]
        testimony = hear(own, [comparisons[other] for other in found.neighbours[view]])
        transients = find_transients(own.error, testimony)
        if found.outdoors:
            transients |= find_crowd(photo.rgb, photo.plain, photo.elevations, testimony.doubt)
            soils = (found.maps[other].soil for other in found.neighbours[view])
            others = [soil for soil in soils if soil is not None]
            transients = with_legs(transients, photo.rgb, photo.ground, testimony.support, others)
        return Verdict(transients & ~photo.sky, testimony.doubt)

    return list(workers.map(judge, range(len(comparisons))))
