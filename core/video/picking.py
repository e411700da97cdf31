"""Choosing frames: the video is cut into stretches of equal motion, and each gives its sharpest."""

from itertools import pairwise

import numpy as np

from .survey import Survey

FEWEST, MOST = 30, 150  # frames, unless the user says how many
_TRAVEL_PER_FRAME = 0.05
_SHARE_OF_TIME = 0.15  # in the measure of a stretch, for motion that could not be seen
_EDGE_COST = 0.15  # a frame at the end of its stretch must be this much sharper than one in the middle


def usual_count(survey: Survey) -> int:
    """One per twentieth of a picture that goes by, or one a second if that is more."""
    return int(np.clip(max(survey.travel[-1] / _TRAVEL_PER_FRAME, survey.seconds[-1]), FEWEST, MOST))


def pick_frames(survey: Survey, count: int) -> list[int]:
    """The numbers of `count` frames, or of all if there are no more, in rising order."""
    total = len(survey.seconds)
    if count >= total:
        return list(range(total))
    way = (1 - _SHARE_OF_TIME) * survey.travel / max(survey.travel[-1], _TRAVEL_PER_FRAME)
    way = way + _SHARE_OF_TIME * survey.seconds / survey.seconds[-1]
    picks, edges = [], [0]
    for left in range(
        count, 1, -1
    ):  # each takes its share of what remains, and leaves a frame for each other
        start = edges[-1]
        end = int(np.searchsorted(way, way[start] + (way[-1] - way[start]) / left))
        edges.append(min(max(end, start + 1), total - left + 1))
    for start, end in pairwise([*edges, total]):
        off_centre = np.interp(way[start:end], way[[start, end - 1]], [-1, 1])
        picks.append(start + int(np.argmax(survey.sharpness[start:end] * (1 - _EDGE_COST * off_centre**2))))
    return picks
