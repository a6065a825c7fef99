"""Videos, through PyAV. One pass over the packets, decoding none, gives the true times; then only seeks are decoded."""

import contextlib
import hashlib
import math
import os
from bisect import bisect_right
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import chain, pairwise
from typing import Any, NamedTuple

import av
import numpy as np
from av.container import InputContainer
from av.video.reformatter import VideoReformatter
from av.video.stream import VideoStream

from core.media.containers import moving_tracks, open_container, packets_of, pixel_bound
from core.media.display import Display, unknown_colours
from core.media.limits import DECODING, limits
from core.media.picture import Picture, open_picture
from core.media.pixels import Size
from core.media.timeline import NEAR, Timeline
from core.request.errors import MediaError
from core.request.request import Attachment

_ALPHA_DECODERS = {"vp8": "libvpx", "vp9": "libvpx-vp9"}  # FFmpeg's own skip a WebM's transparency
FRAMES_HELD = 4  # about so many frames' worth of RGB are in memory while a video is decoded
_SEGMENT = b"\x18\x53\x80\x67\x01"  # opens a Matroska file's contents, whose length follows in seven bytes
UNKNOWN_RATE = 24
UNDECLARED_FRAMES = 250_000  # a file that does not say how long it is must be counted, which takes about a second


@contextlib.contextmanager
def _opened(attachment: Attachment) -> Iterator[tuple[InputContainer, VideoStream]]:
    with open_container(attachment) as container:
        if not (moving := moving_tracks(container)):
            raise MediaError(
                f"{attachment.name} has no picture track, and the model cannot hear: attach a video. "
                "For a transcript of a recording, send it as a file."
            )
        if moving[0].codec_context is None:
            raise MediaError(f"{attachment.name} uses a codec that Mull cannot decode: convert it to H.264.")
        moving[0].thread_type = "AUTO"
        moving[0].codec_context.options = pixel_bound()
        with DECODING.holding(FRAMES_HELD * moving[0].width * moving[0].height):
            yield container, moving[0]


def _decoder(stream: VideoStream) -> av.VideoCodecContext:
    transparent = any(key.lower() == "alpha_mode" and value == "1" for key, value in stream.metadata.items())
    if not transparent or stream.codec.canonical_name not in _ALPHA_DECODERS:
        return stream.codec_context
    decoder = av.CodecContext.create(_ALPHA_DECODERS[stream.codec.canonical_name], "r")
    assert isinstance(decoder, av.VideoCodecContext)
    decoder.options = pixel_bound()
    return decoder


def _decoded(container: InputContainer, stream: VideoStream) -> Iterator[av.VideoFrame]:
    """The frames from here on, without the damaged ones."""
    return _frames_of(packets_of(container, stream), _decoder(stream))


def _frames_of(packets: Iterable["av.Packet[Any]"], decoder: av.VideoCodecContext) -> Iterator[av.VideoFrame]:
    for packet in packets:
        with contextlib.suppress(av.FFmpegError):
            yield from decoder.decode(packet)
    with contextlib.suppress(av.FFmpegError):
        yield from decoder.decode(None)


@dataclass(frozen=True)
class Video:
    attachment: Attachment
    display: Display
    timeline: Timeline
    notes: tuple[str, ...]
    codec: str
    length: int  # in frames
    stamps: Sequence[int]  # each frame's time in the stream's own unit; empty if the stream has none
    keys: Sequence[int]  # the stamps at which decoding can begin
    has_sound: bool

    @property
    def size(self) -> Size:
        return self.display.size

    def frames(self, indices: Sequence[int], size: Size) -> Iterator[tuple[float, np.ndarray]]:
        """The time and pixels for each of the rising indices. A neighbour stands in for a frame that is damaged."""
        with _opened(self.attachment) as (container, stream):
            numbered = self._numbered(container, stream)
            at, frame = next(numbered)
            for index in indices:
                wanted = min(index, self.length - 1)
                if self.stamps and self._key_before(wanted) > self._key_before(at):
                    numbered = self._from_key(container, stream, wanted)
                while at < wanted and (following := next(numbered, None)):
                    at, frame = following
                yield self.timeline.time_of(index if at == wanted else at), self.display.pixels(frame, size)

    def skim(self, step: float, unseen: float, size: Size) -> Iterator[tuple[int, np.ndarray]]:
        """Yields the indices and rough pixels of frames, about one every `step` seconds.

        Where key frames are no more than `unseen` seconds apart, nothing else is decoded.
        """
        timeline = self.timeline
        first, last = timeline.taken[0], min(timeline.taken[-1], self.length - 1)
        scaler = VideoReformatter()
        with _opened(self.attachment) as (container, stream):
            decoder = stream.codec_context
            packets = packets_of(container, stream)
            decoder.options = pixel_bound() | {"skip_loop_filter": "all"}  # blocks do not show at this size
            if self.stamps and self.keys:
                decoder.skip_frame = "NONREF" if timeline.steady else "DEFAULT"  # there, one frame may be a slide
                if self._key_before(first) > 0:
                    container.seek(self.keys[self._key_before(first) - 1], stream=stream)
                packets = self._worth_decoding(packets, unseen / float(stream.time_base or 1), first)
            due = -math.inf
            decoded = chain(self._with_indices(_frames_of(packets, decoder)), [None])
            for current, following in pairwise(decoded):
                if current is None or current[0] > last:
                    return
                index, frame = current
                time = timeline.times[index]
                lingers = following is None or timeline.times[following[0]] - time >= step
                if index >= first and (time >= due or lingers):
                    due = time + step
                    yield index, scaler.reformat(frame, *size, "rgb24", interpolation="AREA").to_ndarray()

    def _worth_decoding(
        self, packets: Iterable["av.Packet[Any]"], unseen_stamps: float, first: int
    ) -> Iterator["av.Packet[Any]"]:
        """Passes on key frames, and all that follows one if the next is far off, or if the stretch begins there."""
        ends = [*self.keys[1:], self.stamps[-1]]
        passing = True
        for packet in packets:
            if packet.is_keyframe and packet.pts is not None:
                end = ends[max(bisect_right(self.keys, packet.pts) - 1, 0)]
                passing = end - packet.pts > 1.002 * unseen_stamps or packet.pts < self.stamps[first] < end
            if passing or packet.is_keyframe:
                yield packet

    def _key_before(self, index: int) -> int:
        return bisect_right(self.keys, self.stamps[index]) - 1

    def _numbered(self, container: InputContainer, stream: VideoStream) -> Iterator[tuple[int, av.VideoFrame]]:
        return self._with_indices(_decoded(container, stream))

    def _with_indices(self, frames: Iterable[av.VideoFrame]) -> Iterator[tuple[int, av.VideoFrame]]:
        for count, frame in enumerate(frames):
            index = bisect_right(self.stamps, frame.pts or 0) - 1 if self.stamps else count
            yield min(max(index, 0), self.length - 1), frame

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
            if colours := unknown_colours(stream, first):
                raise MediaError(
                    f"{attachment.name} stores its colours as {colours}, which Mull cannot show truly: "
                    "export it as ordinary video, or as HDR10 or HLG."
                )
            display = Display.of(stream, first)
        with _opened(attachment) as (container, stream):
            return _indexed(attachment, display, container, stream)
    except (av.FFmpegError, OSError):
        return None


def _rate(stream: VideoStream) -> float:
    return float(stream.average_rate or UNKNOWN_RATE)


def _declared_frames(container: InputContainer, stream: VideoStream) -> float:
    return stream.frames or (container.duration or 0) / av.time_base * _rate(stream)


def _check_length(attachment: Attachment, frames: float, most: int) -> None:
    if frames > most:
        raise MediaError(f"{attachment.name} has over {most:,} frames: cut out the part that matters.")


class _Packet(NamedTuple):
    stamp: int | None
    duration: int
    key: bool
    hidden: bool  # an edit list leaves it out


def _listed(attachment: Attachment, container: InputContainer, stream: VideoStream) -> tuple[list[_Packet], float]:
    """The video's packets, and the time in seconds at which the last sound or subtitle ends."""
    most = min(limits().frames, max(UNDECLARED_FRAMES, round(2 * _declared_frames(container, stream))))
    packets = []
    others_end = 0.0
    for packet in packets_of(container, stream, *container.streams.audio, *container.streams.subtitles):
        if packet.stream is stream:
            packets.append(_Packet(packet.pts, packet.duration or 0, packet.is_keyframe, packet.is_discard))
            _check_length(attachment, len(packets), most)
        elif packet.pts is not None and packet.time_base and not packet.is_discard:
            others_end = max(others_end, (packet.pts + (packet.duration or 0)) * float(packet.time_base))
    return packets, others_end


def _indexed(attachment: Attachment, display: Display, container: InputContainer, stream: VideoStream) -> Video:
    packets, others_end = _listed(attachment, container, stream)
    rate = _rate(stream)
    unit = float(stream.time_base or 1)
    declared = _declared_seconds(container, stream)
    durations = {packet.stamp: packet.duration for packet in packets if packet.stamp is not None and not packet.hidden}
    if durations and all(packet.stamp is not None for packet in packets):
        stamps = sorted(durations)
        first = stamps[0] * unit
        last = stamps[-1] * unit
        start = first if container.start_time is None else min(container.start_time / av.time_base, first)
        end = max(last + (durations[stamps[-1]] * unit or 1 / rate), others_end)
        if last < start + declared < end:
            end = start + declared
        if len(packets) == stream.frames or _is_whole_matroska(attachment):  # so its last frame is held to the end
            end = max(end, declared)
        timeline = Timeline.of([stamp * unit - start for stamp in stamps], end - start, rate)
    else:  # a bare stream gives only the order of its frames
        stamps = []
        timeline = Timeline.at_rate(len(packets), rate)
        end = max(timeline.duration, others_end)
    notes = []
    if declared > end + NEAR:
        notes.append(f"{attachment.name} ends early; only its first {timeline.duration:.1f} seconds were read.")
    speech = attachment.speech
    if container.streams.audio and (speech is None or speech.problem):
        why = f" {speech.problem}" if speech else ""
        notes.append(f"The model sees {attachment.name} but does not hear its sound.{why}")
    return Video(
        attachment=attachment,
        display=display,
        timeline=timeline,
        notes=tuple(notes),
        codec=stream.codec.canonical_name,
        length=len(stamps or packets),
        stamps=stamps,
        keys=sorted(packet.stamp for packet in packets if packet.key and packet.stamp is not None),
        has_sound=bool(container.streams.audio),
    )


def _declared_seconds(container: InputContainer, stream: VideoStream) -> float:
    """Some formats count them from the first frame, and others from time zero."""
    if not stream.duration:
        return (container.duration or 0) / av.time_base
    tracks = [stream, *container.streams.audio]
    return max(float((track.duration or 0) * (track.time_base or 0)) for track in tracks)


def _is_whole_matroska(attachment: Attachment) -> bool:
    """Matroska does not count its frames, but it does count its bytes."""
    with attachment.open() as file:
        before, found, after = file.read(128).partition(_SEGMENT)
        return bool(found) and len(before + found) + 7 + int.from_bytes(after[:7]) <= file.seek(0, os.SEEK_END)


@dataclass(frozen=True, kw_only=True)
class FrameList(Attachment):
    """It has no bytes of its own."""

    pictures: tuple[Attachment, ...]
    rate: float  # frames a second

    @cached_property
    def digest(self) -> str:
        return hashlib.sha256(repr((self.rate, [picture.digest for picture in self.pictures])).encode()).hexdigest()


@dataclass(frozen=True)
class Slides:
    attachment: FrameList
    size: Size  # of the first frame, to which the others are scaled
    timeline: Timeline
    notes: tuple[str, ...] = ()

    def frames(self, indices: Sequence[int], size: Size) -> Iterator[tuple[float, np.ndarray]]:
        for index in indices:
            yield self.timeline.time_of(index), _still(self.attachment.pictures[index]).pixels(size)


def open_slides(attachment: FrameList) -> Slides:
    timeline = Timeline.at_rate(len(attachment.pictures), attachment.rate)
    return Slides(attachment, _still(attachment.pictures[0]).size, timeline)


def _still(frame: Attachment) -> Picture:
    if not isinstance(picture := open_picture(frame), Picture):
        raise MediaError(f"{frame.name} is not a still picture: send each frame as a JPEG, PNG or WebP.")
    return picture
