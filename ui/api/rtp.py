"""RTP-LLM's raw requests. Its settings are accepted on every route: see `spelling.py`."""

import math
import re
import time
from collections.abc import AsyncIterator, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Annotated, Any, Literal

from fastapi import APIRouter, Request, Response
from pydantic import Field, TypeAdapter, ValidationError

import core
from core.engine.base import Engine
from core.request.errors import SettingError
from core.request.events import Finished, Token, ToolCall
from core.request.request import Message
from ui.api import reports
from ui.api.bodies import Generation
from ui.api.media import Api, MediaReader
from ui.api.messages import MARKER, MAX_PROMPTS, ChatMessage, message_notes, read_messages, with_media
from ui.api.naming import Named
from ui.api.replies import ApiReplies
from ui.api.wire import RTP_PATH, Json, Many, respond

DEFAULT_NEW_TOKENS = 1000
SECONDS_BETWEEN_CHUNKS = 0.1
_PLACEHOLDER = re.compile(r"<\|vision_start\|><\|(?:image|video)_pad\|><\|vision_end\|>")
_CHAT: TypeAdapter[list[ChatMessage]] = TypeAdapter(Annotated[Many[ChatMessage], Field(min_length=1)])
Prompt = str | Many[ChatMessage]


class Generate(Generation):
    config_keys = ("generation_config", "generate_config", "extra_configs")
    speaks_rtp = True

    prompt: Prompt | None = None
    messages: Many[ChatMessage] | None = None
    prompt_batch: Many[Prompt] | None = Field(default=None, min_length=1, max_length=MAX_PROMPTS)
    images: Many[str] | Many[Many[str]] | None = Field(
        default=None, description="With a batch, a list for each prompt."
    )
    tools: Many[dict[str, Any]] | None = None
    generate_config: dict[str, Any] | None = Field(default=None, description="Settings. Loose ones override these.")
    generation_config: dict[str, Any] | None = Field(default=None, description="Another name for `generate_config`.")
    request_format: Literal["raw", "chatapi"] | None = Field(
        default=None, description="With `chatapi`, a prompt is a list of messages, or the JSON text of one."
    )
    return_incremental: bool | None = Field(default=None, description="A chunk has only what is new, not all so far.")
    adapter_name: str | Many[str] | None = Field(default=None, description="One, or one for each prompt.")

    @property
    def notes(self) -> list[str]:
        unused = {
            "top_logprobs": self.settings.returns.top_logprobs,
            "reasoning_format": self.settings.thinking.reasoning_format,
        }
        sent = [self.sent_as(name) for name, value in unused.items() if value is not None]
        return [*super().notes, *(f"{name} has no effect: this route's replies have no place for it." for name in sent)]

    def read(self, engine: Engine, media: MediaReader) -> Iterator[core.Request]:
        forms: list[Any] = [[self.prompt], [self.messages], self.prompt_batch or [None]]
        given = [prompts for prompts in forms if prompts[0] is not None]
        if len(given) != 1:
            raise SettingError("prompt", "send exactly one of prompt, messages and prompt_batch.")
        if self.return_incremental and not self.stream:
            raise SettingError("return_incremental", "it needs a stream: set yield_generator too.")
        images: list[Any] = self.images or []
        each = images if self.prompt_batch and images and isinstance(images[0], list) else [images]
        adapters = self.adapter_name if isinstance(self.adapter_name, list) else [self.adapter_name] * len(given[0])
        for name, values in (("images", each if images else given[0]), ("adapter_name", adapters)):
            if len(values) != len(given[0]):
                raise SettingError(name, f"give a list with one entry for each of the {len(given[0])} prompts.")
        choices = self.settings.choices
        max_tokens = self.settings.stopping.max_tokens
        for at, (prompt, adapter) in enumerate(zip(given[0], adapters, strict=True)):
            yield self.request(
                engine,
                **self._source(prompt, each[at] if images else [], media),
                adapter_name=adapter,
                tools=self.tools or (),
                max_tokens=DEFAULT_NEW_TOKENS if max_tokens is None else max_tokens,
                n=choices.n if choices.per_sequence else max(choices.count, choices.beams),  # aux_info has every beam
                return_output_ids=True,
                implied=frozenset() if self.settings.returns.return_output_ids else frozenset({"return_output_ids"}),
                top_logprobs=None,
                every_step=bool(self.stream) and not self.settings.choices.beams,
            )

    def _source(self, prompt: Any, images: list[Any], media: MediaReader) -> Json:
        """Pictures go to their markers, or else in front of the prompt or the last question."""
        if not all(isinstance(image, str) for image in images):
            raise SettingError("images", "give one list of URLs, or with prompt_batch one for each prompt.")
        if isinstance(prompt, str) and self.request_format != "chatapi":
            text = _PLACEHOLDER.sub(MARKER, prompt) if images else prompt
            marked = text if MARKER in text else MARKER * len(images) + text
            return {"raw": with_media(marked, images, media.urls, "images"), "reasoning_format": None}
        sent = _parsed(prompt) if isinstance(prompt, str) else prompt
        messages = read_messages(sent, media)
        for at in [at for at, message in enumerate(messages) if message.role == "user"][-1:] if images else ():
            pictures = [media.urls.read(image, f"images.{number}") for number, image in enumerate(images)]
            messages[at] = Message("user", [*pictures, *messages[at].parts])
        return {"messages": messages, "reasoning_format": "none", "notes": (*message_notes(sent), *media.notes)}


def _parsed(text: str) -> list[ChatMessage]:
    try:
        return _CHAT.validate_json(text.encode(errors="replace"))
    except ValidationError as error:
        raise SettingError("prompt", f"chatapi needs a list of messages ({error.errors()[0]['msg']}).") from error


@dataclass
class _Written:
    """One sequence so far."""

    prompt_tokens: int
    text: str = ""
    tokens: list[Token] = field(default_factory=list)
    calls: list[Json] = field(default_factory=list)
    finished: Finished | None = None
    sent: tuple[int, int] = (0, 0)  # characters and tokens that earlier chunks had, if chunks have only what is new


class RtpApi(Api):
    def router(self) -> APIRouter:
        router = APIRouter()
        router.post(RTP_PATH)(self.generate)
        return router

    async def generate(self, body: Generate, connection: Request, engine: Named) -> Response:
        media = MediaReader.of(self.manager, self.urls(), connection, body)
        replies = await ApiReplies.start(engine, body, connection, lambda: body.read(engine, media))
        if body.stream and body.sent_as("stream") == "stream":
            return replies.streamed(_chunks(body, replies), frame=b"data: %s\r\n\r\n")
        if body.stream:
            return replies.streamed(_chunks(body, replies), frame=b"data:%s\r\n\r\n", end=b"[done]")
        written = [
            _Written(
                r.finished.usage.prompt_tokens,
                r.answer,
                [*r.tokens],
                [*map(reports.call_entry, r.tool_calls)],
                r.finished,
            )
            for r in await replies.whole()
        ]
        return respond(_batch(body, written, replies.per_prompt))


async def _chunks(body: Generate, replies: ApiReplies) -> AsyncIterator[Json]:
    """Each chunk tells of every sequence, so with several they come only so often; with beams, only at the end."""
    written = [_Written(stream.prompt_tokens) for stream in replies.streams]
    sent = -math.inf
    async for step in replies.steps():
        sequence = written[step.index]
        sequence.text = sequence.text + step.text
        sequence.finished = step.finished
        sequence.tokens += [step.token] if step.token else []
        sequence.calls += [reports.call_entry(event) for event in step.said if isinstance(event, ToolCall)]
        due = len(written) == 1 or time.monotonic() > sent + SECONDS_BETWEEN_CHUNKS
        if (not body.settings.choices.beams and (due or (step.token and step.token.vectors))) or all(
            other.finished for other in written
        ):
            yield _batch(body, written, replies.per_prompt)
            sent = time.monotonic()
            for other in written if body.return_incremental else ():
                other.sent = len(other.text), len(other.tokens)


def _batch(body: Generate, written: Sequence[_Written], per_prompt: int) -> Json:
    results = [_result(body, written[at : at + per_prompt]) for at in range(0, len(written), per_prompt)]
    notes = (
        reports.notes(body, [sequence.finished for sequence in written if sequence.finished])
        if all(r["finished"] for r in results)
        else {}
    )
    return ({"response_batch": results} if body.prompt_batch else results[0]) | notes


def _result(body: Generate, written: Sequence[_Written]) -> Json:
    shown = written[: body.settings.choices.count]
    listed = body.settings.choices.n is not None
    each = []
    for sequence in shown:
        aux = {"input_len": sequence.prompt_tokens, **reports.aux_info(body, sequence.tokens, sequence.finished)}
        if body.settings.choices.beams:
            aux["beam_responses"] = [beam.text for beam in written]
        numbers = reports.outputs(body, sequence.tokens[sequence.sent[1] :], sequence.finished)
        calls = {"tool_calls": sequence.calls} if sequence.calls else {}
        each.append({"response": sequence.text[sequence.sent[0] :], "aux_info": aux, **numbers, **calls})
    return reports.merged(each, listed=listed) | {"finished": all(sequence.finished for sequence in written)}
