"""The sound of a recording or a clip, through PyAV. It is decoded as it is needed, so an hour takes no more memory."""

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass

import av
import numpy as np
from av.audio.stream import AudioStream
from av.container import InputContainer
from av.stream import Disposition

from core.media.containers import open_container, packets_of, start_of
from core.media.limits import limits
from core.media.notation import clock_time, length_of
from core.request.errors import MediaError
from core.request.request import Attachment

RATE = 16_000  # samples a second, as speech models take them
MIN_GAP = 0.2  # seconds; where the file has no sound for longer, silence is put in
UNDECLARED_PACKETS = 500_000  # a file that does not say how long it is must be counted, which takes about a second


@dataclass(frozen=True)
class Sound:
    attachment: Attachment
    duration: float
    notes: tuple[str, ...]

    def samples(self, start: float, end: float) -> Iterator[np.ndarray]:
        """Yields stereo float32, [samples, 2], in short pieces, which run on from `start` by a player's clock."""
        with open_container(self.attachment) as container:
            stream = _main_track(container)
            assert stream
            zero = start_of(container)
            if start > 2:
                with contextlib.suppress(av.FFmpegError):
                    container.seek(int((zero + start - 2) * av.time_base))
            position = round(start * RATE)
            last = round(end * RATE)
            for time, piece in _decoded(container, stream):
                offset = 0 if time is None else round((time - zero) * RATE) - position
                if offset > MIN_GAP * RATE:
                    for _ in range(min(offset, last - position) // RATE):
                        yield np.zeros((RATE, 2), np.float32)
                    position += offset - offset % RATE
                    piece = np.concatenate([np.zeros((offset % RATE, 2), np.float32), piece])
                elif offset < 0 and position == round(start * RATE):  # decoding began before the start
                    piece = piece[-offset:]
                if position >= last:
                    return
                yield piece[: last - position]
                position += len(piece)


def _decoded(container: InputContainer, stream: AudioStream) -> Iterator[tuple[float | None, np.ndarray]]:
    """Yields each frame's time and its samples. A damaged frame is passed over."""
    resamplers: dict[tuple[str, str, int], av.AudioResampler] = {}  # a broadcast may change its format midway
    for packet in packets_of(container, stream):
        with contextlib.suppress(av.FFmpegError):
            for frame in stream.codec_context.decode(packet):
                form = (frame.format.name, frame.layout.name, frame.rate)
                if form not in resamplers:
                    resamplers[form] = av.AudioResampler(
                        "flt", "mono" if frame.layout.nb_channels == 1 else "stereo", RATE
                    )
                time = None if frame.pts is None else float(frame.pts * (stream.time_base or 0))
                frame.pts = None
                for resampled in resamplers[form].resample(frame):
                    samples = np.nan_to_num(resampled.to_ndarray()).reshape(resampled.samples, -1)
                    yield time, np.broadcast_to(samples, (resampled.samples, 2))


def _main_track(container: InputContainer) -> AudioStream | None:
    tracks = [track for track in container.streams.audio if track.codec_context is not None]
    marked = [track for track in tracks if track.disposition & Disposition.default]
    return next(iter(marked or tracks), None)


def open_sound(attachment: Attachment) -> Sound | None:
    """None if the bytes have no sound that can be decoded."""
    name = attachment.name
    try:
        with open_container(attachment) as container:
            stream = _main_track(container)
            if stream is None or next(_decoded(container, stream), None) is None:
                return None
            declared = (container.duration or 0) / av.time_base
            _check_length(name, declared)
            tracks = len(container.streams.audio)
        with open_container(attachment) as container:
            duration = _true_duration(container, name, is_declared=bool(declared))
    except (av.FFmpegError, OSError):
        return None
    notes = [f"{name} has {tracks} sound tracks, and only the main one is heard."] if tracks > 1 else []
    if declared > 1.05 * duration + 2:
        notes.append(f"The sound of {name} ends early, after {length_of(duration)}.")
    return Sound(attachment, duration, tuple(notes))


def _true_duration(container: InputContainer, name: str, *, is_declared: bool) -> float:
    """A browser's recording states no length, and that of an MP3 may be a guess."""
    stream = _main_track(container)
    assert stream
    unit = float(stream.time_base or 0)
    zero = start_of(container)
    end = 0.0
    for count, packet in enumerate(packets_of(container, stream)):
        begins = end if packet.pts is None else packet.pts * unit - zero
        end = max(end, begins + (packet.duration or 0) * unit)
        _check_length(name, end)
        if count > UNDECLARED_PACKETS and not is_declared:
            raise MediaError(f"{name} is long, and does not state its length: save it again as MP3 or M4A.")
    return end


def _check_length(name: str, seconds: float) -> None:
    if seconds > limits().sound_seconds:
        most = clock_time(limits().sound_seconds)
        raise MediaError(f"{name} has more sound than the {most} that Mull listens to: cut out the part that matters.")
