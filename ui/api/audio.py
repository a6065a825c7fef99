"""OpenAI's transcriptions and translations: speech to text."""

import shutil
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Annotated, Literal

from fastapi import APIRouter, Form, Request, Response, UploadFile
from fastapi.responses import PlainTextResponse
from pydantic import Field

from core.engine.manager import ModelManager
from core.media.sound import open_sound
from core.media.subtitles import write_subtitles
from core.request.errors import MediaError, SettingError
from core.request.request import Attachment
from core.request.speech import Hints, Speech
from core.speech.listener import Transcripts
from core.system.paths import scratch
from ui.api.bodies import Body
from ui.api.naming import until_disconnected
from ui.api.wire import Json, encoded, respond

TRANSCRIPTIONS = "/v1/audio/transcriptions"
TRANSLATIONS = "/v1/audio/translations"


class TranscriptionRequest(Body):
    file: UploadFile
    language: str | None = Field(default=None, description="A code such as `en`. By default, it is detected.")
    prompt: str = Field(default="", max_length=10_000, description="Names and terms, spelt as they should be.")
    response_format: Literal["json", "verbose_json", "text", "srt", "vtt"] = "json"
    temperature: float = Field(default=0, ge=0, le=1)
    granularities: list[Literal["segment", "word"]] = Field(default=[], alias="timestamp_granularities[]")
    stream: bool = False


@dataclass(frozen=True)
class AudioApi:
    manager: ModelManager

    def router(self) -> APIRouter:
        router = APIRouter()
        router.post(TRANSCRIPTIONS)(self.transcribe)
        router.add_api_route(TRANSLATIONS, self.transcribe, methods=["POST"], name="translate")
        return router

    def transcribe(
        self, body: Annotated[TranscriptionRequest, Form(media_type="multipart/form-data")], connection: Request
    ) -> Response:
        translates = connection.url.path.endswith(TRANSLATIONS)
        times_words = "word" in body.granularities
        if times_words and body.response_format != "verbose_json":
            raise SettingError("timestamp_granularities", "words' times need the response_format verbose_json.")
        with TemporaryDirectory(dir=scratch()) as folder:
            with (path := Path(folder) / "sound").open("wb") as copy:
                shutil.copyfileobj(body.file.file, copy)
            file = Attachment(path, body.file.filename or "file")
            if (sound := open_sound(file)) is None:
                raise MediaError(f"{file.name} has no sound that Mull can decode: send MP3, M4A, WAV, Ogg or FLAC.")
            language = (body.language or "").lower().partition("-")[0] or None
            hints = Hints(language, body.prompt, body.temperature, translates, times_words)
            transcripts = Transcripts(self.manager.listener, connection.state.owner, hints=hints)
            speech = transcripts.listen(file, until_disconnected(connection), or_note=False)
        if body.stream:
            return Response(b"".join(_events(speech)), media_type="text/event-stream")
        if body.response_format == "text":
            return PlainTextResponse(f"{speech.text}\n")
        if body.response_format in ("srt", "vtt"):
            return PlainTextResponse(write_subtitles(speech, body.response_format))
        reply: Json = {"text": speech.text, "usage": {"type": "duration", "seconds": round(sound.duration)}}
        if body.response_format == "verbose_json":
            task, language = ("translate", "english") if translates else ("transcribe", speech.language)
            reply |= {"task": task, "language": language, "duration": sound.duration}
            if times_words:
                reply["words"] = [{"word": word.text, "start": word.start, "end": word.end} for word in speech.words]
            reply["segments"] = [
                {"id": number, "start": line.start, "end": line.end, "text": line.text}
                for number, line in enumerate(speech.lines)
            ]
        notes = [*body.notes, *sound.notes]
        return respond(reply | ({"notes": notes} if notes else {}))


def _events(speech: Speech) -> Iterator[bytes]:
    """They all come at the end."""
    for number, line in enumerate(speech.lines):
        yield b"data: %s\n\n" % encoded({"type": "transcript.text.delta", "delta": " " * bool(number) + line.text})
    yield b"data: %s\n\n" % encoded({"type": "transcript.text.done", "text": speech.text})
