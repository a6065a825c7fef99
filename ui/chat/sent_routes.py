"""The routes by which the page reopens a file that has been sent: to read it, or to correct and save its transcript."""

from typing import Annotated, Literal

from pydantic import BaseModel, Field
from starlette.responses import StreamingResponse
from starlette.routing import Mount

from core.chats.parts import MAX_CORRECTIONS
from core.conversation.service import ChatService, Visit
from core.engine.manager import ModelManager
from core.media.storyboard import transcript
from core.media.subtitles import write_subtitles
from core.request.attachment import Attachment
from core.request.errors import RequestError
from core.request.groups import Detail
from core.request.speech import Line, Speech
from core.speech.transcripts import Transcripts
from ui.chat.insides import Json, lines_as_they_come, section_of
from ui.common.service import Owner, service

Lines = Annotated[list[Line], Field(max_length=MAX_CORRECTIONS)]


class SentFile(BaseModel, allow_inf_nan=False):
    chat: str
    turn: int
    file: int = Field(ge=0)  # its place among the question's


class SentPage(SentFile):
    number: int = 1


class TranscriptEdits(SentFile):
    lines: Lines


class TranscriptExport(BaseModel, allow_inf_nan=False):
    lines: Lines
    kind: Literal["txt", "srt", "vtt"]


def sent_routes(manager: ModelManager, chats: ChatService) -> Mount:
    app = service()

    def find(owner: str, sent: SentFile) -> tuple[Visit, Attachment, list[Attachment]]:
        """Returns the file with all of its question's."""
        for visit in (Visit(owner, sent.chat), Visit(owner, sent.chat, temporary=True)):
            for turn in chat.turns if (chat := chats.chat(visit)) else ():
                if turn.id == sent.turn and sent.file < len(files := chats.attachments(visit, turn)):
                    return visit, files[sent.file], files
        raise RequestError("That message is gone: its chat may have been deleted in another window.")

    @app.post("/page")
    def page(owner: Owner, wanted: SentPage) -> Json:
        return section_of(find(owner, wanted)[1], wanted.number, manager, Detail())

    @app.post("/lines")
    def lines(owner: Owner, sent: SentFile) -> StreamingResponse:
        visit, file, beside = find(owner, sent)
        transcripts = Transcripts(
            manager.listener, owner, not manager.settings.no_listening, chats.store(visit).files.folder_of
        )
        return lines_as_they_come(transcripts, transcripts.known_of(file, beside))

    @app.post("/correct")
    def correct(owner: Owner, corrections: TranscriptEdits) -> Json:
        visit, file, _ = find(owner, corrections)
        chats.store(visit).correct_speech(visit.chat, file.digest, _tidy(corrections.lines))
        return {}

    @app.post("/transcript")
    def written(_: Owner, wanted: TranscriptExport) -> Json:
        said = tuple(line for line in _tidy(wanted.lines) if line.text)
        return {"text": f"{transcript(said)}\n" if wanted.kind == "txt" else write_subtitles(Speech(said), wanted.kind)}

    return Mount("/page/sent", app)


def _tidy(lines: list[Line]) -> list[Line]:
    """A browser can send half of a character."""
    return [Line(line.start, line.end, " ".join(line.text.encode(errors="replace").decode().split())) for line in lines]
