"""Small pictures that travel inside a page's data."""

import base64
import io
import threading

import numpy as np
from cachetools import LRUCache, cached
from PIL import Image

from core.media.documents import contents_of, parts_of
from core.media.loader import open_media
from core.media.picture import Picture
from core.media.pixels import at_most
from core.media.storyboard import LONG_SECONDS, is_long, scenes_of
from core.request.request import Attachment

SIDE = 160
STILL_SIDE = 1600
STRIP_FRAMES = 8
MAX_SCENES = 40


def data_url(pixels: np.ndarray, *, exact: bool = False) -> str:
    kind = "png" if exact else "jpeg"
    file = io.BytesIO()
    Image.fromarray(pixels).save(file, kind, quality=85, compress_level=1)
    return f"data:image/{kind};base64,{base64.b64encode(file.getvalue()).decode()}"


def thumbnail(attachment: Attachment, side: int = SIDE) -> str | None:
    """Of a picture or its first tile, of a clip's first frame, or of a PDF's first page."""
    contents = contents_of(attachment)
    if contents.kind == "pages":
        attachment = attachment.but(page=min(contents.sections), pages=None)
    elif contents.kind == "picture":
        attachment = next(part for part in parts_of(attachment) if isinstance(part, Attachment))
    elif contents.kind != "clip":
        return None
    return _frames(attachment, 1, side)[0][1]


def still(attachment: Attachment, side: int = STILL_SIDE) -> Attachment:
    """A picture, a page, or the first frame of a clip's stretch, as a JPEG of its own."""
    media = open_media(attachment)
    size = at_most(media.size, side)
    pixels = media.pixels(size) if isinstance(media, Picture) else next(media.frames(media.timeline.spread(1), size))[1]
    Image.fromarray(pixels).save(file := io.BytesIO(), "jpeg", quality=90)
    return Attachment(file.getvalue(), attachment.name)


def frame_at(clip: Attachment, seconds: float, side: int = STILL_SIDE) -> Attachment:
    return still(clip.but(span=(seconds, seconds + 0.5)), side)


def scene_strip(attachment: Attachment) -> list[tuple[float, str]]:
    """Returns times and small frames from all of a clip, trimmed or not: a long one's scenes, or evenly spaced ones."""
    whole = attachment.but(span=None)
    contents = contents_of(whole)
    if contents.kind != "clip":
        return []
    return _frames(whole, MAX_SCENES if contents.duration > LONG_SECONDS else STRIP_FRAMES, SIDE)


def _characters(frames: list[tuple[float, str]]) -> int:
    return sum(len(url) for _, url in frames)


@cached(
    LRUCache(20_000_000, _characters),
    key=lambda attachment, count, side: (attachment.identity, count, side),
    lock=threading.Lock(),
)
def _frames(attachment: Attachment, count: int, side: int) -> list[tuple[float, str]]:
    media = open_media(attachment)
    size = at_most(media.size, side)
    if isinstance(media, Picture):
        return [(0, data_url(media.pixels(size)))]
    indices = scenes_of(media).max_distinct(count) if count > 1 and is_long(media) else media.timeline.spread(count)
    return [(time, data_url(pixels)) for time, pixels in media.frames(indices, size)]
