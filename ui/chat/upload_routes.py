"""The routes by which the page looks into an upload: its speech, its scenes, its pages, or its pixels."""

import asyncio
import json
from collections.abc import AsyncIterator
from pathlib import Path
from typing import Any

from pydantic import BaseModel, Field
from starlette.responses import StreamingResponse
from starlette.routing import Mount

from core.engine.host import Host
from core.media.documents import as_parts, contents_of, in_words
from core.media.formats import document_of
from core.media.loader import open_media
from core.media.notation import read_pages
from core.media.picture import Picture
from core.media.pixels import Size
from core.media.thumbnails import data_url, scene_strip
from core.request.attachment import Attachment
from core.request.errors import MullError, RequestError
from core.request.groups import Detail
from core.speech.transcripts import REPORT_SECONDS, Transcripts
from ui.chat.choices import Upload
from ui.common.service import Owner, service
from ui.common.uploads import discard_upload

Json = dict[str, Any]
SHOWN_PIXELS = 4_000_000  # of a picture in which a region is chosen
SHOWN_CHARACTERS = 50_000  # of a page


class Clips(BaseModel):
    upload: Upload
    beside: list[Upload] = Field(default=[], max_length=500)  # the draft's other files, which may be its subtitles


class Page(BaseModel):
    upload: Upload
    typed: str = Field(default="", max_length=10_000)  # the pages to take; all, if it is empty
    number: int = 1  # the one to show
    detail: Detail = Detail()


def upload_routes(host: Host) -> Mount:
    app = service()

    @app.post("/listen")
    def listen(owner: Owner, upload: Upload) -> StreamingResponse:
        """Listens for as long as the page reads this. Each line is JSON with the progress, and the last has `done`."""
        file = upload.attachment_of(owner)
        return StreamingResponse(_listening(Transcripts(host.listener, owner), file), media_type="text/event-stream")

    @app.post("/dictate")
    def dictate(owner: Owner, upload: Upload) -> Json:
        file = upload.attachment_of(owner)
        try:
            return {"text": Transcripts(host.listener, owner).listen(file, or_note=False).text}
        finally:
            discard_upload(Path(upload.path))

    @app.post("/scenes")
    def scenes(owner: Owner, upload: Upload) -> list[Json]:
        file = upload.attachment_of(owner)
        return [{"time": time, "picture": picture} for time, picture in scene_strip(file)]

    @app.post("/lines")
    def lines(owner: Owner, clips: Clips) -> list[Json]:
        file = clips.upload.attachment_of(owner)
        subtitles = [upload.attachment_of(owner) for upload in clips.beside]
        speech = Transcripts(host.listener, owner).known_of(file, subtitles).speech
        return [vars(line) for line in speech.lines] if speech else []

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
    def page(owner: Owner, wanted: Page) -> Json:
        """One section of a document, as the model gets it among the chosen ones."""
        pages = read_pages(wanted.typed) if wanted.typed.strip() else None
        file = wanted.upload.attachment_of(owner).but(pages=pages)
        if host.status.model and not host.status.model.sees:
            file = in_words(file)
        pieces = contents_of(file).sections.get(wanted.number, ())
        return {
            "pages": pages,
            "titles": [section.title for section in document_of(file).sections],
            "parts": [_as_the_model_gets(part, host, wanted.detail) for part in as_parts(pieces, file)],
        }

    return Mount("/page/uploads", app)


async def _listening(transcripts: Transcripts, file: Attachment) -> AsyncIterator[str]:
    with transcripts.following(file) as hearing:
        while not hearing.ended.is_set():
            yield json.dumps(vars(hearing.progress)) + "\n"
            await asyncio.sleep(REPORT_SECONDS)
    yield json.dumps({"done": True}) + "\n"


def _as_the_model_gets(part: str | Attachment, host: Host, detail: Detail) -> Json:
    if isinstance(part, str):
        more = len(part) - SHOWN_CHARACTERS
        return {"text": part[:SHOWN_CHARACTERS] + (f"\n… and {more:,} more characters" if more > 0 else "")}
    try:
        view = host.engine.sight(part, detail)
    except MullError as error:
        return {"text": f"({error})"}
    shot = view.shots[0]
    return {"pictures": [data_url(frame) for frame in shot.frames], "caption": f"{shot.size} · {view.tokens:,} tokens"}
