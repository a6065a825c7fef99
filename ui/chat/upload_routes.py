"""The routes by which the page looks into an upload: its speech, its scenes, its pages, or its pixels."""

import asyncio
import json
from collections.abc import AsyncIterator
from pathlib import Path

from pydantic import BaseModel, Field
from starlette.responses import StreamingResponse
from starlette.routing import Mount

from core.engine.manager import ModelManager
from core.media.loader import open_media
from core.media.notation import read_pages
from core.media.picture import Picture
from core.media.pixels import Size
from core.media.thumbnails import data_url, scene_strip
from core.request.attachment import Attachment
from core.request.errors import RequestError
from core.request.groups import Detail
from core.speech.transcripts import REPORT_SECONDS, Transcripts
from ui.chat.choices import Upload
from ui.chat.insides import Json, lines_as_they_come, section_of
from ui.common.service import Owner, service
from ui.common.uploads import discard_upload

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
