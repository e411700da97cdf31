"""How sharp each frame is, and how far the picture has moved by then."""

from dataclasses import dataclass

import cv2
import numpy as np
from av.video.reformatter import VideoReformatter

from ..workers import Workers
from .decoding import Video
from .pictures import is_hdr

_SHARPNESS_SIDE, _TRACKING_SIDE = 960, 240
_STRIDE = 0.03  # of the long side: motion is measured from one frame until it is this large
_CUT = 0.1  # the travel that is counted when nothing can be followed into a frame
_FEWEST_POINTS = 6


@dataclass(frozen=True)
class Survey:
    """Each is [F], with a value per frame."""

    seconds: np.ndarray
    travel: np.ndarray  # in long sides of the picture; never falls
    sharpness: np.ndarray  # comparable between frames that show much the same
    hdr: np.ndarray  # bool


def survey_video(video: Video, workers: Workers) -> Survey:
    rows, odometer, reformatter = [], _Odometer(), VideoReformatter()
    sizes: list[tuple[int, int]] = []
    with workers.progress(video.stream.frames, "Looking through the video") as bar:
        for seconds, frame in video.frames():
            sizes = sizes or [
                _reduced(frame.width, frame.height, s) for s in (_SHARPNESS_SIDE, _TRACKING_SIDE)
            ]
            grey = reformatter.reformat(
                frame, *sizes[0], "gray", interpolation="AREA", threads=1
            ).to_ndarray()
            travel = odometer.advance(cv2.resize(grey, sizes[1], interpolation=cv2.INTER_AREA))
            rows.append((seconds, travel, _sharpness(grey), is_hdr(frame)))
            bar.update()
    return Survey(*map(np.array, zip(*rows, strict=True)))


def _reduced(width: int, height: int, side: int) -> tuple[int, int]:
    scale = min(1, side / max(width, height))
    return max(1, round(width * scale)), max(1, round(height * scale))


def _sharpness(grey: np.ndarray) -> float:
    """Fine detail over contrast, so that exposure cancels. Shake blurs one way only, so both ways count."""
    across, down = (_spread(cv2.Sobel(grey, cv2.CV_16S, *order)) for order in ((2, 0), (0, 2)))
    return (across * down) ** 0.5 / (_spread(grey) + 4)


def _spread(values: np.ndarray) -> float:
    return float(cv2.meanStdDev(values)[1][0, 0])


class _Odometer:
    """Follows corners from an anchor frame. A trembling hand gets nowhere from there, and so adds nothing."""

    def __init__(self) -> None:
        self._anchor: np.ndarray | None = None
        self._corners: np.ndarray = np.zeros((0, 1, 2), np.float32)
        self._before = self._since = 0.0

    def advance(self, grey: np.ndarray) -> float:
        grey = cv2.equalizeHist(grey) if _spread(grey) > 2 else np.zeros_like(grey)  # exposure may change
        moved = self._moved(grey)
        self._since = max(self._since, moved or 0)
        if moved is None or moved > _STRIDE:
            self._before, self._since, self._anchor = self._before + self._since, 0, grey
            corners = cv2.goodFeaturesToTrack(grey, 60, 0.01, max(grey.shape) / 16)
            self._corners = self._corners[:0] if corners is None else corners
        return self._before + self._since

    def _moved(self, grey: np.ndarray) -> float | None:
        """The faster half of the corners counts: in an orbit or on a turntable, the rest stand still."""
        if self._anchor is None or len(self._corners) < _FEWEST_POINTS:
            return None
        found, status, _ = cv2.calcOpticalFlowPyrLK(
            self._anchor, grey, self._corners, self._corners.copy(), winSize=(15, 15)
        )
        distances = np.sort(np.linalg.norm(found - self._corners, axis=2)[status == 1]) / max(grey.shape)
        if len(distances) < _FEWEST_POINTS:
            return _CUT
        return min(float(np.median(distances[len(distances) // 2 :])), _CUT)
