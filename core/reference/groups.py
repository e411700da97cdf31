"""Telling which photos belong together without a neural network: by the keypoints they share."""

from collections.abc import Callable, Sequence
from functools import cache

from ..matching.features import detect_features
from ..matching.matches import match_features
from ..photos.thumbnail import Thumbnail

CONVINCING_GROUP = 8  # more photos than a burst of strays holds


def group_sizes(
    candidates: Sequence[int],
    photos: Sequence[int],
    sample: Sequence[int],
    preview: Callable[[int], Thumbnail],
) -> dict[int, int]:
    """How many photos each candidate is chained to by overlaps, counting itself.

    Photos are tried against their neighbours in `photos` and against `sample`. Counting stops at a
    convincing size, and the first candidate that reaches it is the last one to be examined.
    """
    features = cache(lambda photo: detect_features(preview(photo)))
    enough = min(CONVINCING_GROUP, len(photos) // 2 + 1)

    def grow(group: list[int]) -> list[int]:
        for member in group:  # also visits the members that are added on the way
            at = photos.index(member)
            for other in dict.fromkeys([*photos[max(at - 2, 0) : at + 3], *sample]):
                if len(group) == enough:
                    return group
                if other not in group and match_features(features(member), features(other)):
                    group.append(other)
        return group

    known: dict[int, int] = {}
    sizes = {}
    for candidate in candidates:
        if candidate not in known:
            group = grow([candidate])
            known |= dict.fromkeys(group, len(group))
        sizes[candidate] = known[candidate]
        if sizes[candidate] == enough:
            break
    return sizes
