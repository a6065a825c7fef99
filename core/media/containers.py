"""Open a video or a sound file with PyAV."""

import contextlib
from collections.abc import Iterator
from typing import Any

import av
from av.container import InputContainer
from av.stream import Disposition, Stream
from av.video.stream import VideoStream

from core.media.limits import limits
from core.request.request import Attachment

# Self-contained formats only: a playlist or a concat script could make the decoder open other files.
_VIDEO_FORMATS = "mov,matroska,avi,mpegts,mpeg,flv,asf,ogg,ivf,mxf,h264,hevc,m4v,yuv4mpegpipe"
_SOUND_FORMATS = "mp3,wav,w64,flac,aac,aiff,caf,amr"


def pixel_bound() -> dict[str, str]:
    """An option for decoders too, since a stream may change its size."""
    return {"max_pixels": str(limits().frame_pixels)}


@contextlib.contextmanager
def open_container(attachment: Attachment) -> Iterator[InputContainer]:
    options = {"format_whitelist": f"{_VIDEO_FORMATS},{_SOUND_FORMATS}", **pixel_bound()}
    with attachment.open() as file, av.open(file, "r", options=options, metadata_errors="ignore") as container:
        yield container


def moving_tracks(container: InputContainer) -> list[VideoStream]:
    """A song's cover is none."""
    return [track for track in container.streams.video if not track.disposition & Disposition.attached_pic]


def has_only_sound(attachment: Attachment) -> bool:
    with contextlib.suppress(av.FFmpegError, OSError), open_container(attachment) as container:
        return bool(container.streams.audio) and not moving_tracks(container)
    return False


def packets_of(container: InputContainer, *streams: Stream) -> Iterator["av.Packet[Any]"]:
    """As far as the file can be read."""
    with contextlib.suppress(av.FFmpegError):
        yield from (packet for packet in container.demux(streams) if packet.size and not packet.is_corrupt)


def start_of(container: InputContainer) -> float:
    """Returns the time in the file, in seconds, at which a player's clock begins."""
    return (container.start_time or 0) / av.time_base
