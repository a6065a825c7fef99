"""What the page's dialogs show of a file, whether it is in the draft or has been sent."""

import asyncio
import json
from collections.abc import AsyncIterator, Sequence
from typing import Any

from starlette.responses import StreamingResponse

from core.engine.manager import ModelManager
from core.engine.shares import Shares
from core.media.documents import as_parts, contents_of, in_words
from core.media.formats import document_of
from core.media.storyboard import lines_of
from core.media.thumbnails import data_url
from core.request.attachment import Attachment
from core.request.errors import MullError
from core.request.groups import Detail
from core.request.speech import Line, Speech
from core.speech.transcripts import REPORT_SECONDS, Transcripts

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
