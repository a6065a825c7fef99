"""llama.cpp's own routes. Embeddings and reranking are in `relevance.py`."""

from collections import Counter
from collections.abc import AsyncIterator, Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

from fastapi import APIRouter, Request, Response
from pydantic import BaseModel, Field, StrictInt

import core
from core.engine.base import Engine, ModelInfo, Reply
from core.engine.wrappers import Metrics
from core.prompt.infill import Infill, infill_stops
from core.request.errors import SettingError, UnavailableError
from core.request.events import Token
from ui.api import reports
from ui.api.bodies import Body, Generation, Watched
from ui.api.media import Api, MediaReader
from ui.api.messages import MARKER, ChatRequest, Mixed, Prompts, read_prompts
from ui.api.naming import Named
from ui.api.replies import ApiReplies
from ui.api.wire import Json, Many, respond

MAX_CHARACTERS = 2_000_000  # to tokenize, which takes some hundred bytes for each
_ALWAYS = {"return_input_ids": True, "return_output_ids": True}  # every reply tells of them


class _Completing(Watched):
    return_tokens: bool | None = None
    response_fields: Many[str] | None = Field(default=None, description="Keep only these keys; a/b is a nested one.")


class Completion(_Completing):
    prompt: Prompts


class ExtraFile(BaseModel):
    text: str
    filename: str = "tmp"


class InfillRequest(_Completing):
    input_prefix: str
    input_suffix: str
    input_extra: Many[ExtraFile] | None = None
    prompt: str | None = Field(default=None, description="Follows the prefix.")


class Tokenize(Body):
    content: str | Mixed | None = None
    add_special: bool = False
    parse_special: bool = True
    with_pieces: bool = False


class Detokenize(Body):
    tokens: Many[StrictInt] | None = None


def infill_request(
    body: Generation, engine: Engine, prefix: str, suffix: str, files: Sequence[tuple[str, str]], **given: Any
) -> core.Request:
    """The reply gets its `max_tokens` of the context, up to half; or else a quarter."""
    context = engine.info.context
    tokenizer = engine.tokenizer
    for_reply = min(body.settings.stopping.max_tokens or context // 4, context // 2)
    raw = Infill(prefix, suffix, files).tokens(tokenizer, context - for_reply)
    return body.request(
        engine,
        raw=raw,
        stop_words_list=(*(body.settings.stopping.stop_words_list or ()), *infill_stops(tokenizer)),
        **given,
    )


@dataclass(frozen=True)
class LlamaApi(Api):
    metrics: Metrics

    def router(self) -> APIRouter:
        router = APIRouter()
        router.post("/completion")(self.complete)
        router.post("/completions")(self.complete)
        router.post("/infill")(self.infill)
        router.post("/tokenize")(self.tokenize)
        router.post("/detokenize")(self.detokenize)
        router.post("/apply-template")(self.apply_template)
        router.get("/props")(self.props)
        router.get("/slots")(self.slots)
        router.get("/lora-adapters")(self.adapters)
        return router

    async def complete(self, body: Completion, connection: Request, engine: Named) -> Response:
        def requests() -> list[core.Request]:
            return [
                body.request(engine, raw=raw, **_ALWAYS) for raw in read_prompts(body.prompt, self.urls(), "prompt")
            ]

        return await self._answer(body, connection, engine, requests)

    async def infill(self, body: InfillRequest, connection: Request, engine: Named) -> Response:
        prefix = body.input_prefix + (body.prompt or "")
        files = [(x.filename, x.text) for x in body.input_extra or ()]
        return await self._answer(
            body,
            connection,
            engine,
            lambda: [infill_request(body, engine, prefix, body.input_suffix, files, **_ALWAYS)],
        )

    async def _answer(
        self, body: _Completing, connection: Request, engine: Engine, requests: Callable[[], Iterable[core.Request]]
    ) -> Response:
        replies = await ApiReplies.start(engine, body, connection, requests)
        if body.stream:
            return replies.streamed(_chunks(engine, body, replies))
        results = [_result(engine, body, index, reply) for index, reply in enumerate(await replies.whole())]
        return respond(results if len(results) > 1 else results[0])

    def tokenize(self, body: Tokenize, engine: Named) -> Response:
        tokenizer = engine.tokenizer
        parts: Mixed = body.content if isinstance(body.content, list) else [body.content or ""]
        if sum(len(part) for part in parts if isinstance(part, str)) > MAX_CHARACTERS:
            raise SettingError("content", f"it has over {MAX_CHARACTERS:,} characters: send it in parts.")
        tokenizer.check("content", (part for part in parts if isinstance(part, int)))
        tokens = list(tokenizer.opening) if body.add_special and parts and isinstance(parts[0], str) else []
        for part in parts:
            tokens += (
                [part]
                if isinstance(part, int)
                else tokenizer.encode(part if body.parse_special else tokenizer.escape(part))
            )
        pieces = [{"id": token, "piece": _piece(tokenizer.spelling(token))} for token in tokens if body.with_pieces]
        return respond({"tokens": pieces or tokens, **reports.notes(body)})

    def detokenize(self, body: Detokenize, engine: Named) -> Response:
        tokenizer = engine.tokenizer
        tokenizer.check("tokens", body.tokens or ())
        return respond({"content": tokenizer.decode(body.tokens or ()), **reports.notes(body)})

    def apply_template(self, body: ChatRequest, connection: Request, engine: Named) -> Response:
        media = MediaReader.of(self.manager, self.urls(), connection, body)
        return respond({"prompt": engine.prompt_text(body.read(engine, media), MARKER), **reports.notes(body)})

    async def props(self, engine: Named) -> Json:
        info = engine.info
        tokenizer = engine.tokenizer
        return {
            "default_generation_settings": {
                "params": _settings(Generation(), info.sampling.plain, info),
                "n_ctx": info.context,
            },
            "total_slots": info.places,
            "model_alias": info.name,
            "model_path": info.name,  # the path is no business of a caller's
            "modalities": {"vision": info.sees, "video": info.sees, "audio": False},
            "media_marker": MARKER,
            "chat_template": info.template,
            "chat_template_caps": {
                f"supports_{name}": info.shows_tools for name in ("tools", "tool_calls", "parallel_tool_calls")
            },
            "bos_token": tokenizer.decode(tokenizer.opening),
            "eos_token": info.end_token,
            "backend": info.backend,
            "build_info": f"mull {core.VERSION}",
            "is_sleeping": False,
        }

    async def slots(self, connection: Request, fail_on_no_slot: bool = False) -> list[Json]:
        """A caller sees only their own replies, so a slot that another has looks idle."""
        info = self.manager.info
        streams = self.metrics.under_way(connection.state.owner)
        if fail_on_no_slot and len(streams) >= info.places:
            raise UnavailableError("no slot available")
        slots: list[Json] = [{"id": n, "n_ctx": info.context, "is_processing": False} for n in range(info.places)]
        for slot, stream in zip(slots, streams, strict=False):
            slot["is_processing"] = True
            slot["n_prompt_tokens"] = stream.prompt_tokens
            slot["next_token"] = [{"has_next_token": True, "n_decoded": stream.written}]
        return slots

    async def adapters(self) -> list[Json]:
        """A request that names none gets none."""
        return [{"id": number, "path": name, "scale": 0.0} for number, name in enumerate(self.manager.info.adapters)]


async def _chunks(engine: Engine, body: _Completing, replies: ApiReplies) -> AsyncIterator[Json]:
    written = Counter[int]()
    async for step in replies.steps(with_progress=bool(body.return_progress)):
        tokens = [step.token] if step.token else []
        stream = replies.streams[step.index]
        written[step.index] += len(tokens)
        if tokens or step.text or step.progress:
            chunk = {"index": step.index, "content": step.text, "tokens": [token.id for token in tokens], "stop": False}
            counts = {"id_slot": -1, "tokens_predicted": written[step.index], "tokens_evaluated": stream.prompt_tokens}
            yield chunk | counts | _probabilities(engine, body, tokens) | reports.watched(body, step)
        if step.finished:
            yield _result(engine, body, step.index, stream.result())


def _result(engine: Engine, body: _Completing, index: int, reply: Reply) -> Json:
    finished = reply.finished
    counts = reply.finished.usage
    info = engine.info
    prompt = finished.prompt.text
    result = {
        "index": index,
        "content": "" if body.stream else reply.answer,
        "tokens": [token.id for token in reply.tokens] if body.return_tokens and not body.stream else [],
        "id_slot": -1,
        "stop": True,
        "model": info.name,
        "tokens_predicted": counts.completion_tokens,
        "tokens_evaluated": counts.prompt_tokens,
        "tokens_cached": counts.cached_tokens,
        "generation_settings": _settings(body, finished.sampling, info),
        "prompt": prompt,
        "has_new_line": "\n" in reply.answer,
        "truncated": finished.reason == "length" and counts.prompt_tokens + counts.completion_tokens >= info.context,
        "stop_type": "word" if finished.stop else {"stop": "eos", "length": "limit"}.get(finished.reason, "none"),
        "stopping_word": finished.stop or "",
        **({} if body.stream else _probabilities(engine, body, reply.tokens)),
        **reports.report(body, [reply]),
    }
    return dict(_kept(result, body.response_fields)) if body.response_fields else result


def _probabilities(engine: Engine, body: Watched, tokens: Sequence[Token]) -> Json:
    if body.settings.returns.top_logprobs is None:
        return {}
    entries = [reports.logprob_entry(token, engine, as_probs=body.post_sampling_probs) for token in tokens]
    return {"completion_probabilities": entries}


def _settings(body: Generation, defaults: core.Sampling, info: ModelInfo) -> Json:
    """The sampling that holds, under llama.cpp's names."""
    banned = (body.settings.stopping.eos_token_id or info.end_ids) if body.settings.stopping.ignore_eos else ()
    bans = [{"token": token, "bias": None} for token in banned]
    given = [*body.settings.sampling, ("logit_bias", body.logit_bias or bans)]
    sampling = {name: value for name, value in (*defaults, *given) if value is not None}
    limit = -1 if body.settings.stopping.max_tokens is None else body.settings.stopping.max_tokens
    stopping: Json = {
        "n_predict": limit,
        "max_tokens": limit,
        "stop": body.settings.stopping.stop or [],
        "ignore_eos": bool(body.settings.stopping.ignore_eos),
    }
    return {
        "seed": -1,
        **sampling,
        **stopping,
        "stream": bool(body.stream),
        "n_probs": body.settings.returns.top_logprobs or 0,
    }


def _kept(result: Json, paths: Sequence[str]) -> Iterable[tuple[str, Any]]:
    for path in paths:
        found: Any = result
        for key in path.split("/"):
            found = found.get(key) if isinstance(found, dict) else None
        if found is not None:
            yield path, found


def _piece(data: bytes) -> str | list[int]:
    try:
        return data.decode()
    except UnicodeDecodeError:
        return list(data)
