"""A video's frames, in the order in which they are shown. Whatever goes wrong is an InputError."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import av
from av.container import InputContainer
from av.stream import Disposition

from ..errors import InputError

# Only containers that hold their own pictures: a playlist would have other files or hosts read.
_CONTAINERS = "asf,avi,dv,flv,h264,hevc,ivf,matroska,mov,mpeg,mpegts,mxf,ogg,yuv4mpegpipe"
_USUAL_RATE = 25


@dataclass(frozen=True)
class Video:
    path: Path
    container: InputContainer
    stream: av.VideoStream

    @property
    def pixel_aspect(self) -> float:
        return float(self.stream.sample_aspect_ratio or 1)

    def frames(self) -> Iterator[tuple[float, av.VideoFrame]]:
        """Each frame with its time in seconds, which never falls. Their rate may vary."""
        seconds, previous = 0.0, None
        reached = start = (self.container.start_time or 0) / av.time_base
        step = 1 / float(self.stream.guessed_rate or _USUAL_RATE)
        try:
            for packet in self.container.demux():
                if packet.pts is not None and packet.time_base:
                    reached = max(reached, float((packet.pts + (packet.duration or 0)) * packet.time_base))
                if packet.stream.index != self.stream.index:
                    continue
                for frame in self._decode(packet, begun=previous is not None):
                    stamp = (previous or 0) + step if frame.time is None else frame.time
                    if previous is not None:
                        seconds += stamp - previous if stamp > previous else step
                    previous = stamp
                    yield seconds, frame
        except (av.FFmpegError, _DamageError) as error:
            raise InputError(f"{self.path}: the video is damaged or cut short at {seconds:.1f} s") from error
        if previous is None:
            raise InputError(f"{self.path}: the video has no frame that can be decoded")
        promised = (self.container.duration or 0) / av.time_base
        if self.container.format.name == "avi":  # FFmpeg scales its duration to what is left of the file
            promised = float(self.stream.frames * (self.stream.time_base or 0))
        if 0 < reached - start < 0.9 * (promised - max(start, 0)) - 0.5:
            raise InputError(f"{self.path}: the video is cut short, at {seconds:.1f} s of {promised:.1f}")

    def _decode(self, packet: av.Packet, begun: bool) -> list[av.VideoFrame]:
        """A clip cut from a longer recording may well begin with pictures that cannot be decoded."""
        try:
            frames = self.stream.decode(packet)
        except av.InvalidDataError:
            if begun:
                raise
            return []
        if begun and (packet.is_corrupt or any(frame.is_corrupt for frame in frames)):
            raise _DamageError
        return [frame for frame in frames if not frame.is_corrupt]


class _DamageError(Exception):
    pass


@contextmanager
def open_video(path: Path, threads: int, max_pixels: int) -> Iterator[Video]:
    options = {"format_whitelist": _CONTAINERS}
    try:
        container = av.open(f"file:{path}", container_options=options, metadata_errors="replace")
    except av.FFmpegError as error:
        cause = error.strerror if isinstance(error, PermissionError) else "not a video, or a damaged one"
        raise InputError(f"{path}: {cause}") from error
    with container:
        streams = [s for s in container.streams.video if not s.disposition & Disposition.attached_pic]
        if not streams:
            held = "only sound" if container.streams.audio else "no pictures"
            raise InputError(f"{path}: holds {held}; expected a video")
        known = [stream for stream in streams if stream.codec_context is not None]
        if not known:
            raise InputError(f"{path}: the video's codec cannot be decoded; convert it to H.264 first")
        stream = max(known, key=lambda stream: stream.width * stream.height)
        if stream.width * stream.height > max_pixels:
            raise InputError(
                f"{path}: {stream.width} x {stream.height} is over the limit of {max_pixels:,} pixels; "
                "--max-pixels raises it"
            )
        stream.thread_type, stream.thread_count = "AUTO", threads
        yield Video(path, container, stream)
