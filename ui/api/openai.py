"""OpenAI's protocol: chat completions, completions and the list of models. Embeddings are in `relevance.py`."""

import time
import uuid
from collections import Counter
from collections.abc import AsyncIterator, Callable, Iterable, Iterator, Sequence
from itertools import accumulate

from fastapi import APIRouter, Request, Response
from pydantic import Field

import core
from core.engine.base import Engine, Reply
from core.media.urls import UrlReader
from core.request.errors import SettingError
from core.request.events import Answer, Reasoning, Token, ToolCall
from core.request.groups import MAX_RUNNERS_UP
from ui.api import reports
from ui.api.bodies import Generation, Watched
from ui.api.llama import infill_request
from ui.api.media import Api, MediaReader
from ui.api.messages import ChatRequest, Prompts, StreamOptions, read_prompts
from ui.api.naming import Named
from ui.api.projects import InProject
from ui.api.replies import ApiReplies, ReplyPiece, count_tokens
from ui.api.wire import Json, respond


class CompletionRequest(Watched):
    prompt: Prompts
    suffix: str | None = Field(default=None, description="The text after the gap that the reply fills.")
    echo: bool | None = Field(default=None, description="Put the prompt in front of the reply.")
    logprobs: int | None = Field(default=None, ge=0, le=MAX_RUNNERS_UP)
    stream_options: StreamOptions | None = None

    def read(self, engine: Engine, urls: UrlReader) -> Iterator[core.Request]:
        runners_up = self.settings.returns.top_logprobs if self.logprobs is None else self.logprobs
        given: Json = {"top_logprobs": runners_up}
        if self.echo:
            if self.stream or self.suffix:
                raise SettingError("echo", "it does not go with stream or suffix: leave one out.")
            given |= {
                "return_input_ids": True,
                "calculate_loss": self.settings.returns.calculate_loss if runners_up is None else 2,
            }
        for raw in read_prompts(self.prompt, urls, "prompt"):
            if not self.suffix:
                yield self.request(engine, raw=raw, **given)
            elif len(raw) == 1 and isinstance(raw[0], str):
                yield infill_request(self, engine, raw[0], self.suffix, (), **given)
            else:
                raise SettingError("suffix", "it needs a prompt that is plain text.")


class ChatCompletion(ChatRequest):
    project: str | None = Field(default=None, description="Answer from this project's files, and check the answer.")


class OpenAiApi(Api):
    def router(self) -> APIRouter:
        router = APIRouter()
        for path in ("/v1/models", "/models"):
            router.get(path)(self.models)
        router.get("/v1/models/{name:path}")(self.model)
        for path in ("/v1/chat/completions", "/chat/completions"):
            router.post(path)(self.chat)
            router.post(f"{path}/input_tokens")(self.count)
        router.post("/v1/completions")(self.complete)
        return router

    def models(self) -> Json:
        """The default one comes first."""
        return {"object": "list", "data": list(map(_listed, [self.manager.info.name, *self.manager.others()]))}

    def model(self, name: str) -> Json:
        return _listed(name if self.manager.source_named(name) else self.manager.info.name)

    async def chat(self, body: ChatCompletion, connection: Request, engine: Named) -> Response:
        head = _head("chatcmpl", engine)
        media = MediaReader.of(self.manager, self.urls(), connection, body)
        project = InProject(body.project, connection) if body.project else None

        def requests() -> list[core.Request]:
            request = body.read(engine, media)
            return [project.request(request, engine) if project else request]

        replies = await ApiReplies.start(engine, body, connection, requests)
        wants_logprobs = body.logprobs
        if wants_logprobs is None:
            wants_logprobs = body.settings.returns.top_logprobs is not None
        choices = _ChatChoices(engine, wants_logprobs, project, as_probs=body.post_sampling_probs)
        if body.stream:
            opening = [
                {"index": n, "delta": {"role": "assistant", "content": None}, "finish_reason": None}
                for n in range(body.settings.choices.count)
            ]
            return _streamed(replies, body, head | {"object": "chat.completion.chunk"}, choices.changes, opening)
        return await _whole(replies, body, head | {"object": "chat.completion"}, choices.whole)

    def count(self, body: ChatRequest, connection: Request, engine: Named) -> Response:
        media = MediaReader.of(self.manager, self.urls(), connection, body)
        tokens = count_tokens(engine, body.read(engine, media), connection)
        return respond({"object": "response.input_tokens", "input_tokens": tokens})

    async def complete(self, body: CompletionRequest, connection: Request, engine: Named) -> Response:
        head = _head("cmpl", engine) | {"object": "text_completion"}
        replies = await ApiReplies.start(engine, body, connection, lambda: body.read(engine, self.urls()))
        choices = _TextChoices(
            engine, body.logprobs is not None or body.settings.returns.top_logprobs is not None, bool(body.echo)
        )
        return (
            _streamed(replies, body, head, choices.changes)
            if body.stream
            else await _whole(replies, body, head, choices.whole)
        )


def _listed(name: str) -> Json:
    return {"id": name, "object": "model", "created": 0, "owned_by": "mull"}


def _head(kind: str, engine: Engine) -> Json:
    return {"id": f"{kind}-{uuid.uuid4().hex}", "created": int(time.time()), "model": engine.info.name}


class _ChatChoices:
    def __init__(self, engine: Engine, logprobs: bool, project: InProject | None, *, as_probs: bool | None) -> None:
        self._project = project
        self._engine = engine
        self._as_probs = as_probs
        self._wanted = logprobs
        self._calls = Counter[int]()

    def whole(self, reply: Reply) -> Json:
        message: Json = {
            "role": "assistant",
            "content": reply.answer or None,
            "reasoning_content": reply.reasoning or None,
        }
        if reply.tool_calls:
            message["tool_calls"] = list(map(reports.call_entry, reply.tool_calls))
        checks = self._project.checks(reply.answer) if self._project else {}
        return {"message": message, "logprobs": self._logprobs(reply.tokens) if self._wanted else None, **checks}

    def changes(self, step: ReplyPiece) -> Iterator[Json]:
        changes: list[Json] = [{"delta": self._delta(step.index, event)} for event in step.said]
        if self._wanted and step.token and step.token.in_answer:
            changes = changes or [{"delta": {}}]
            changes[-1]["logprobs"] = self._logprobs([step.token])
        yield from changes
        if step.finished and self._project and step.pace:
            yield {"delta": {}, **self._project.checks(step.pace.stream.text(Answer))}
        elif step.finished or step.progress:
            yield {"delta": {}}

    def _delta(self, index: int, event: Reasoning | Answer | ToolCall) -> Json:
        if not isinstance(event, ToolCall):
            return {"reasoning_content" if isinstance(event, Reasoning) else "content": event.text}
        self._calls[index] += 1
        return {"tool_calls": [{"index": self._calls[index] - 1, **reports.call_entry(event)}]}

    def _logprobs(self, tokens: Sequence[Token]) -> Json:
        of_answer = [token for token in tokens if token.in_answer]
        return {"content": [reports.logprob_entry(token, self._engine, as_probs=self._as_probs) for token in of_answer]}


class _TextChoices:
    def __init__(self, engine: Engine, logprobs: bool, echo: bool) -> None:
        self._tokenizer = engine.tokenizer
        self._wanted = logprobs
        self._echo = echo
        self._offsets = Counter[int]()

    def whole(self, reply: Reply) -> Json:
        prompt = reply.finished.prompt
        before, text = ([Token(prompt.ids[0]), *prompt.scored], prompt.text) if self._echo else ([], "")
        tokens = [*before, *(token for token in reply.tokens if token.in_answer)]
        return {"text": text + reply.answer, "logprobs": self._logprobs(tokens, 0)}

    def changes(self, step: ReplyPiece) -> Iterator[Json]:
        tokens = [step.token] if step.token and step.token.in_answer and self._wanted else []
        if step.text or tokens or step.finished or step.progress:
            yield {"text": step.text, "logprobs": self._logprobs(tokens, self._offsets[step.index]) if tokens else None}
        self._offsets[step.index] += sum(len(self._tokenizer.decode([token.id])) for token in tokens)

    def _logprobs(self, tokens: Sequence[Token], offset: int) -> Json | None:
        if not self._wanted:
            return None
        texts = [self._tokenizer.decode([token.id]) for token in tokens]
        tops = [
            {self._tokenizer.decode([number]): logprob for number, logprob in reversed(token.top)} for token in tokens
        ]
        return {
            "tokens": texts,
            "token_logprobs": [token.logprob for token in tokens],
            "top_logprobs": [None if token.logprob is None else top for token, top in zip(tokens, tops, strict=True)],
            "text_offset": list(accumulate(map(len, texts), initial=offset))[:-1],
        }


async def _whole(replies: ApiReplies, body: Generation, head: Json, choice: Callable[[Reply], Json]) -> Response:
    every = await replies.whole()
    choices = [{"index": n, **choice(reply), "finish_reason": reply.finished.reason} for n, reply in enumerate(every)]
    usage = reports.usage([reply.finished for reply in every], replies.per_prompt)
    return respond({**head, "choices": choices, "usage": usage, **reports.report(body, every)})


def _streamed(
    replies: ApiReplies,
    body: ChatRequest | CompletionRequest,
    head: Json,
    changes: Callable[[ReplyPiece], Iterable[Json]],
    opening: Sequence[Json] = (),
) -> Response:
    """The last change of a reply carries its reason and its report."""

    async def chunks() -> AsyncIterator[Json]:
        for choice in opening:
            yield {**head, "choices": [choice]}
        async for step in replies.steps(with_progress=bool(body.return_progress)):
            step_chunks = [
                {
                    **head,
                    "choices": [{"index": step.index, **change, "finish_reason": None}],
                    **reports.watched(body, step),
                }
                for change in changes(step)
            ]
            if step.finished:
                step_chunks[-1]["choices"][0]["finish_reason"] = step.finished.reason
                step_chunks[-1] |= reports.report(body, [replies.streams[step.index].result()])
                if isinstance(body, CompletionRequest) and not body.stream_options:  # as llama.cpp does
                    step_chunks[-1]["usage"] = reports.usage([step.finished], 1)
            for chunk in step_chunks:
                yield chunk
        if body.stream_options and body.stream_options.include_usage:
            finished = [stream.result().finished for stream in replies.streams]
            usage = reports.usage(finished, replies.per_prompt)
            yield {**head, "choices": [], "usage": usage, "timings": reports.timings(finished[0])}

    return replies.streamed(chunks(), end=b"[DONE]")
