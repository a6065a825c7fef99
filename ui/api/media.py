"""The media and files in one request's messages, as the parts that the model is given."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace

from anyio import from_thread
from fastapi import Request as Connection

from core.engine.host import Host
from core.media.documents import in_words, notes_on_words, parts_of
from core.media.loader import open_media
from core.media.picture import Picture
from core.media.slides import FrameList
from core.media.urls import UrlReader
from core.request.attachment import Attachment
from core.request.errors import RequestError
from core.request.progress import Progress, Report, silent
from core.speech.transcripts import Transcripts


@dataclass(frozen=True)
class Sent:
    """A file in a message. One that was sent as a picture or a video is only ever that, and never a document."""

    attachment: Attachment
    is_document: bool


@dataclass
class MediaReader:
    urls: UrlReader
    transcripts: Transcripts
    sees: bool = True
    report: Report = silent
    notes: list[str] = field(default_factory=list)  # on the documents that have been read

    @classmethod
    def of(cls, host: Host, urls: UrlReader, connection: Connection, *, video_sound: bool | None) -> "MediaReader":
        transcripts = Transcripts(host.listener, connection.state.owner, hears_clips=bool(video_sound))
        return cls(urls, transcripts, host.engine.info.sees, until_disconnected(connection))

    def parts(self, content: Sequence[str | Sent]) -> list[str | Attachment]:
        """Returns one message's content, with each document as its text and pictures, and each sound as its words."""
        heard = self._heard([item.attachment for item in content if isinstance(item, Sent) and self._is_read(item)])
        parts: list[str | Attachment] = []
        for item in content:
            if isinstance(item, str):
                parts.append(item)
            elif not self._is_read(item):
                parts.append(item.attachment)
            elif file := heard.get(item.attachment):  # subtitles are gone, having become a clip's speech
                file = file if self.sees else in_words(file)
                parts += parts_of(file)
                self.notes += notes_on_words([file])
        return parts

    def _is_read(self, item: Sent) -> bool:
        """Whether it may become more than itself: a document's pages, a picture's tiles, or a clip with speech."""
        if item.is_document:
            return True
        file = item.attachment
        if isinstance(file, FrameList) or not (file.detail == "high" or self.transcripts.hears_clips):
            return False
        return file.detail == "high" if isinstance(open_media(file), Picture) else self.transcripts.hears_clips

    def _heard(self, files: Sequence[Attachment]) -> dict[Attachment, Attachment]:
        """Without `video_sound`, each file is taken alone, so that subtitles beside a clip stay a text file."""
        groups = [files] if self.transcripts.hears_clips else [[file] for file in files]
        heard = [file for group in groups for file in self.transcripts.heard(group, self.report)]
        return {replace(file, speech=None): file for file in heard}


def until_disconnected(connection: Connection) -> Report:
    """Returns a report that ends the work once the client has left. It must be called on one of FastAPI's threads."""

    def report(_: Progress) -> None:
        if from_thread.run(connection.is_disconnected):
            raise RequestError("The client closed the connection.")

    return report
