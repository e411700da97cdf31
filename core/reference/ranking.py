"""Ranking photos as references: well exposed, and typical of the set (section 3.3 of the CHROMA paper).

Exposure is measured on every photo. The costly question, whether a photo is typical, is put only
to a shortlist: the best exposed photos, and an even sample that stands for the whole set.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import numpy as np
from safetensors import SafetensorError

from ..photos.thumbnail import Thumbnail
from ..workers import Workers
from .dinov2 import Dinov2
from .exposure import measure_exposure
from .flaws import UNUSABLE, Flaw, find_flaws
from .groups import group_sizes
from .preview import make_preview
from .weights import ModelUnavailableError, find_weights

ALPHA = 0.5
INPUT_SIDE = 112
SHORTLIST = 24
SHORTLIST_WITHOUT_MODEL = 20


@dataclass(frozen=True)
class Score:
    exposure: float  # S_LAB
    flaw: Flaw | None = None
    similarity: float | None = None  # S_DINO; None off the shortlist, or without the model
    total: float | None = None  # None for a photo that was not a candidate

    def rank(self) -> tuple[int, bool, float]:
        """Lower is better: the slightest flaw, then the highest score."""
        severity = self.flaw.severity if self.flaw else 0
        return severity, self.total is None, -(self.exposure if self.total is None else self.total)


@dataclass(frozen=True)
class Ranking:
    best: int
    scores: tuple[Score, ...]  # in the order of the thumbnails
    note: str | None = None  # one line for the user, when the choice is not the usual one


def rank_references(thumbnails: Sequence[Thumbnail], *, workers: Workers) -> Ranking:
    """Score one or more photos, given in name order, and choose the reference."""

    def preview(photo: int) -> Thumbnail:
        return make_preview(thumbnails[photo])

    everything = range(len(thumbnails))
    exposures = list(workers.map(lambda photo: measure_exposure(preview(photo)), everything, "Rating photos"))
    scores = [Score(e.score, flaw) for e, flaw in zip(exposures, find_flaws(exposures), strict=True)]
    usable = [photo for photo in everything if scores[photo].rank()[0] < UNUSABLE]

    note = None if usable else "no photo is a good reference: all are black, blown out, blank or masked"
    if len(usable) < 2:
        judged = {
            photo: replace(scores[photo], total=scores[photo].exposure) for photo in usable or everything
        }
    else:
        try:
            judged = _judge_by_similarity(scores, usable, preview, _load_model(workers), workers)
        except ModelUnavailableError as error:
            note = f"choosing the reference without DINOv2: {error}"
            judged = _judge_by_overlap(scores, usable, preview)
    best = min(judged, key=lambda photo: judged[photo].rank())
    return Ranking(best, tuple(judged.get(photo, scores[photo]) for photo in everything), note)


def _load_model(workers: Workers) -> Dinov2:
    path = find_weights(workers.show_progress)
    try:
        return Dinov2.load(path, INPUT_SIDE)
    except (OSError, SafetensorError) as error:
        raise ModelUnavailableError(f"{path.resolve()} is unreadable: delete it to fetch it again") from error


def _shortlist(scores: list[Score], usable: list[int], size: int) -> tuple[list[int], list[int]]:
    """At most `size` candidates, the most promising first, and those of them that sample the set."""
    ranked = sorted(usable, key=lambda photo: scores[photo].rank())
    if len(usable) <= size:
        return ranked, usable
    sample = [usable[int((part + 0.5) * len(usable) / (size // 2))] for part in range(size // 2)]
    chosen = {*ranked[: size // 2], *sample}
    return [photo for photo in ranked if photo in chosen], sample


def _judge_by_similarity(
    scores: list[Score],
    usable: list[int],
    preview: Callable[[int], Thumbnail],
    model: Dinov2,
    workers: Workers,
) -> dict[int, Score]:
    candidates, sample = _shortlist(scores, usable, SHORTLIST)
    vectors = workers.map(lambda photo: model.embed(preview(photo).rgb), candidates, "Choosing a reference")
    embeddings = dict(zip(candidates, vectors, strict=True))
    similarities = {
        photo: float(np.mean([embeddings[photo] @ embeddings[other] for other in sample if other != photo]))
        for photo in candidates
    }
    least_related = max(similarities.values()) / 2
    return {
        photo: replace(
            scores[photo],
            flaw=Flaw.UNRELATED if similarity < least_related else scores[photo].flaw,
            similarity=similarity,
            total=ALPHA * scores[photo].exposure + (1 - ALPHA) * similarity,
        )
        for photo, similarity in similarities.items()
    }


def _judge_by_overlap(
    scores: list[Score], usable: list[int], preview: Callable[[int], Thumbnail]
) -> dict[int, Score]:
    candidates, sample = _shortlist(scores, usable, SHORTLIST_WITHOUT_MODEL)
    sizes = group_sizes(candidates, usable, sample, preview)
    return {
        photo: replace(
            scores[photo],
            flaw=Flaw.UNMATCHED if size < max(sizes.values()) else scores[photo].flaw,
            total=scores[photo].exposure,
        )
        for photo, size in sizes.items()
    }
