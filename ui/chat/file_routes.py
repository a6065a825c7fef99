"""The routes by which the page looks into a file, whether it is in the draft or has been sent."""

import asyncio
import json
from collections.abc import AsyncIterator, Sequence
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import BaseModel, Field
from starlette.responses import StreamingResponse
from starlette.routing import Mount

from core.chats.records import MAX_CORRECTIONS
from core.conversation.service import ChatService, Visit
from core.engine.manager import ModelManager
from core.engine.shares import Shares
from core.media.documents import as_parts, contents_of, in_words
from core.media.formats import document_of
from core.media.loader import open_media
from core.media.notation import read_pages
from core.media.picture import Picture
from core.media.pixels import Size
from core.media.storyboard import lines_of, transcript
from core.media.subtitles import write_subtitles
from core.media.thumbnails import data_url, scene_strip
from core.request.errors import MullError, RequestError
from core.request.groups import Detail
from core.request.request import Attachment
from core.request.speech import Line, Speech
from core.speech.listener import REPORT_SECONDS, Transcripts
from ui.chat.draft import Upload
from ui.common.service import Owner, service
from ui.common.uploads import discard_upload

Json = dict[str, Any]
SHOWN_CHARACTERS = 50_000  # of a page


def section_of(file: Attachment, number: int, manager: ModelManager, detail: Detail) -> Json:
    """One section of a document, as the model gets it among the chosen ones."""
    if model := manager.status.model:
        (file,) = Shares(manager.engine, detail).with_pictures([file if model.sees else in_words(file)])
    pieces = contents_of(file).sections.get(number, ())
    return {
        "pages": file.pages,
        "titles": [section.title for section in document_of(file).sections],
        "parts": [_as_the_model_gets(part, manager, detail) for part in as_parts(pieces, file)],
    }


def _as_the_model_gets(part: str | Attachment, manager: ModelManager, detail: Detail) -> Json:
    if isinstance(part, str):
        more = len(part) - SHOWN_CHARACTERS
        return {"text": part[:SHOWN_CHARACTERS] + (f"\n… and {more:,} more characters" if more > 0 else "")}
    try:
        view = manager.engine.sight(part, detail)
    except MullError as error:
        return {"text": f"({error})"}
    shot = view.shots[0]
    return {"pictures": [data_url(frame) for frame in shot.frames], "caption": f"{shot.size} · {view.tokens:,} tokens"}


def lines_as_they_come(transcripts: Transcripts, file: Attachment) -> StreamingResponse:
    """Listens for as long as the page reads this. Each line is JSON with more `lines`, and the last has `done`."""

    def message(lines: Sequence[Line], **fields: object) -> str:
        return json.dumps({"lines": list(map(vars, lines)), **fields}) + "\n"

    async def listening() -> AsyncIterator[str]:
        sent = 0
        with transcripts.following(file) as hearing:
            while True:
                has_ended = hearing.ended.is_set()
                new = hearing.lines[sent:]
                sent += len(new)
                yield message(lines_of(file.but(speech=Speech(tuple(new)))), **vars(hearing.progress))
                if has_ended:
                    break
                await asyncio.sleep(REPORT_SECONDS)
        yield message([], done=True, problem=str(hearing.error or ""))

    if transcripts.lacks_speech(file):
        return StreamingResponse(listening(), media_type="text/event-stream")
    whole = message(lines_of(file), done=True, problem=file.speech.problem if file.speech else "")
    return StreamingResponse([whole], media_type="text/event-stream")


# The routes by which the page looks into an upload: its speech, its scenes, its pages, or its pixels.

SHOWN_PIXELS = 4_000_000  # of a picture in which a region is chosen


class ClipUploads(BaseModel):
    upload: Upload
    beside: list[Upload] = Field(default=[], max_length=500)  # the draft's other files, which may be its subtitles
    listens: bool = False  # to a clip; a recording is always listened to


class UploadPage(BaseModel):
    upload: Upload
    typed: str = Field(default="", max_length=10_000)  # the pages to take; all, if it is empty
    number: int = 1  # the one to show
    detail: Detail = Detail()


def upload_routes(manager: ModelManager) -> Mount:
    app = service()

    @app.post("/listen")
    def listen(owner: Owner, upload: Upload) -> StreamingResponse:
        """Listens for as long as the page reads this. Each line is JSON with the progress, and the last has `done`."""
        file = upload.attachment_of(owner)
        return StreamingResponse(_listening(Transcripts(manager.listener, owner), file), media_type="text/event-stream")

    @app.post("/dictate")
    def dictate(owner: Owner, upload: Upload) -> Json:
        file = upload.attachment_of(owner)
        try:
            return {"text": Transcripts(manager.listener, owner).listen(file, or_note=False).text}
        finally:
            discard_upload(Path(upload.path))

    @app.post("/scenes")
    def scenes(owner: Owner, upload: Upload) -> list[Json]:
        file = upload.attachment_of(owner)
        return [{"time": time, "picture": picture} for time, picture in scene_strip(file)]

    @app.post("/lines")
    def lines(owner: Owner, clips: ClipUploads) -> StreamingResponse:
        subtitles = [upload.attachment_of(owner) for upload in clips.beside]
        transcripts = Transcripts(manager.listener, owner, hears_clips=clips.listens)
        return lines_as_they_come(transcripts, transcripts.known_of(clips.upload.attachment_of(owner), subtitles))

    @app.post("/picture")
    def picture(owner: Owner, upload: Upload) -> Json:
        media = open_media(upload.attachment_of(owner).but(region=None))
        if not isinstance(media, Picture):
            raise RequestError("A region can be chosen only in a still picture.")
        width, height = media.size
        scale = min(1, (SHOWN_PIXELS / (width * height)) ** 0.5)
        shown = Size(max(round(width * scale), 1), max(round(height * scale), 1))
        return {"picture": data_url(media.pixels(shown)), "width": width, "height": height}

    @app.post("/page")
    def page(owner: Owner, wanted: UploadPage) -> Json:
        pages = read_pages(wanted.typed) if wanted.typed.strip() else None
        return section_of(wanted.upload.attachment_of(owner).but(pages=pages), wanted.number, manager, wanted.detail)

    return Mount("/page/uploads", app)


async def _listening(transcripts: Transcripts, file: Attachment) -> AsyncIterator[str]:
    with transcripts.following(file) as hearing:
        while not hearing.ended.is_set():
            yield json.dumps(vars(hearing.progress)) + "\n"
            await asyncio.sleep(REPORT_SECONDS)
    yield json.dumps({"done": True}) + "\n"


# The routes by which the page reopens a file that has been sent: to read it, or to correct and save its transcript.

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
