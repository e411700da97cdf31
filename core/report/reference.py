"""The reference, and why it is that photo."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from ..photos.thumbnail import read_thumbnail
from ..reference.preview import upright
from ..wording import count
from .findings import PhotoScores
from .pictures import Picture, embed, in_srgb, side_for

_ALLOWANCE = 100_000
_RUNNERS_UP = 4


@dataclass(frozen=True)
class ReferenceCard:
    name: str
    picture: Picture
    reason: str
    ranking: Sequence[PhotoScores]  # the best few, itself first


def describe_reference(
    name: str, path: Path, ranking: Sequence[PhotoScores], max_pixels: int
) -> ReferenceCard:
    photo = read_thumbnail(path, side_for(_ALLOWANCE), None, max_pixels)
    (picture,) = embed([upright(in_srgb(photo.rgb, photo.icc_profile), photo.orientation)], _ALLOWANCE)
    candidates = [photo for photo in ranking if photo.score is not None]
    return ReferenceCard(name, picture, _reason(ranking, candidates), candidates[: 1 + _RUNNERS_UP])


def _reason(ranking: Sequence[PhotoScores], candidates: Sequence[PhotoScores]) -> str:
    if not ranking:
        return "You chose it, with --ref."
    best = ranking[0]
    if len(candidates) == 1:
        return "It is the only usable photo."
    among = count(len(candidates), "candidate") + (
        f" shortlisted from {len(ranking):,} photos" if len(candidates) < len(ranking) else ""
    )
    if best.similarity is None:
        reason = f"It is the best exposed of {among}."
    else:
        reason = (
            f"It scores highest of {among}. Half of the score is for exposure: many tones, and few of them "
            "clipped. Half is for being typical of the set, as DINOv2 sees it."
        )
    if any((other.score or 0) > (best.score or 0) for other in candidates):
        reason += " Photos that score higher have a flaw, and were passed over."
    if best.flaw:
        reason += f" It has a flaw itself ({best.flaw}), but no candidate has a lesser one."
    return reason
