"""One reply: from the server's chunks to our events.

The text goes through the same reader as a local model's, so stops, loops and inline tags are handled alike.
"""

import asyncio
import time
from collections import defaultdict
from collections.abc import Awaitable, Callable, Sequence
from contextlib import aclosing

from core.engine.base import Stream
from core.engine.remote.body import refused_field, set_by_caller
from core.engine.remote.messages import escaped
from core.engine.remote.server import (
    LARGER_CONTEXT,
    MALFORMED,
    Json,
    Served,
    Server,
    cut_off,
    not_understood,
    reasoning_in,
)
from core.reply.reader import ReplyReader, StopStrings, style_for
from core.reply.tools import functions_of, read_json
from core.request.errors import ContextError, MullError, RequestError, TimeLimitError, timed_out
from core.request.events import Event, Finished, Progress, Reason, Reasoning, Timings, Token, ToolCall, Usage
from core.request.request import Request
from core.sampling.budget import CIRCLING, SPENT
from core.system.logs import log

WATCH_SECONDS = 0.05
GRACE_TOKENS = 16  # past the budget, for a server that closes the thought itself
UNTHOUGHT = "The model's server cannot go on from a thought, so the answer was written without it."
UNCLOSABLE = "The model's server has no way to end a thought, so this one ran to its end."


class Echo:
    """Drops a text from the start of a stream, if the stream repeats it."""

    def __init__(self, text: str = "") -> None:
        self._text = text.strip()
        self._held = ""

    def feed(self, piece: str) -> str:
        if not self._text:
            return piece
        self._held += piece
        if (start := self._held.lstrip()) != self._text and self._text.startswith(start):
            return ""
        text = self._text
        self._text = ""
        return start.removeprefix(text) if start.startswith(text) else self._held


class Relay:
    def __init__(
        self,
        server: Server,
        served: Served,
        request: Request,
        body: Json,
        stream: Stream,
        notes: Sequence[str],
        *,
        arrived: float,
        on_model: Callable[[str], Awaitable[Served]],
    ) -> None:
        """`on_model` is given the model's name in the reply, and returns the model that the server now runs."""
        self._on_model: Callable[[str], Awaitable[Served]] | None = on_model
        self._server = server
        self._served = served
        self._request = request
        self._body = body
        self.stream = stream
        self._notes = list(notes)
        self._arrived = arrived
        self._sent = time.perf_counter()
        self._first = 0.0
        self._messages = body["messages"]
        self._begun = dict[str, str]()
        if self._messages[-1]["role"] == "assistant" and "tool_calls" not in self._messages[-1]:
            *self._messages, self._begun = self._messages
        wanted = request.thinking.enable_thinking
        functions = functions_of(request.offered_tools)
        inline = served.thinks_inline and (served.thinks_unasked if wanted is None else wanted)
        skip = request.structure.skips_bad_calls
        self._reader = ReplyReader(
            served.reply_format.thought_parser(
                thinking=inline and not self._begun.get("content"), begun=bool(self._begun)
            ),
            StopStrings(request.stopping.stop or (), keep=bool(request.stopping.print_stop_words)),
            served.reply_format.call_parser(functions, skip_failures=skip) if functions else None,
            style=style_for(request.thinking.reasoning_format),
        )
        self._calls = defaultdict[int, Json](lambda: {"name": "", "arguments": ""})
        self._apart = False  # whether the thought that is open came in a field of its own
        self._written = self._earlier = self._thought = self._cached = 0  # tokens
        self._reason: str | None = None
        self._overran = False  # whether a thought went on that should have been closed

    async def run(self, explain: Callable[[MullError], Awaitable[MullError]]) -> None:
        """The stream always ends, and keeps what came. `explain` may find a better reason for a failure."""
        self.stream.put(Progress("Waiting for the model's server"))
        try:
            body = self._continuing(self._begun) if self._begun else self._body
            await self._watched(body, closable=self._served.ends_thoughts)
            if self._reason is None and self._reader.thinking and not self.stream.cancelled:
                await self._watched(self._closing(), closable=False)
            self._finish()
        except (MullError, *MALFORMED) as error:
            self._say(self._reader.finish())
            failure = error if isinstance(error, MullError) else not_understood()
            if not self._first and not isinstance(failure, TimeLimitError):
                failure = await explain(failure)
            if failure.advice:  # the message itself may quote a prompt
                log.warning("A reply from the model's server failed. %s", failure.advice)
            self.stream.fail(failure)

    async def _watched(self, body: Json, *, closable: bool = True) -> None:
        """Stop must not wait for a server that is silent."""
        reading = asyncio.create_task(self._read(body, closable))
        limit = self._request.stopping.timeout_ms or 0
        try:
            while not self.stream.cancelled and not (closable and self.stream.answer_forced and self._reader.thinking):
                if 0 < limit < 1000 * (time.perf_counter() - self._arrived):
                    raise timed_out(limit)
                if (await asyncio.wait([reading], timeout=WATCH_SECONDS))[0]:
                    return reading.result()
        finally:
            reading.cancel()
            await asyncio.gather(reading, return_exceptions=True)

    async def _read(self, body: Json, closable: bool) -> None:
        begun = body["messages"][-1] if body.get("continue_final_message") and self._served.dialect.echoes else {}
        echoes = Echo(begun.get("reasoning_content", "")), Echo(begun.get("content", ""))
        try:
            async with aclosing(self._server.chunks(body)) as chunks:
                async for chunk in chunks:
                    await self._note_model(chunk.get("model"))
                    self._take(chunk, *echoes)
                    if self._reader.stops.found:
                        return
                    if closable and (note := self._why_to_close()):
                        self._notes.append(note)
                        return
                    if not self._served.ends_thoughts and self._reader.thinking:
                        self._overran = self._overran or self.stream.answer_forced or bool(self._why_to_close())
        except RequestError as error:
            if not (refused := refused_field(body, self._served, str(error))):
                raise
            if refused[0] in set_by_caller(self._request) - {"reasoning_budget_tokens"}:  # which is then kept to here
                self._notes.append(f"{refused[0]} has no effect: the model's server refuses it.")
            self._body = _without(self._body, refused[1])
            return await self._read(_without(body, refused[1]), closable)
        if self._reason in (None, "abort"):
            raise cut_off()

    async def _note_model(self, name: object) -> None:
        """llama-server and LM Studio answer with the model that they have, whichever was asked for."""
        if not (name and isinstance(name, str) and self._on_model):
            return
        on_model, self._on_model = self._on_model, None
        if (served := await on_model(name)).id != self._served.id:
            self.stream.model = served.name
            self._notes.append(f"The model's server has changed to {served.name}, which wrote this reply.")

    def _take(self, chunk: Json, thought_echo: Echo, answer_echo: Echo) -> None:
        choice = (chunk.get("choices") or [{}])[0]
        delta = choice.get("delta") or {}
        thinking = self._reader.thinking
        thought = thought_echo.feed(reasoning_in(delta))
        answer = answer_echo.feed(delta.get("content") or "")
        text = ""
        if thought and not self._reader.answering:
            text = thought if thinking else self._reader.parser.tags.thought_start + thought
            self._apart = True
        if self._apart and (answer or delta.get("tool_calls")):
            text = text + self._reader.parser.tags.thought_end
            self._apart = False
        for call in delta.get("tool_calls") or ():
            for key, piece in (call.get("function") or {}).items():
                self._calls[call.get("index", 0)][key] += piece or ""
        if text or answer or delta.get("tool_calls"):
            self._first = self._first or time.perf_counter()
            self._written = self._written + 1
            self._say(self._reader.feed((text + answer).encode(errors="replace")))
        if self._request.returns.top_logprobs is not None:
            self._say([self._token(entry) for entry in (choice.get("logprobs") or {}).get("content") or ()])
        self._count(chunk.get("usage") or {}, chunk.get("timings") or {})
        self._thought = self._written if self._reader.thinking else self._thought
        self._reason = choice.get("finish_reason") or self._reason

    def _count(self, usage: Json, timings: Json) -> None:
        """Until the server says otherwise, a chunk is a token."""
        if (written := usage.get("completion_tokens", timings.get("predicted_n"))) is not None:
            self._written = self._earlier + written
        if not self._earlier and (
            read := usage.get("prompt_tokens") or timings.get("prompt_n", 0) + timings.get("cache_n", 0)
        ):
            self.stream.prompt_tokens = read
            self._cached = (usage.get("prompt_tokens_details") or {}).get("cached_tokens") or timings.get("cache_n", 0)

    def _token(self, entry: Json) -> Token:
        """Some servers give no ids, and their tokens are numbered downwards from -1."""
        spelt: dict[int, bytes] = {}

        def numbered(candidate: Json) -> tuple[int, float]:
            number = candidate.get("id", -1 - len(spelt))
            spelt[number] = bytes(candidate.get("bytes") or candidate["token"].encode(errors="replace"))
            return number, candidate["logprob"]

        chosen = numbered(entry)
        runners_up = (entry.get("top_logprobs") or [])[: self._request.returns.top_logprobs]
        top = [chosen if runner_up["token"] == entry["token"] else numbered(runner_up) for runner_up in runners_up]
        return Token(*chosen, top, self._reader.answering, spelt=spelt)

    def _why_to_close(self) -> str | None:
        """The note for a thought that has to end now."""
        thinking = self._request.thinking
        most = self._body.get("max_tokens")
        if not self._reader.thinking or self._reason or (most is not None and self._written >= most):
            return None
        if self._reader.watch.circling and thinking.loop_watch is not False:
            return CIRCLING
        grace = GRACE_TOKENS if "thinking_token_budget" in self._body else 0
        budget = thinking.reasoning_budget_tokens
        if budget is not None and 0 <= budget <= self._written - grace:
            return self._request.budget_note or SPENT
        return None

    def _closing(self) -> Json:
        """Close the thought, and give the request for the answer."""
        self._say(self._reader.feed(self._reader.parser.tags.thought_end.encode()))
        self._earlier = self._written
        self._apart = False
        if "max_tokens" in self._body:
            self._body["max_tokens"] = max(self._body["max_tokens"] - self._written, 1)
        thought = self._begun.get("reasoning_content", "") + escaped(self.stream.text(Reasoning))
        if self._served.dialect.continues_thought:
            return self._continuing({"role": "assistant", "reasoning_content": thought, "content": ""}, closed=True)
        self._notes.append(UNTHOUGHT)
        return self._unthinking() | {"messages": self._messages}

    def _continuing(self, begun: Json, *, closed: bool = False) -> Json:
        dialect = self._served.dialect
        answering = closed or bool(begun["content"])
        if not answering and not dialect.continues_thought:
            self._notes.append("The model's server cannot go on from a thought, so it began a new one.")
            return self._body | {"messages": self._messages}
        if dialect.echoes:
            body = self._body
            part = "content" if answering else "reasoning_content"
        else:
            body = self._unthinking() if answering else self._body
            part = ""
        more = {"continue_final_message": part or True, "add_generation_prompt": False}
        return body | more | {"messages": [*self._messages, begun]}

    def _unthinking(self) -> Json:
        body = _without(self._body, "thinking_token_budget")
        return self._served.switch.applied(body, thinking=False) if self._served.switch else body

    def _finish(self) -> None:
        self._say(self._reader.finish())
        reader = self._reader
        now = time.perf_counter()
        reason: Reason = "length" if self._reason == "length" else "stop"
        if self._reason is None and not reader.stops.found:
            reason = "cancelled"
        if reason == "stop":
            self._say([_call(pieces) for pieces in self._calls.values()])
            reason = "tool_calls" if self._calls or (reader.calls and reader.calls.calls) else reason
        context = self._served.context
        if self._served.dialect.truncates and context and self.stream.prompt_tokens >= context - 1:
            problem = f"The model's server cut the prompt to its context of {context:,} tokens: shorten it."
            raise ContextError(problem, context + 1, context, advice=LARGER_CONTEXT)
        if self._overran:
            self._notes.append(UNCLOSABLE)
        private = self._served.dialect.salts or not self._request.owner  # or the count could be another's prompt
        usage = Usage(self.stream.prompt_tokens, self._cached * private, self._written, self._thought)
        first = self._first or now
        timings = Timings(first - self._arrived, first - self._sent, now - first, self._sent - self._arrived)
        self.stream.put(Finished(reason, usage, timings, tuple(self._notes), reader.stops.found))

    def _say(self, events: Sequence[Event]) -> None:
        for event in events:
            self.stream.put(event)


def _without(body: Json, field: str) -> Json:
    gone = ("logprobs", "top_logprobs") if field == "logprobs" else (field,)
    return {name: value for name, value in body.items() if name not in gone}


def _call(call: Json) -> ToolCall:
    if not isinstance(arguments := read_json(call["arguments"] or "{}"), dict):
        raise ValueError("a call's arguments are no object")
    return ToolCall(call["name"], arguments)
