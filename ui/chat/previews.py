"""What the page shows of an attachment: something that every browser can display, the way up that the model sees it."""

import math
from fractions import Fraction
from pathlib import Path

import av
from PIL import Image

from core.attachment import Attachment
from core.media.loader import open_media
from core.media.picture import Animation, Picture
from core.media.pixels import Size
from core.media.video import Video

PICTURE_SIDE, VIDEO_SIDE, VIDEO_FRAMES = 1280, 480, 32
_PLAYABLE = {".mp4": ("h264", "av1", "vp9"), ".m4v": ("h264",), ".mov": ("h264",), ".webm": ("vp8", "vp9", "av1")}


def preview(path: Path) -> Path:
    """A file beside the upload, or the upload itself. Raises `MediaError` for one that cannot be used."""
    media = open_media(Attachment.from_path(path))
    suffix = path.suffix.lower()
    if isinstance(media, Picture):
        target = path.with_name(f"{path.stem[:100]}.preview.jpg")
        Image.fromarray(media.pixels(_at_most(media.size, PICTURE_SIDE))).save(target, quality=88)
        return target
    if (
        suffix in (".gif", ".webp", ".png", ".avif")
        if isinstance(media, Animation)
        else media.codec in _PLAYABLE.get(suffix, ())
    ):
        return path
    return _slideshow(media, path.with_name(f"{path.stem[:100]}.preview.webm"))


def _at_most(size: Size, side: int, multiple: int = 1) -> Size:
    scale = min(1, side / max(size))
    return Size(*(math.ceil(length * scale / multiple) * multiple for length in size))


def _slideshow(clip: Video | Animation, target: Path) -> Path:
    """A few frames at their true times, for a codec that browsers may lack."""
    size, unit = _at_most(clip.size, VIDEO_SIDE, multiple=2), Fraction(1, 1000)
    with av.open(target, "w") as container:
        stream = container.add_stream("libvpx", options={"deadline": "realtime", "crf": "12", "b": "2M"})
        assert isinstance(stream, av.VideoStream)
        stream.width, stream.height, stream.codec_context.time_base = *size, unit
        indices = clip.timeline.spread(min(VIDEO_FRAMES, len(clip.timeline.times)))
        for stamp, pixels in {round(time * 1000): pixels for time, pixels in clip.frames(indices, size)}.items():
            frame = av.VideoFrame.from_ndarray(pixels, format="rgb24")
            frame.pts, frame.time_base = stamp, unit
            container.mux(stream.encode(frame))
        container.mux(stream.encode())
    return target
