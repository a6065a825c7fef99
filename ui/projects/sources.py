"""The routes of the pane that shows a source: a page with its passage marked, a recording at its second, a picture."""

import io
import wave
from dataclasses import replace
from typing import Annotated, Any
from urllib.parse import urlencode

import numpy as np
from fastapi import Query, Response
from fastapi.responses import FileResponse
from pydantic import BaseModel
from starlette.exceptions import HTTPException
from starlette.routing import Mount

from core.chats.records import DIGEST, Text
from core.conversation.service import ChatService, Visit
from core.media.documents import contents_of
from core.media.formats import document_of
from core.media.notation import label_of_source
from core.media.pdf.file import is_pdf, lettered_page
from core.media.sound import RATE, open_sound
from core.media.thumbnails import STILL_SIDE, still
from core.projects.passages import pictures_at
from core.projects.showing import claim_span, passage_spans, runs, seconds_at
from core.request.errors import RequestError
from core.request.request import Attachment
from core.request.sources import Source
from ui.common.service import Owner, service

Json = dict[str, Any]
Digest = Annotated[str, Query(pattern=f"^{DIGEST}$")]
STRETCH_SECONDS = 180  # of a sound that the browser cannot play as it is
GONE = "This file has changed since, or is no longer in the project. Here is the passage as it was."
_PRIVATE = {"X-Content-Type-Options": "nosniff", "Cache-Control": "no-store"}


class Cited(BaseModel):
    chat: str
    turn: int
    part: int
    check: int


class Opened(BaseModel, allow_inf_nan=False):
    source: Source
    seconds: float | None = None
    page: int | None = None  # another than the source's own


def address_of(source: Source, what: str, **more: object) -> str:
    given = {"project": source.project, "digest": source.digest, "name": source.name, **more}
    return f"page/sources/{what}?{urlencode({key: value for key, value in given.items() if value is not None})}"


def source_routes(chats: ChatService) -> Mount:
    app = service()

    def find(owner: str, project: str, digest: str, name: str) -> Attachment | None:
        """By its content, so a file that was moved is found, and one that was changed is not."""
        if project:
            found = chats.projects.find(owner, project)
            file = found and chats.projects.file_with(found, digest)
            return file.attachment if file else None
        store = next((store for store in chats.stores if store.holds(owner, digest)), None)
        return (
            Attachment.of_digest(path, name, digest) if store and (path := store.files.path(digest)).exists() else None
        )

    def needed(owner: str, project: str, digest: str, name: str) -> Attachment:
        if not (file := find(owner, project, digest, name)):
            raise HTTPException(404, "That file has been changed or removed.")
        return file

    @app.post("/cited")
    def cited(owner: Owner, wanted: Cited) -> Json:
        live = chats.replies.of(wanted.chat)  # first, since it may not have been saved yet
        stored = (chats.chat(Visit(owner, wanted.chat, temporary)) for temporary in (False, True))
        turns = [turn for chat in stored if chat for turn in chat.turns if turn.id == wanted.turn]
        for turn in [live.turn] if turns and live and live.turn.id == wanted.turn else turns:
            for part in turn.reply.parts[wanted.part :][:1]:
                for check in part.checks[wanted.check :][:1] if isinstance(part, Text) else ():
                    if source := check.source:
                        file = find(owner, source.project, source.digest, source.name)
                        claim = (check.kind, part.text[check.start : check.end])  # type: ignore[union-attr]
                        return _view(source, file, check.seconds, *(claim if check.found else ()))
        raise RequestError("That reply is gone: its chat may have been deleted in another window.")

    @app.post("/open")
    def opened(owner: Owner, wanted: Opened) -> Json:
        source = wanted.source
        if wanted.page not in (None, source.page):
            source = replace(source, page=wanted.page, text="", how="text")
        return _view(source, find(owner, source.project, source.digest, source.name), wanted.seconds)

    @app.get("/picture")
    def picture(
        owner: Owner,
        digest: Digest,
        name: str,
        project: str = "",
        page: Annotated[int | None, Query(ge=1)] = None,
        seconds: Annotated[float | None, Query(ge=0, le=1e7)] = None,
        side: Annotated[int, Query(ge=16, le=STILL_SIDE)] = STILL_SIDE,
    ) -> Response:
        file = needed(owner, project, digest, name)
        kind = "pages" if is_pdf(file) else contents_of(file).kind
        if not (found := [file] if kind == "picture" else pictures_at(file, kind, page, seconds)):
            raise HTTPException(404, "There is no picture there.")
        return Response(still(found[0], side).source, media_type="image/jpeg", headers=_PRIVATE)

    @app.get("/media")
    def media(owner: Owner, digest: Digest, name: str, project: str = "") -> Response:
        """A player tells the format by the bytes. Without a type, no file can pass for a page of ours."""
        path: Any = needed(owner, project, digest, name).source
        return FileResponse(path, media_type="application/octet-stream", headers=_PRIVATE)

    @app.get("/sound")
    def sound(
        owner: Owner, digest: Digest, name: str, seconds: Annotated[float, Query(ge=0, le=1e7)], project: str = ""
    ) -> Response:
        if not (found := open_sound(needed(owner, project, digest, name))):
            raise HTTPException(404, "That file has no sound.")
        with wave.open(file := io.BytesIO(), "wb") as stretch:
            stretch.setparams((2, 2, RATE, 0, "NONE", ""))
            for samples in found.samples(seconds, min(seconds + STRETCH_SECONDS, found.duration)):
                stretch.writeframes((samples.clip(-1, 1) * 32767).astype(np.int16).tobytes())
        return Response(file.getvalue(), media_type="audio/wav", headers=_PRIVATE)

    return Mount("/page/sources", app)


def _view(source: Source, file: Attachment | None, seconds: float | None, kind: str = "", words: str = "") -> Json:
    """`kind` and `words` are those of a quotation or a figure that was found in the source."""
    claim = claim_span(kind, words, source.text, (), is_timed=source.how == "heard")
    seconds = seconds_at(source, claim[0]) if claim else source.seconds if seconds is None else seconds
    view: Json = {
        "source": vars(source),
        "label": label_of_source(source, seconds),
        "runs": runs(source.text, (), claim),
    }
    if not file:
        return view | {"note": GONE}
    passage = source.text if source.project else ""  # an attachment's is the whole page
    if source.unit == "page" and is_pdf(file):  # of which no other page need be read
        with lettered_page(file.but(page=source.page)) as (pages, text, boxes_of):
            spans = passage_spans(passage, text)
            marked = {"passage": spans, "claim": list(filter(None, [claim_span(kind, words, text, spans)]))}
            boxes = [[name, *box] for name, own in marked.items() for span in own for box in boxes_of(*span)]
        view |= {"pages": pages, "picture": address_of(source, "picture", page=source.page)}
        return view | ({"boxes": boxes} if source.how == "text" and (boxes or not source.project) else {})
    contents = contents_of(file)
    if contents.kind in ("sound", "clip"):
        seconds = seconds or 0
        frame = address_of(source, "picture", seconds=seconds) if contents.kind == "clip" else ""
        stretch = address_of(source, "sound", seconds=seconds) if contents.has_sound else ""
        return view | {"media": address_of(source, "media"), "seconds": seconds, "picture": frame, "sound": stretch}
    if contents.kind in ("picture", "pages") or source.how == "seen":
        view["picture"] = address_of(source, "picture", page=source.page)
    if not contents.sections:
        return view
    if not source.page or source.page not in contents.sections:
        raise RequestError(f"{source.name} has no {contents.unit} {source.page}.")
    view["pages"] = len(contents.sections)
    if source.how == "seen":
        return view
    whole = document_of(file).sections[source.page - 1].text
    spans = passage_spans(passage, whole)
    return view | {"runs": runs(whole, spans, claim_span(kind, words, whole, spans))}
