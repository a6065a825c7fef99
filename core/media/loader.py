"""Open an attachment as whatever its bytes say it is."""

from dataclasses import replace

from core.media.pdf import open_page
from core.media.picture import Animation, Picture, open_picture
from core.media.slides import FrameList, Slides, open_slides
from core.media.video import Video, open_video
from core.request.attachment import Attachment
from core.request.errors import MediaError

Clip = Video | Animation | Slides
MAX_ASPECT = 200


def open_media(attachment: Attachment) -> Picture | Clip:
    """Learn the kind, size and times. Pixels are decoded later, at the size that a model wants."""
    if (media := find_media(attachment)) is None:
        raise MediaError(
            f"{attachment.name} is not a picture or a video that Mull can read: "
            "use JPEG, PNG, WebP, GIF, BMP, TIFF, AVIF or HEIC, or a video such as MP4, MOV, WebM or MKV."
        )
    return media


def find_media(attachment: Attachment) -> Picture | Clip | None:
    """None if the bytes are something else."""
    media = open_slides(attachment) if isinstance(attachment, FrameList) else _open_file(attachment)
    if media and max(media.size) > MAX_ASPECT * min(media.size):
        raise MediaError(
            f"{attachment.name} is {media.size.width} by {media.size.height}, "
            f"over {MAX_ASPECT} times as long as wide: crop it."
        )
    if not attachment.span or not isinstance(media, Clip):
        return media
    start_time, end_time = attachment.span
    if not 0 <= start_time < min(end_time, media.timeline.duration):
        raise MediaError(
            f"{attachment.name} has nothing from {start_time:g} to {end_time:g} s: "
            f"choose a range within its {media.timeline.duration:.1f} seconds."
        )
    return replace(media, timeline=media.timeline.within(attachment.span))


def _open_file(attachment: Attachment) -> Picture | Clip | None:
    with attachment.open() as file:
        start = file.read(12)
    if not start:
        raise MediaError(f"{attachment.name} is empty: save it again and attach that.")
    media = open_page(attachment) if attachment.page else open_picture(attachment) or open_video(attachment)
    if media is None and start[4:8] == b"ftyp":
        raise MediaError(f"{attachment.name} is cut off or damaged, and its index is lost: copy or export it again.")
    return media
