"""Small pictures that travel inside a page's data."""

import base64
import io
import threading
from dataclasses import replace

import numpy as np
from cachetools import LRUCache, cached
from PIL import Image

from core.media.documents import contents_of
from core.media.loader import open_media
from core.media.picture import Picture
from core.media.pixels import at_most
from core.request.attachment import Attachment

SIDE = 160
STRIP_FRAMES = 8


def data_url(pixels: np.ndarray, *, exact: bool = False) -> str:
    kind = "png" if exact else "jpeg"
    file = io.BytesIO()
    Image.fromarray(pixels).save(file, kind, quality=85, compress_level=1)
    return f"data:image/{kind};base64,{base64.b64encode(file.getvalue()).decode()}"


def thumbnail(attachment: Attachment, side: int = SIDE) -> str | None:
    """Of a picture, a clip's first frame or a PDF's first page."""
    kind = contents_of(attachment).kind
    return None if kind == "text" else _frames(replace(attachment, page=1) if kind == "pdf" else attachment, 1, side)[0]


def filmstrip(attachment: Attachment) -> list[str]:
    """From all of a clip, trimmed or not."""
    return _frames(replace(attachment, span=None), STRIP_FRAMES, SIDE)


@cached(
    LRUCache(20_000_000, lambda urls: sum(map(len, urls))),
    key=lambda attachment, count, side: (attachment.identity, count, side),
    lock=threading.Lock(),
)
def _frames(attachment: Attachment, count: int, side: int) -> list[str]:
    media = open_media(attachment)
    size = at_most(media.size, side)
    if isinstance(media, Picture):
        return [data_url(media.pixels(size))]
    return [data_url(pixels) for _, pixels in media.frames(media.timeline.spread(count), size)]
