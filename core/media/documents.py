"""Whatever someone attaches, as the parts of a message. Documents and recordings become text, and pictures of pages."""

import math
import mimetypes
import threading
from collections.abc import Sequence
from dataclasses import replace
from pathlib import PurePath
from typing import Any

from cachetools import LRUCache, cached

from core.media.containers import has_only_sound
from core.media.formats import document_of, format_of
from core.media.loader import Clip, check_span, find_media, unknown_format
from core.media.notation import clock_time, length_of
from core.media.paging import Contents, laid_out
from core.media.picture import Picture, is_strip
from core.media.pixels import Size
from core.media.sections import Look, Piece
from core.media.sound import open_sound
from core.media.storyboard import left_out_of, lines_of, readings_of, transcript
from core.media.text import MAX_TEXT_BYTES, decoded
from core.media.video import Video
from core.request.errors import MediaError
from core.request.request import Attachment, Message, Region

_CODE = (".ts", ".mts", ".m3u", ".m3u8", ".svg")  # text, though their registered types are media
_MEDIA = (".heic", ".heif", ".avif", ".webp", ".mkv", ".webm", ".m4a", ".flac", ".ogg")  # not registered everywhere


def parts_of(attachment: Attachment) -> list[str | Attachment]:
    return as_parts(contents_of(attachment).pieces, attachment)


def as_parts(pieces: Sequence[Piece], attachment: Attachment) -> list[str | Attachment]:
    parts: list[str | Attachment] = []
    for piece in pieces:
        if piece == Look():
            parts.append(attachment)
        elif isinstance(piece, Look):
            page = piece.page or attachment.page
            parts.append(attachment.but(page=page, region=piece.region or attachment.region, pages=None, form=None))
        elif isinstance(piece, str) and parts and isinstance(parts[-1], str):
            parts[-1] += piece
        else:
            parts.append(piece)
    return parts


def in_unicode(attachment: Attachment) -> Attachment:
    """Returns a text file whose encoding is named as UTF-8, which can be stored without the name."""
    if not attachment.encoding or contents_of(attachment).kind not in ("text", "web"):
        return attachment
    with attachment.open() as file:
        return replace(attachment, source=file.read().decode(attachment.encoding).encode("utf-8-sig"), encoding=None)


def in_words(attachment: Attachment) -> Attachment:
    """For a model that cannot see: a document as its text, and a clip as what is said in it, where there is any."""
    if attachment.form or attachment.page:
        return attachment
    contents = contents_of(attachment)
    if contents.kind == "clip":
        has_words = bool(lines_of(attachment))
    else:
        has_words = bool(contents.unit) and any(section.text.strip() for section in document_of(attachment).sections)
    return attachment.but(form="text") if has_words else attachment


def question(text: str, attachments: Sequence[Attachment]) -> Message:
    """A user's message, with its files before its text."""
    return Message("user", [*(part for attachment in attachments for part in parts_of(attachment)), text])


def with_names(messages: Sequence[Message]) -> list[Message]:
    """Puts a picture's or a clip's name before it, if it came with other files or the user speaks of it by name.

    A single picture is otherwise left as models were trained on it.
    """
    said = "\n".join(message.text for message in messages if message.role == "user")
    return [
        _named(message, said) if message.role == "user" and message.attachments else message for message in messages
    ]


def _named(message: Message, said: str) -> Message:
    has_several = len({attachment.digest for attachment in message.attachments}) > 1
    parts: list[str | Attachment] = []
    for part in message.parts:
        # A document's pages and a long picture's tiles have a heading with the name already.
        if isinstance(part, Attachment) and PurePath(part.name).suffix and (has_several or part.name in said):
            heading = f"File: {part.name}"
            if not any(isinstance(before, str) and heading in before for before in parts):
                parts.append(f"{heading}\n")
        parts.append(part)
    return replace(message, content=parts)


def notes_on_words(attachments: Sequence[Attachment]) -> list[str]:
    """Returns the notes of the files that become text. The engine gives those of pictures and frames itself."""
    every = map(contents_of, attachments)
    notes = [note for contents in every if contents.pieces != [Look()] for note in contents.notes]
    return notes + [summary_note(file) for file in attachments if file.speech and file.speech.is_summary]


def summary_note(attachment: Attachment) -> str:
    return (
        f"What is said in {attachment.name} does not fit the context, so the model reads its own summary of it. "
        "For the exact words, trim it."
    )


def _size(contents: Contents) -> int:
    embedded = (piece.source for piece in contents.pieces if isinstance(piece, Attachment))
    return 2 * len(contents.text) + sum(len(source) for source in embedded if isinstance(source, bytes)) + 100_000


@cached(LRUCache(10 * MAX_TEXT_BYTES, _size), key=lambda attachment: attachment.key, lock=threading.Lock())
def contents_of(attachment: Attachment) -> Contents:
    """Each turn of a chat brings its files again, so they are remembered."""
    if not attachment.page and format_of(attachment):
        return laid_out(document_of(attachment), attachment)
    is_media = bool(attachment.page) or _named_as_media(attachment.name)
    if not is_media and _begins_as_text(attachment):
        return laid_out(document_of(attachment), attachment)
    if has_only_sound(attachment):
        return _recording(attachment)
    if media := find_media(attachment):
        return _picture(media) if isinstance(media, Picture) else _clip(media)
    if _type_of(attachment.name).startswith("audio/") and is_media:
        raise MediaError(f"{attachment.name} is not a sound that Mull can read: use MP3, M4A, WAV, Ogg or FLAC.")
    if is_media:
        raise unknown_format(attachment)
    return laid_out(document_of(attachment), attachment)


def forget(attachment: Attachment) -> None:
    """For a file that is read once, and must not stay in memory."""
    remembering: Any
    for remembering in (contents_of, document_of):
        with remembering.cache_lock:
            remembering.cache.pop(remembering.cache_key(attachment), None)


def _type_of(name: str) -> str:
    return mimetypes.guess_type(f"file{PurePath(name).suffix.lower()}")[0] or ""


def _named_as_media(name: str) -> bool:
    """An error page that was saved as `cat.jpg` must not pass for a document."""
    suffix = PurePath(name).suffix.lower()
    return suffix in _MEDIA or (suffix not in _CODE and _type_of(name).startswith(("image/", "video/", "audio/")))


def _begins_as_text(attachment: Attachment) -> bool:
    """Text that happens to begin with a format's mark, such as `BM`, would look like a damaged picture."""
    with attachment.open() as file:
        start = file.read(4096)
    return bool(start and decoded(start))


def _picture(picture: Picture) -> Contents:
    attachment = picture.attachment
    size = picture.size
    summary = f"{size.width} × {size.height}" + (" region" if attachment.region else "")
    tiles = [] if attachment.detail == "low" else tiles_of(size, attachment.region)
    if not tiles:
        return Contents("picture", [Look()], summary, picture.notes, size)
    way = "top to bottom" if size.height > size.width else "left to right"
    pieces: list[Piece] = [f"File: {attachment.name}, in {len(tiles)} overlapping tiles from {way}\n"]
    for tile in tiles:
        pieces += [Look(region=tile), "\n"]
    return Contents("picture", pieces, f"{summary}, in {len(tiles)} tiles", picture.notes, size)


def _clip(clip: Clip) -> Contents:
    attachment = clip.attachment
    duration = clip.timeline.duration
    has_sound = isinstance(clip, Video) and clip.has_sound
    contents = Contents("clip", [Look()], length_of(duration), clip.notes, clip.size, duration, has_sound)
    if attachment.form != "text":
        return contents
    unseen = f"The model reads what is said in {attachment.name}, but does not see it."
    words = _transcript(attachment, duration, [*clip.notes, "Its pictures are left out."])
    return replace(contents, pieces=[words], notes=[*clip.notes, unseen])


def _recording(attachment: Attachment) -> Contents:
    name = attachment.name
    sound = open_sound(attachment)
    if sound is None:
        raise MediaError(f"{name} is damaged, or uses a codec that Mull cannot decode: convert it to MP3 or WAV.")
    check_span(attachment, sound.duration)
    notes = list(sound.notes)
    if attachment.speech and not lines_of(attachment):
        notes.append(f"No speech was found in {name}, and the model cannot hear other sounds.")
    pieces = [_transcript(attachment, sound.duration, sound.notes)]
    return Contents("sound", pieces, length_of(sound.duration), notes, duration=sound.duration, has_sound=True)


def _transcript(attachment: Attachment, duration: float, notes: Sequence[str]) -> str:
    start, end = attachment.span or (0, duration)
    heading = f"File: {attachment.name}, what is said from {clock_time(start)} to {clock_time(min(end, duration))}"
    said = transcript(lines_of(attachment)) or "(no speech)"
    return f"{heading}\n{said}\n{readings_of(attachment)}{left_out_of(attachment, notes)}\n"


MIN_LENGTH = 800  # pixels along the picture, so that a narrow one does not become many small tiles
OVERLAP = 64  # so that a line of text that one tile cuts through is whole in the next
MAX_TILES = 24


def tiles_of(size: Size, within: Region | None = None) -> list[Region]:
    """Cut a very tall or wide picture, such as a long screenshot, into tiles whose text can still be read.

    Returns nearly square tiles in reading order, or none for a picture of a usual shape.
    """
    if not is_strip(size):
        return []
    length = max(size)
    count = min(math.ceil((length - OVERLAP) / (max(min(size), MIN_LENGTH) - OVERLAP)), MAX_TILES)
    cuts = [round(number * (length - OVERLAP) / count) for number in range(count + 1)]
    left, top, right, bottom = within or (0, 0, *size)
    if size.height > size.width:
        return [(left, top + cuts[n], right, top + cuts[n + 1] + OVERLAP) for n in range(count)]
    return [(left + cuts[n], top, left + cuts[n + 1] + OVERLAP, bottom) for n in range(count)]
