"""The media and files in one request's messages, as the parts that the model is given."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from anyio import from_thread
from fastapi import Request as Connection

from core.engine.manager import ModelManager
from core.engine.shares import Shares
from core.media.documents import notes_on_words, parts_of
from core.media.loader import open_media
from core.media.urls import UrlReader
from core.media.video import FrameList
from core.request.errors import RequestError
from core.request.events import Progress, Report, silent
from core.request.request import Attachment, Request
from core.speech.listener import Transcripts, clip_for
from ui.api.bodies import Generation


@dataclass(frozen=True)
class Sent:
    """A file in a message. One that was sent as a picture or a video is only ever that, and never a document."""

    attachment: Attachment
    is_document: bool


@dataclass
class MediaReader:
    urls: UrlReader
    transcripts: Transcripts
    shares: Shares
    report: Report = silent
    notes: list[str] = field(default_factory=list)  # on the documents that have been read

    @classmethod
    def of(cls, manager: ModelManager, urls: UrlReader, connection: Connection, body: Generation) -> "MediaReader":
        owner = connection.state.owner
        hears = not manager.settings.no_listening if body.video_sound is None else body.video_sound
        shares = Shares(manager.engine, body.settings.detail, Request(owner=owner))
        return cls(urls, Transcripts(manager.listener, owner, hears), shares, until_disconnected(connection))

    def parts(self, content: Sequence[str | Sent]) -> list[str | Attachment]:
        """Returns one message's content, with each document as its text and pictures, and each sound as its words."""
        files = [item.attachment for item in content if isinstance(item, Sent) and _is_read(item)]
        groups = [files] if self.transcripts.hears_clips else [[file] for file in files]  # subtitles then stay text
        kept = [file for group in groups for file in group if not clip_for(file, group)]
        heard = [file for group in groups for file in self.transcripts.heard(group, self.report)]
        taken = dict(zip(kept, self.shares.fitted(heard, self.report), strict=True))
        parts: list[str | Attachment] = []
        for item in content:
            if isinstance(item, str):
                parts.append(item)
            elif file := taken.get(item.attachment):
                parts += parts_of(file)
                self.notes += notes_on_words([file])
            elif item.attachment not in files:  # or it is subtitles, which have become a clip's speech
                parts.append(item.attachment)
        return parts


def _is_read(item: Sent) -> bool:
    """Whether it may become more than itself: a document's pages, a picture's tiles, or a clip with speech."""
    if not item.is_document and not isinstance(item.attachment, FrameList):
        open_media(item.attachment)  # which refuses anything else
    return not isinstance(item.attachment, FrameList)


def until_disconnected(connection: Connection) -> Report:
    """Returns a report that ends the work once the client has left. It must be called on one of FastAPI's threads."""

    def report(_: Progress) -> None:
        if from_thread.run(connection.is_disconnected):
            raise RequestError("The client closed the connection.")

    return report


@dataclass(frozen=True)
class Api:
    """One protocol's routes."""

    manager: ModelManager
    urls: Callable[[], UrlReader]
