"""Videos, through PyAV. One pass over the packets, decoding none, gives the true times; then only seeks are decoded."""

import contextlib
from bisect import bisect_right
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from fractions import Fraction
from itertools import islice

import av
import numpy as np
from av.container import InputContainer
from av.video.stream import VideoStream
from PIL import Image

from core.attachment import Attachment
from core.errors import MediaError
from core.media.limits import limits
from core.media.pixels import Size, resized
from core.media.timeline import Timeline

# Self-contained formats only: a playlist or a concat script could make the decoder open other files.
_OPTIONS = {"format_whitelist": "mov,matroska,avi,mpegts,mpeg,flv,asf,ogg,ivf,mxf,h264,hevc,m4v,yuv4mpegpipe"}
UNKNOWN_RATE = 24
UNDECLARED_FRAMES = 250_000  # a file that does not say how long it is must be counted, which takes about a second


@contextlib.contextmanager
def _opened(attachment: Attachment) -> Iterator[tuple[InputContainer, VideoStream]]:
    bound = {"max_pixels": str(limits().frame_pixels)}  # for the decoders too, since a stream may change its size
    with attachment.open() as file, av.open(file, "r", options=_OPTIONS | bound, metadata_errors="ignore") as container:
        moving = [s for s in container.streams.video if not s.disposition & av.stream.Disposition.attached_pic]
        if not moving:
            raise MediaError(f"{attachment.name} has no picture track, and the model cannot hear: attach a video.")
        if moving[0].codec_context is None:
            raise MediaError(f"{attachment.name} uses a codec that Mull cannot decode: convert it to H.264.")
        moving[0].thread_type, moving[0].codec_context.options = "AUTO", bound
        yield container, moving[0]


def _packets(container: InputContainer, stream: VideoStream) -> Iterator["av.Packet[VideoStream]"]:
    """As far as the file can be read."""
    with contextlib.suppress(av.FFmpegError):
        yield from (packet for packet in container.demux(stream) if packet.size and not packet.is_corrupt)


def _decoded(container: InputContainer, stream: VideoStream) -> Iterator[av.VideoFrame]:
    """The frames from here on, without the damaged ones."""
    for packet in _packets(container, stream):
        with contextlib.suppress(av.FFmpegError):
            yield from stream.decode(packet)
    with contextlib.suppress(av.FFmpegError):
        yield from stream.decode(None)


def _rgb(frame: av.VideoFrame) -> np.ndarray:
    try:
        return frame.to_ndarray(format="rgb24")
    except (av.FFmpegError, OSError):  # a rare colour space that the scaler lacks: slightly wrong colours will do
        return frame.to_ndarray(format="rgb24", src_colorspace="ITU709")


@dataclass(frozen=True)
class Video:
    attachment: Attachment
    size: Size  # as shown: upright, with square pixels
    timeline: Timeline
    notes: tuple[str, ...]
    codec: str
    stamps: Sequence[int]  # each frame's time in the stream's own unit; empty if the stream has none
    keys: Sequence[int]  # the stamps at which decoding can begin

    def frames(self, indices: Sequence[int], size: Size) -> Iterator[tuple[float, np.ndarray]]:
        """The time and pixels for each of the rising indices. A neighbour stands in for a frame that is damaged."""
        with _opened(self.attachment) as (container, stream):
            numbered = self._numbered(container, stream)
            at, frame = next(numbered)
            for index in indices:
                if self.stamps and self._key_before(index) > self._key_before(at):
                    numbered = self._from_key(container, stream, index)
                while at < index and (following := next(numbered, None)):
                    at, frame = following
                image = Image.fromarray(_rgb(frame)).rotate(frame.rotation, expand=True)
                yield self.timeline.times[at], resized(image, size)

    def _key_before(self, index: int) -> int:
        return bisect_right(self.keys, self.stamps[index]) - 1

    def _numbered(self, container: InputContainer, stream: VideoStream) -> Iterator[tuple[int, av.VideoFrame]]:
        for count, frame in enumerate(_decoded(container, stream)):
            index = bisect_right(self.stamps, frame.pts or 0) - 1 if self.stamps else count
            yield min(max(index, 0), len(self.timeline.times) - 1), frame

    def _from_key(
        self, container: InputContainer, stream: VideoStream, index: int
    ) -> Iterator[tuple[int, av.VideoFrame]]:
        """Frames from a key frame at or before `index`. Formats without an index may overshoot, so it backs up."""
        key = self._key_before(index)
        for earlier in (key, max(key - 1, 0), 0):
            with contextlib.suppress(av.FFmpegError):
                container.seek(self.keys[earlier], stream=stream)
            numbered = self._numbered(container, stream)
            if (first := next(numbered, None)) and (first[0] <= index or earlier == 0):
                yield first
                yield from numbered
                return


def open_video(attachment: Attachment) -> Video | None:
    """None if the bytes are in no video format."""
    try:
        with _opened(attachment) as (container, stream):
            _check_length(attachment, _declared_frames(container, stream), limits().frames)
            if (first := next(_decoded(container, stream), None)) is None:
                raise MediaError(
                    f"{attachment.name} has no frame that can be decoded, or its frames are over "
                    f"{limits().frame_pixels // 10**6} megapixels: export it again, at a usual size."
                )
            size = Size(round(first.width * (stream.sample_aspect_ratio or 1)), first.height)
        with _opened(attachment) as (container, stream):
            return _indexed(attachment, Size(*size[:: -1 if first.rotation % 180 else 1]), container, stream)
    except (av.FFmpegError, OSError):
        return None


def _rate(stream: VideoStream) -> float:
    return float(stream.average_rate or UNKNOWN_RATE)


def _declared_frames(container: InputContainer, stream: VideoStream) -> float:
    return stream.frames or (container.duration or 0) / av.time_base * _rate(stream)


def _check_length(attachment: Attachment, frames: float, most: int) -> None:
    if frames > most:
        raise MediaError(f"{attachment.name} has over {most:,} frames: cut out the part that matters.")


def _indexed(attachment: Attachment, size: Size, container: InputContainer, stream: VideoStream) -> Video:
    most = min(limits().frames, max(UNDECLARED_FRAMES, round(2 * _declared_frames(container, stream))))
    packets = [(own.pts, own.is_keyframe, own.is_discard) for own in islice(_packets(container, stream), most + 1)]
    _check_length(attachment, len(packets), most)
    rate, unit = _rate(stream), stream.time_base or Fraction(1)
    stamps = sorted({stamp for stamp, _, hidden in packets if stamp is not None and not hidden})
    if any(stamp is None for stamp, _, _ in packets):
        stamps = []  # a bare stream gives only the order of its frames
    times = [float((stamp - stamps[0]) * unit) for stamp in stamps] or [i / rate for i in range(len(packets))]
    timeline = Timeline.of(times, times[-1] + 1 / rate, rate)
    notes = []
    declared = float(stream.duration * unit) if stream.duration else (container.duration or 0) / av.time_base
    if declared > timeline.duration + max(1, 2 * np.diff(times).max(initial=0)):
        notes.append(f"{attachment.name} ends early; only its first {timeline.duration:.1f} seconds were read.")
    if container.streams.audio:
        notes.append(f"The model sees {attachment.name} but does not hear its sound.")
    keys = sorted(stamp for stamp, key, _ in packets if key and stamp is not None)
    return Video(attachment, size, timeline, tuple(notes), stream.codec.canonical_name, stamps, keys)
