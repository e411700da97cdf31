"""The reference, and why it is that photo."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from ..photos.orientation import upright
from ..photos.thumbnail import read_thumbnail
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
    by_exposure = not ranking or ranking[0].similarity is None
    candidates = ranking if by_exposure else [photo for photo in ranking if photo.score is not None]
    return ReferenceCard(name, picture, _reason(ranking, candidates), candidates[: 1 + _RUNNERS_UP])


def _reason(ranking: Sequence[PhotoScores], candidates: Sequence[PhotoScores]) -> str:
    if not ranking:
        return "You chose it, with --ref."
    best = ranking[0]
    if len(ranking) == 1:
        return "It is the only candidate."
    among = count(len(candidates), "candidate")
    among += f" shortlisted from {len(ranking):,} photos" if len(candidates) < len(ranking) else ""
    if best.similarity is None:
        reason = f"It is the best exposed of {among}: it has many tones, and few of them clipped."
        merits = [photo.exposure for photo in candidates]
    else:
        reason = (
            f"It scores highest of {among}. Half of the score is for exposure: many tones, and few of them "
            "clipped. Half is for being typical of the set, as DINOv2 sees it."
        )
        merits = [photo.score or 0 for photo in candidates]
    if max(merits) > merits[0]:
        reason += " That leaves aside some that score higher, but were passed over for a flaw."
    if best.flaw:
        reason += f" It has a flaw itself ({best.flaw}), but no candidate has a lesser one."
    return reason
