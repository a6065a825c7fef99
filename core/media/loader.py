"""Open an attachment as whatever its bytes say it is."""

from dataclasses import replace

from core.media.pdf.file import is_pdf, open_page
from core.media.picture import Animation, Picture, open_picture
from core.media.video import FrameList, Slides, Video, open_slides, open_video
from core.request.errors import MediaError
from core.request.request import Attachment

Clip = Video | Animation | Slides
MAX_ASPECT = 200


def open_media(attachment: Attachment) -> Picture | Clip:
    """Learn the kind, size and times. Pixels are decoded later, at the size that a model wants."""
    if (media := find_media(attachment)) is None:
        raise unknown_format(attachment)
    return media


def unknown_format(attachment: Attachment) -> MediaError:
    return MediaError(
        f"{attachment.name} is not a picture or a video that Mull can read: "
        "use JPEG, PNG, WebP, GIF, BMP, TIFF, AVIF or HEIC, or a video such as MP4, MOV, WebM or MKV."
    )


def find_media(attachment: Attachment) -> Picture | Clip | None:
    """None if the bytes are something else."""
    media = open_slides(attachment) if isinstance(attachment, FrameList) else _open_file(attachment)
    if isinstance(media, Picture):
        _check_region(media)
    if media and max(media.size) > MAX_ASPECT * min(media.size):
        raise MediaError(
            f"{attachment.name} is {media.size.width} by {media.size.height}, "
            f"over {MAX_ASPECT} times as long as wide: crop it."
        )
    if isinstance(media, Clip) and attachment.span:
        check_span(attachment, media.timeline.duration)
        return replace(media, timeline=media.timeline.within(attachment.span))
    return media


def check_span(attachment: Attachment, duration: float) -> None:
    start, end = attachment.span or (0, duration)
    if attachment.span and not 0 <= start < min(end, duration):
        raise MediaError(
            f"{attachment.name} has nothing from {start:g} to {end:g} s: "
            f"choose a range within its {duration:.1f} seconds."
        )


def _check_region(picture: Picture) -> None:
    width, height = picture.whole
    left, top, right, bottom = picture.attachment.region or (0, 0, width, height)
    if not (0 <= left < right <= width and 0 <= top < bottom <= height):
        raise MediaError(
            f"{picture.attachment.name} has no region from ({left}, {top}) to ({right}, {bottom}): "
            f"choose one within its {width} by {height} pixels."
        )


def _open_file(attachment: Attachment) -> Picture | Clip | None:
    with attachment.open() as file:
        start = file.read(12)
    if not start:
        raise MediaError(f"{attachment.name} is empty: save it again.")
    is_page = attachment.page and is_pdf(attachment)
    media = open_page(attachment) if is_page else open_picture(attachment) or open_video(attachment)
    if media is None and start[4:8] == b"ftyp":
        raise MediaError(f"{attachment.name} is cut off or damaged, and its index is lost: copy or export it again.")
    return media
