"""Telling the user why photos got no pose, and what would help."""

from collections.abc import Mapping, Sequence, Set

import numpy as np

from ..collection.finding import Entry, Failure
from ..matching.matches import Pair
from ..matching.pairs import connected_groups
from ..wording import count, first_few
from .links import match_counts
from .shots import PLAIN, Shot

FEW_KEYPOINTS = 50
STRONG_LINK = 100  # matches
_ADVICE = "take more photos, a few steps apart, so that each overlaps most of the next"


def explain_left_out(
    shots: Sequence[Shot], links: Mapping[Pair, np.ndarray], placed: Set[int]
) -> list[Failure]:
    matches = match_counts(len(shots), links)
    groups = connected_groups(len(shots), [pair for pair, link in links.items() if len(link)])

    def reason(index: int) -> str:
        if _featureless(shots[index]):
            return "shows too little detail to match (plain, blurred, tiny or mostly masked)"
        if not matches[index].any():
            return "matches no other photo"
        if not matches[index, sorted(placed)].any():
            group = [
                shots[other].entry.name
                for other in np.flatnonzero(matches[index]).tolist()
                if groups[other] == groups[index]
            ]
            return (
                f"matches only photos that were left out too ({first_few(group)}); add photos from in between"
            )
        best = max(sorted(placed), key=lambda other: matches[index, other])
        return (
            f"its {matches[index, best]:,} matches with {shots[best].entry.name} do not fix a pose; "
            "add photos from in between"
        )

    return [
        Failure(shot.entry.name, f"{shot.entry.path}: {reason(index)}")
        for index, shot in enumerate(shots)
        if index not in placed
    ]


def explain_too_few(
    entries: Sequence[Entry],
    shots: Sequence[Shot],
    links: Mapping[Pair, np.ndarray],
    placed: Set[int],
    unread: Sequence[Failure],
) -> str:
    if len(shots) < 2:
        if unread:
            return (
                f"{unread[0].message}; that leaves {count(len(shots), 'photo')}, and a scene needs at least 2"
            )
        advice = "a scene needs at least 2 from different places, and better 10"
        return f"{entries[0].path}: one photo gives no depth; {advice}"
    folder = entries[0].path.parents[entries[0].name.count("/")]
    strongest = match_counts(len(shots), links).max()
    if plain := [shot.entry.name for shot in shots if _featureless(shot)]:
        cause = f"too little detail to match in {first_few(plain)}; use sharp photos of textured things"
    elif strongest == 0:
        cause = f"no two of them seem to show the same thing; {_ADVICE}"
    elif strongest >= STRONG_LINK and not placed:
        cause = (
            "those that match were taken from one spot, which gives no depth; step sideways between photos"
        )
    else:
        cause = f"they overlap too little; {_ADVICE}"
    found = f"found a pose for {len(placed)} of {count(len(entries), 'photo')}"
    return f"{folder}: {found}, too few for a scene: {cause}"


def _featureless(shot: Shot) -> bool:
    return len(shot.keypoints[PLAIN].place) < FEW_KEYPOINTS
