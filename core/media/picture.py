"""Still and animated pictures, through Pillow."""

import math
import re
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass
from itertools import accumulate

import numpy as np
import pi_heif
from PIL import ExifTags, Image, ImageOps, ImageSequence, UnidentifiedImageError

from core.media.colour import BT709, ColourSpace, ColourTags, Profile, spans_colours
from core.media.limits import DECODING, limits
from core.media.pixels import HUGE_PIXELS, Size, resized
from core.media.timeline import Timeline
from core.request.errors import MediaError
from core.request.groups import DETAIL_LEVELS, Detail
from core.request.request import Attachment

MIN_FRAME_COST = 100_000  # pixels that a tiny frame counts as
FORMATS = ("JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF", "AVIF", "HEIF")
_ANIMATED = ("GIF", "WEBP", "PNG", "AVIF")
# Pillow does not pass on these formats' colour tags: a code for the primaries, then one for the transfer curve.
_TAGS = {"PNG": re.compile(rb"\0\0\0\x04cICP(.)(.)", re.DOTALL), "AVIF": re.compile(rb"colrnclx\0(.)\0(.)", re.DOTALL)}
HEADER_BYTES = 200_000
STRIP_ASPECT = 3  # a phone's screen is under this
STRIP_LENGTH = 2000
REGION_BUDGETS = 2
PAGE_BUDGETS = 3  # print needs more pixels than a photograph does
_TIFF = (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+")
READABLE_SCALE = 0.6  # text of 16 pixels then has about 10

pi_heif.register_heif_opener()
Image.MAX_IMAGE_PIXELS = limits().picture_pixels


@contextmanager
def _opened(attachment: Attachment) -> Iterator[Image.Image]:
    try:
        with attachment.open() as file, closing(Image.open(file, formats=FORMATS)) as image:
            if attachment.page:
                _turn_to(attachment, image)
            if image.width * image.height > limits().picture_pixels:
                raise Image.DecompressionBombError
            with DECODING.holding(image.width * image.height):  # even to read a PNG's EXIF decodes it
                yield image
    except Image.DecompressionBombError as error:
        raise MediaError(
            f"{attachment.name} has over {limits().picture_pixels // 10**6} megapixels: scale it down first."
        ) from error
    except UnidentifiedImageError:
        raise
    except (OSError, ValueError, SyntaxError, EOFError, RuntimeError, IndexError, TypeError) as error:  # by format
        raise MediaError(f"{attachment.name} is cut off or damaged: save or export it again.") from error


def tiff_pages(attachment: Attachment) -> int:
    """0 for any other file."""
    with attachment.open() as file:
        if file.read(4) not in _TIFF:
            return 0
    with suppress(UnidentifiedImageError), _opened(attachment) as image:
        return sum(1 for _ in _pages(attachment, image))
    return 0


def _pages(attachment: Attachment, image: Image.Image) -> Iterator[Image.Image]:
    """A TIFF may also hold masks, and small copies of a page."""
    for number, frame in enumerate(ImageSequence.Iterator(image)):
        if number >= limits().pages:
            raise MediaError(f"{attachment.name} has over {limits().pages:,} pages: cut out the part that matters.")
        if not number or not getattr(frame, "tag_v2", {}).get(ExifTags.Base.NewSubfileType, 0) & 0b101:
            yield frame


def _turn_to(attachment: Attachment, image: Image.Image) -> None:
    if not any(number == attachment.page for number, _ in enumerate(_pages(attachment, image), 1)):
        raise MediaError(f"{attachment.name} has no page {attachment.page}.")


def is_strip(size: Size) -> bool:
    """Whether a picture is so tall or wide that text in it is lost when it is scaled to a usual budget."""
    return max(size) >= max(STRIP_ASPECT * min(size), STRIP_LENGTH)


@dataclass(frozen=True)
class Picture:
    attachment: Attachment
    whole: Size  # upright, before any region is cut from it
    notes: tuple[str, ...]

    @property
    def size(self) -> Size:
        left, top, right, bottom = self.attachment.region or (0, 0, *self.whole)
        return Size(right - left, bottom - top)

    def budget(self, detail: Detail) -> int:
        """A region or a tile is looked at for its small things, and so gets more."""
        budgets = PAGE_BUDGETS if self.attachment.page else REGION_BUDGETS if self.attachment.region else 1
        tokens = detail.scaled(budgets * DETAIL_LEVELS[(self.attachment.detail or "normal").title()]).picture_tokens
        assert tokens
        return tokens

    def notes_at(self, seen: Size) -> list[str]:
        """Returns the notes for a model that gets the picture at this size."""
        scale = max(seen) / max(self.size)
        name = self.attachment.name
        if scale >= READABLE_SCALE or not (self.attachment.region or is_strip(self.whole)):
            return list(self.notes)
        cure = "raise Detail, or choose a smaller region" if self.attachment.region else "send it without detail low"
        return [*self.notes, f"At this token budget, {name} is scaled down too far for small text to be read: {cure}."]

    def pixels(self, size: Size) -> np.ndarray:
        with _opened(self.attachment) as image:
            colours = _colour_space(self.attachment, image)
            if image.width * image.height > HUGE_PIXELS and not self.attachment.region:
                image.draft(None, (2 * max(size), 2 * max(size)))
            ImageOps.exif_transpose(image, in_place=True)
            return resized(self.cropped(image), size, colours)

    def cropped(self, image: Image.Image) -> Image.Image:
        """A fax has fewer pixels than its true shape."""
        if not (region := self.attachment.region):
            return image
        across, down = image.width / self.whole.width, image.height / self.whole.height
        left, top, right, bottom = region
        return image.crop((int(left * across), int(top * down), math.ceil(right * across), math.ceil(bottom * down)))


@dataclass(frozen=True)
class Animation:
    """An animated GIF, WebP, PNG or AVIF, which counts as a video."""

    attachment: Attachment
    size: Size
    timeline: Timeline
    notes: tuple[str, ...]
    length: int  # in frames
    ordinary: bool  # whether all browsers show it as it is seen here

    def frames(self, indices: Sequence[int], size: Size) -> Iterator[tuple[float, np.ndarray]]:
        with _opened(self.attachment) as image:
            colours = _colour_space(self.attachment, image)
            for index in indices:
                image.seek(min(index, self.length - 1))
                yield self.timeline.time_of(index), resized(ImageOps.exif_transpose(image), size, colours)


def open_picture(attachment: Attachment) -> Picture | Animation | None:
    """None if the bytes are in no picture format."""
    try:
        with _opened(attachment) as image:
            if image.format in _ANIMATED and getattr(image, "is_animated", False):
                return _open_animation(attachment, image)
            size = _true_size(image)
            paged = image.format == "TIFF" and not attachment.page and len(list(_pages(attachment, image))) > 1
            notes = (f"Only the first page of {attachment.name} was read: send it as a file.",) if paged else ()
            return Picture(attachment, size, notes)
    except UnidentifiedImageError:
        return None


def _orientation(image: Image.Image) -> int:
    return image.getexif().get(ExifTags.Base.Orientation, 1)


def _true_size(image: Image.Image) -> Size:
    """A TIFF's pixels need not be square."""
    width, height = _upright_size(image)
    across, down = map(float, image.info.get("dpi") or image.info.get("resolution") or (1, 1))
    if image.format != "TIFF" or not (across > 0 and down > 0 and 1 / 8 < across / down < 8):
        return Size(width, height)
    aspect = down / across if _orientation(image) in (5, 6, 7, 8) else across / down
    return Size(round(width / min(aspect, 1)), round(height * max(aspect, 1)))


def _upright_size(image: Image.Image) -> Size:
    sideways = image.format != "TIFF" and _orientation(image) in (5, 6, 7, 8)  # Pillow has turned a TIFF's size already
    return Size(image.height, image.width) if sideways else Size(image.width, image.height)


def _colour_space(attachment: Attachment, image: Image.Image) -> ColourSpace | None:
    """What the file says that its colours are. In a PNG, tags come before a profile; in other formats, after it."""
    tags = _tags(attachment, image)
    if tags and image.format == "PNG":
        return tags
    if isinstance(profile := image.info.get("icc_profile"), bytes):
        return Profile(profile)
    if image.format == "PNG" and "srgb" not in image.info:
        return _png_gamma(image)
    return tags


def _tags(attachment: Attachment, image: Image.Image) -> ColourTags | None:
    if codes := image.info.get("nclx_profile"):
        return ColourTags.from_codes(codes["color_primaries"], codes["transfer_characteristics"])
    if image.format not in _TAGS:
        return None
    with attachment.open() as file:
        found = _TAGS[image.format].search(file.read(HEADER_BYTES))
    return ColourTags.from_codes(ord(found[1]), ord(found[2])) if found else None


def _png_gamma(image: Image.Image) -> ColourTags | None:
    """The colour space of a PNG's older chunks. Programs write a gamma of 1/2.2 when they mean sRGB."""
    if not (gamma := image.info.get("gamma")):
        return None
    primaries = image.info.get("chromaticity", BT709)
    return ColourTags(primaries if spans_colours(primaries) else BT709, "srgb" if 0.45 <= gamma <= 0.46 else 1 / gamma)


def _open_animation(attachment: Attachment, image: Image.Image) -> Animation:
    size = _upright_size(image)
    colours = _colour_space(attachment, image)
    ordinary = _orientation(image) == 1 and not (isinstance(colours, ColourTags) and colours.hdr)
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
    timeline = Timeline.of(times, duration, 1000 / delays[0])
    return Animation(attachment, size, timeline, notes, len(delays), ordinary)


def _check_length(attachment: Attachment, image: Image.Image, frames: int) -> None:
    if frames * max(image.width * image.height, MIN_FRAME_COST) > limits().animation_pixels:
        raise MediaError(f"{attachment.name} is too long an animation: convert it to MP4.")
