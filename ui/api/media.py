"""The media and files in one request's messages, as the parts that the model is given."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from fastapi import Request as Connection

from core.engine.eyes import MAX_PICTURES, Eyes, label_of, pictures_in, questions_for, told
from core.engine.manager import ModelManager
from core.engine.shares import Shares
from core.media.documents import in_words, notes_on_words, parts_of
from core.media.loader import open_media
from core.media.urls import UrlReader
from core.media.video import FrameList
from core.request.errors import MediaError
from core.request.events import Report, silent
from core.request.request import Attachment, Request
from core.speech.listener import Transcripts, clip_for
from ui.api.bodies import Generation
from ui.api.naming import until_disconnected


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
    eyes: Eyes
    source: str  # of the model that answers
    report: Report = silent
    notes: list[str] = field(default_factory=list)  # on the documents that have been read

    @classmethod
    def of(cls, manager: ModelManager, urls: UrlReader, connection: Connection, body: Generation) -> "MediaReader":
        owner, lease = connection.state.owner, connection.state.lease
        hears = not manager.settings.no_listening if body.video_sound is None else body.video_sound
        shares = Shares(
            lease.engine, body.settings.detail, Request(owner=owner, temporary=getattr(body, "store", None) is False)
        )
        transcripts = Transcripts(manager.listener, owner, hears)
        return cls(urls, transcripts, shares, manager.eyes, lease.source, until_disconnected(connection))

    def parts(self, content: Sequence[str | Sent]) -> list[str | Attachment]:
        """Returns one message's content, with each document as its text and pictures, and each sound as its words."""
        files = [item.attachment for item in content if isinstance(item, Sent) and _is_read(item)]
        groups = [files] if self.transcripts.hears_clips else [[file] for file in files]  # subtitles then stay text
        kept = [file for group in groups for file in group if not clip_for(file, group)]
        heard = [file for group in groups for file in self.transcripts.heard(group, self.report)]
        parts: list[str | Attachment] = []
        if not self.shares.engine.info.sees and any(map(pictures_in, heard)) and self.eyes.source():
            parts.append(self._seen(heard, " ".join(item for item in content if isinstance(item, str))))
            worded = {
                own: words for own, file in zip(kept, heard, strict=True) if not pictures_in(words := in_words(file))
            }
            kept, heard = list(worded), list(worded.values())
        taken = dict(zip(kept, self.shares.fitted(heard, self.report), strict=True))
        for item in content:
            if isinstance(item, str):
                parts.append(item)
            elif file := taken.get(item.attachment):
                parts += parts_of(file)
                self.notes += notes_on_words([file])
            elif item.attachment not in files:  # or it is subtitles, which have become a clip's speech
                parts.append(item.attachment)
        return parts

    def _seen(self, files: Sequence[Attachment], question: str) -> str:
        """What another model sees in them."""
        pictures = [picture for file in files for picture in pictures_in(file)]
        if len(pictures) > MAX_PICTURES:
            raise MediaError(f"This model cannot see, and another looks at {MAX_PICTURES} pictures for it: send fewer.")
        texts = []
        for picture in pictures:
            for asked in questions_for(picture, question):
                sight = self.eyes.look(picture, asked, self.shares.asker, self.report, beside=self.source)
                texts.append(told(label_of(picture), asked, sight.model, sight.text))
        self.notes.append(f"This model cannot see, so {sight.model} looked for it.")
        return "\n".join([*texts, ""])


def _is_read(item: Sent) -> bool:
    """Whether it may become more than itself: a document's pages, a picture's tiles, or a clip with speech."""
    if not item.is_document and not isinstance(item.attachment, FrameList):
        open_media(item.attachment)  # which refuses anything else
    return not isinstance(item.attachment, FrameList)


@dataclass(frozen=True)
class Api:
    """One protocol's routes."""

    manager: ModelManager
    urls: Callable[[], UrlReader]
