"""Still and animated pictures, through Pillow."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from itertools import accumulate

import numpy as np
import pi_heif
from PIL import ExifTags, Image, ImageOps, ImageSequence, UnidentifiedImageError

from core.attachment import Attachment
from core.errors import MediaError
from core.media.limits import limits
from core.media.pixels import Size, resized
from core.media.timeline import Timeline
from core.request import Detail

DRAFT_PIXELS = 50_000_000  # a larger JPEG is decoded at a fraction of its size
LEAST_FRAME_COST = 100_000  # pixels that a tiny frame counts as
FORMATS = ("JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF", "AVIF", "HEIF")
_ANIMATED = ("GIF", "WEBP", "PNG", "AVIF")

pi_heif.register_heif_opener()
Image.MAX_IMAGE_PIXELS = limits().picture_pixels


@contextmanager
def _opened(attachment: Attachment) -> Iterator[Image.Image]:
    try:
        with attachment.open() as file, Image.open(file, formats=FORMATS) as image:
            if image.width * image.height > limits().picture_pixels:
                raise Image.DecompressionBombError
            yield image
    except Image.DecompressionBombError as error:
        raise MediaError(
            f"{attachment.name} has over {limits().picture_pixels // 10**6} megapixels: scale it down first."
        ) from error
    except UnidentifiedImageError:
        raise
    except (OSError, ValueError, SyntaxError, EOFError, RuntimeError, IndexError, TypeError) as error:  # by format
        raise MediaError(f"{attachment.name} is cut off or damaged: save or export it again.") from error


@dataclass(frozen=True)
class Picture:
    attachment: Attachment
    size: Size  # upright
    notes: tuple[str, ...]

    def budget(self, detail: Detail) -> int:
        assert detail.picture_tokens
        return detail.picture_tokens

    def pixels(self, size: Size) -> np.ndarray:
        with _opened(self.attachment) as image:
            if image.width * image.height > DRAFT_PIXELS:
                image.draft(None, (2 * max(size), 2 * max(size)))
            ImageOps.exif_transpose(image, in_place=True)
            return resized(image, size)


@dataclass(frozen=True)
class Animation:
    """An animated GIF, WebP, PNG or AVIF, which counts as a video."""

    attachment: Attachment
    size: Size
    timeline: Timeline
    notes: tuple[str, ...]

    def frames(self, indices: Sequence[int], size: Size) -> Iterator[tuple[float, np.ndarray]]:
        with _opened(self.attachment) as image:
            for index in indices:
                image.seek(index)
                yield self.timeline.times[index], resized(image, size)


def open_picture(attachment: Attachment) -> Picture | Animation | None:
    """None if the bytes are in no picture format."""
    try:
        with _opened(attachment) as image:
            if image.format in _ANIMATED and getattr(image, "is_animated", False):
                return _open_animation(attachment, image)
            paged = image.format == "TIFF" and getattr(image, "is_animated", False)
            notes = (f"Only the first page of {attachment.name} was read.",) if paged else ()
            # Pillow reports a TIFF's size already turned.
            sideways = image.format != "TIFF" and image.getexif().get(ExifTags.Base.Orientation) in (5, 6, 7, 8)
            return Picture(attachment, Size(*image.size[:: -1 if sideways else 1]), notes)
    except UnidentifiedImageError:
        return None


def _open_animation(attachment: Attachment, image: Image.Image) -> Animation:
    delays: list[float] = []
    notes: tuple[str, ...] = ()
    with suppress(OSError, IndexError):  # damage is met again below
        _check_length(attachment, image, getattr(image, "n_frames", 0))
    try:
        for frame in ImageSequence.Iterator(image):
            _check_length(attachment, image, len(delays))
            frame.load()
            delay = frame.info.get("duration", 0)
            delays.append(delay if delay > 10 else 100)  # as browsers play it
    except (OSError, IndexError):
        if not delays:
            raise
        notes = (f"{attachment.name} ends early; only its first {sum(delays) / 1000:.1f} seconds were read.",)
    *times, duration = (time / 1000 for time in accumulate(delays, initial=0))
    return Animation(attachment, Size(*image.size), Timeline.of(times, duration, 1000 / delays[0]), notes)


def _check_length(attachment: Attachment, image: Image.Image, frames: int) -> None:
    if frames * max(image.width * image.height, LEAST_FRAME_COST) > limits().animation_pixels:
        raise MediaError(f"{attachment.name} is too long an animation: convert it to MP4.")
