"""Whatever someone attaches, as the parts of a message. Text files and PDFs become text, and pictures of scans."""

import mimetypes
import re
import threading
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import PurePath
from typing import Literal

from cachetools import LRUCache, cached

from core.media.loader import Clip, find_media, open_media
from core.media.pdf import is_pdf, read_pages
from core.media.picture import Picture
from core.media.pixels import Size
from core.media.text import check_encoding, decoded, encoding_of
from core.request.attachment import Attachment
from core.request.errors import MediaError
from core.request.messages import Message

MAX_TEXT_BYTES = 10_000_000
_CODE = (".ts", ".mts", ".m3u", ".m3u8", ".svg")  # text, though their registered types are media
_MEDIA = (".heic", ".heif", ".avif", ".webp", ".mkv", ".webm")  # not every system has these registered


@dataclass(frozen=True)
class Contents:
    kind: Literal["picture", "clip", "text", "pdf"]
    parts: Sequence[str | int | None]  # text, a page to look at, or None for the file itself
    summary: str
    notes: Sequence[str] = ()
    size: Size | None = None
    duration: float = 0
    encoding: str | None = None  # in which a text file was read

    @property
    def text(self) -> str:
        return "".join(part for part in self.parts if isinstance(part, str))


def parts_of(attachment: Attachment) -> list[str | Attachment]:
    return [
        attachment if part is None else part if isinstance(part, str) else _page(attachment, part)
        for part in contents_of(attachment).parts
    ]


def in_unicode(attachment: Attachment) -> Attachment:
    """Returns a text file whose encoding is named as UTF-8, which can be stored without the name."""
    if not attachment.encoding or contents_of(attachment).kind != "text":
        return attachment
    with attachment.open() as file:
        return Attachment(file.read().decode(attachment.encoding).encode("utf-8-sig"), attachment.name)


def question(text: str, attachments: Sequence[Attachment]) -> Message:
    """A user's message, with its files before its text."""
    return Message("user", [*(part for attachment in attachments for part in parts_of(attachment)), text])


@cached(
    LRUCache(4 * MAX_TEXT_BYTES, lambda contents: len(contents.text) + 100_000),
    key=lambda attachment: (attachment.identity, attachment.name, attachment.encoding),
    lock=threading.Lock(),
)
def contents_of(attachment: Attachment) -> Contents:
    """Each turn of a chat brings its files again, so they are remembered."""
    if is_pdf(attachment) and not attachment.page:
        return _from_pdf(attachment)
    media = open_media(attachment) if _named_as_media(attachment.name) else _media_unless_text(attachment)
    if media is None:
        return _from_text(attachment)
    if isinstance(media, Picture):
        return Contents("picture", [None], f"{media.size.width} × {media.size.height}", media.notes, media.size)
    duration = media.timeline.duration
    return Contents("clip", [None], f"{duration:.1f} s", media.notes, media.size, duration)


def _named_as_media(name: str) -> bool:
    """An error page that was saved as `cat.jpg` must not pass for a document."""
    suffix = PurePath(name).suffix.lower()
    kind = mimetypes.guess_type(f"file{suffix}")[0] or ""
    return suffix in _MEDIA or (suffix not in _CODE and kind.startswith(("image/", "video/", "audio/")))


def _media_unless_text(attachment: Attachment) -> Picture | Clip | None:
    """Text that happens to begin with a format's mark, such as `BM`, looks like a damaged picture."""
    with attachment.open() as file:
        start = file.read(4096)
    return None if start and decoded(start) else find_media(attachment)


def _from_text(attachment: Attachment) -> Contents:
    with attachment.open() as file:
        data = file.read(MAX_TEXT_BYTES + 1)
    if len(data) > MAX_TEXT_BYTES:
        most = f"{MAX_TEXT_BYTES // 10**6} MB"
        raise MediaError(
            f"{attachment.name} is no picture, video or PDF, and over {most}: attach the text that matters."
        )
    if attachment.encoding:
        check_encoding(attachment.encoding)
    encoding = attachment.encoding or encoding_of(data)
    text = decoded(data, encoding)
    if text is None and attachment.encoding:
        raise MediaError(f"{attachment.name} is not text in {encoding}: name another encoding, or none.")
    if text is None:
        raise MediaError(
            f"{attachment.name} is not a file that Mull can read: save it as a PDF, plain text, a picture or a video."
        )
    text = text.rstrip("\n")
    fence = "`" * max(3, *(len(run) + 1 for run in re.findall("`+|$", text)))
    notes = []
    guessed = not attachment.encoding and not encoding.lower().startswith("utf")
    if guessed and (word := re.search(r"\w{0,12}[^\0-\x7f]\S{0,12}", text)):
        notes.append(f"{attachment.name} was read as {encoding}. If “{word[0]}” looks wrong, choose its encoding.")
    parts = [f"File: {attachment.name}\n{fence}\n{text}\n{fence}\n\n"]
    return Contents("text", parts, _counted(text.count("\n") + 1, "line"), notes, encoding=encoding)


def _from_pdf(attachment: Attachment) -> Contents:
    pages = dict(enumerate(read_pages(attachment), 1))
    scans = [number for number, page in pages.items() if page.scan]
    if not scans and not any(page.text for page in pages.values()):
        raise MediaError(f"{attachment.name} has only blank pages: check the file.")
    parts: list[str | int] = []
    for number, page in pages.items():
        heading = f"File: {attachment.name}, page {number} of {len(pages)}\n"
        parts += [heading, number, "\n\n"] if page.scan else [f"{heading}{page.text or '(blank)'}\n\n"]
    unseen = [str(number) for number, page in pages.items() if page.has_pictures and not page.scan]
    where = f"page {unseen[0]}" if len(unseen) == 1 else f"{len(unseen)} pages"
    notes = []
    if unseen:
        notes.append(f"The model reads the text of {attachment.name}, but does not see the pictures on {where}.")
    summary = _counted(len(pages), "page") + (", scanned" if len(scans) == len(pages) else f", {len(scans)} scanned")
    return Contents("pdf", [1] if scans == [1] == list(pages) else parts, summary.removesuffix(", 0 scanned"), notes)


def _page(attachment: Attachment, number: int) -> Attachment:
    page = replace(attachment, page=number)
    vars(page)["digest"] = attachment.digest  # or each page would hash the file again
    return page


def _counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count != 1)}"
