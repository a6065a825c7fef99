"""Open an attachment as whatever its bytes say it is."""

from core.attachment import Attachment
from core.errors import MediaError
from core.media.picture import Animation, Picture, open_picture
from core.media.video import Video, open_video

Clip = Video | Animation
MAX_ASPECT = 200


def open_media(attachment: Attachment) -> Picture | Clip:
    """Learn the kind, size and times. Pixels are decoded later, at the size that a model wants."""
    with attachment.open() as file:
        start = file.read(12)
    if not start:
        raise MediaError(f"{attachment.name} is empty: save it again and attach that.")
    media = open_picture(attachment) or open_video(attachment)
    if media is None and start[4:8] == b"ftyp":
        raise MediaError(f"{attachment.name} is cut off or damaged, and its index is lost: copy or export it again.")
    if media is None:
        raise MediaError(
            f"{attachment.name} is not a picture or a video that Mull can read: "
            "use JPEG, PNG, WebP, GIF, BMP, TIFF, AVIF or HEIC, or a video such as MP4, MOV, WebM or MKV."
        )
    if max(media.size) > MAX_ASPECT * min(media.size):
        raise MediaError(
            f"{attachment.name} is {media.size.width} by {media.size.height}, "
            f"over {MAX_ASPECT} times as long as wide: crop it."
        )
    return media
