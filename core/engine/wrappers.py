"""What a server wraps around its engine: quotas, and numbers for Prometheus."""

import math
import threading
import time
from collections import defaultdict
from dataclasses import replace
from typing import Any

from limits import RateLimitItemPerHour
from limits.storage import MemoryStorage
from limits.strategies import MovingWindowRateLimiter
from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector

from core.engine.base import Engine, ModelInfo, Stream, Wrapped
from core.prompt.segments import Preview, View
from core.request.errors import ContextError, QuotaError, SettingError, TooManyRepliesError
from core.request.groups import Detail, Speed, Stopping, Thinking
from core.request.request import Attachment, Owner, Request, as_owner

AT_ONCE = 3
MAX_ATTACHMENTS = 20
MAX_COUNTED = 1_000_000  # characters of a prompt that is counted though it cannot fit


class Quotas:
    """Counts everyone's replies. Becoming a new visitor costs nothing, so the hourly limit is for an address."""

    def __init__(self, tokens: int, replies_an_hour: int) -> None:
        self.tokens = tokens
        self._rate = RateLimitItemPerHour(replies_an_hour)
        self._limiter = MovingWindowRateLimiter(MemoryStorage())
        self._lock = threading.RLock()
        self._running = defaultdict[str, int](int)

    def take(self, owner: Owner, replies: int) -> None:
        address = owner if owner.address is None else owner.address
        with self._lock:
            if not self._limiter.test(self._rate, address, cost=replies):
                minutes = math.ceil((self._limiter.get_window_stats(self._rate, address).reset_time - time.time()) / 60)
                raise QuotaError(
                    f"This public server limits the replies for each address to {self._rate.amount} an hour: "
                    f"try again in {max(minutes, 1)} min, or run Mull on your own machine."
                )
            if self._running.get(owner, 0) + replies > AT_ONCE:
                raise TooManyRepliesError(
                    f"This public server writes {AT_ONCE} replies at once for a visitor: wait for one."
                )
            self._limiter.hit(self._rate, address, cost=replies)
            self._running[owner] += replies

    def give_back(self, owner: Owner, replies: int = 1) -> None:
        with self._lock:
            self._running[owner] -= replies
            if not self._running[owner]:
                del self._running[owner]


class Capped(Wrapped):
    def __init__(self, engine: Engine, shares: Quotas) -> None:
        super().__init__(engine)
        self._shares = shares

    @property
    def info(self) -> ModelInfo:
        return replace(self.inner.info, places=AT_ONCE - 1)  # a batch leaves one for the chat

    def streams(self, request: Request) -> list[Stream]:
        shares = self._shares
        owner = as_owner(request.owner)
        count = request.choices.count
        for name, wanted in (("n", count), ("num_beams", request.choices.beams)):
            if wanted > AT_ONCE:
                raise SettingError(name, f"a public server allows at most {AT_ONCE}.")
        if request.every_step and (request.returns.return_logits or request.returns.return_all_probs):
            raise SettingError("stream", "a public server sends logits only for the last step: do not stream.")
        request = self._capped(request)
        shares.take(owner, count)
        try:
            streams = self.inner.streams(request)
        except BaseException:
            shares.give_back(owner, count)
            raise
        for stream in streams:
            stream.when_done(lambda _: shares.give_back(owner))
        return streams

    def count(self, request: Request, *, past_context: bool = False) -> int:
        if sum(len(message.text) for message in request.messages) > MAX_COUNTED:
            past_context = False
        return self.inner.count(self._capped(request), past_context=past_context)

    def prompt_text(self, request: Request, marker: str) -> str:
        return self.inner.prompt_text(self._capped(request), marker)

    def preview(self, request: Request) -> Preview:
        return self.inner.preview(self._capped(request))

    def sight(self, attachment: Attachment, detail: Detail) -> View:
        return self.inner.sight(attachment, detail.model_copy(update=self._lowered(detail)))

    def _capped(self, request: Request) -> Request:
        """Returns the request within a visitor's limits. Nothing of it goes to disk."""
        if len(request.attachments) > MAX_ATTACHMENTS:  # as with any full context, the page leaves out old turns
            raise ContextError(f"A public server takes {MAX_ATTACHMENTS} pictures, clips or scans: send fewer.")
        most = self._shares.tokens
        lowered = self._lowered(request.detail)
        notes = []
        if request.attachments:
            for name, tokens in lowered.items():
                notes.append(f"On this public server, a {name.partition('_')[0]} takes at most {tokens:,} tokens.")
        length = request.stopping.max_tokens
        if length is not None and length > most:
            notes.append(f"On this public server, a reply takes at most {most:,} tokens.")
        budget = request.thinking.reasoning_budget_tokens
        if budget is None or not 0 <= budget <= most // 2:
            request = replace(
                request,
                thinking=Thinking(reasoning_budget_tokens=most // 2).over(request.thinking),
                budget_note=f"On this public server, a thought takes at most {most // 2:,} tokens, so it was closed.",
            )
        if as_owner(request.owner).is_shared:
            speed = Speed(cache_prompt=False).over(request.speed)
            request = replace(request, speed=speed, implied=request.implied | {"cache_prompt"})
        return replace(
            request,
            stopping=Stopping(max_tokens=most if length is None else min(length, most)).over(request.stopping),
            detail=request.detail.model_copy(update=lowered),
            temporary=True,
            notes=(*request.notes, *notes),
        )

    def _lowered(self, detail: Detail) -> dict[str, Any]:
        usual = dict(self.inner.info.detail)
        return {
            name: usual[name]
            for name in ("picture_tokens", "video_tokens")
            if (getattr(detail, name) or 0) > usual[name]
        }


# Numbers for Prometheus. None has an owner for a label, and none counts cached tokens.

_SECONDS = (0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 120, 300)


class Metrics:
    def __init__(self) -> None:
        self.registry = registry = CollectorRegistry()
        self._owners: dict[Stream, str] = {}  # of the replies under way
        ProcessCollector(registry=registry)
        self.ready = Gauge("mull_model_ready", "1 while a model answers.", registry=registry)
        self.responses = Counter("mull_http_responses", "HTTP responses.", ["status"], registry=registry)
        self._open = Gauge("mull_replies_open", "Replies that wait or are being written.", registry=registry)
        self._ended = Counter("mull_replies", "Replies that have ended.", ["reason"], registry=registry)
        self._tokens = Counter("mull_tokens", "Tokens of prompts and replies.", ["kind"], registry=registry)
        self._first = Histogram(
            "mull_first_token_seconds", "Until the first token.", buckets=_SECONDS, registry=registry
        )
        self._decode = Counter("mull_writing_seconds", "From first to last token, of all replies.", registry=registry)

    def under_way(self, owner: str) -> list[Stream]:
        return [stream for stream, its_owner in list(self._owners.items()) if its_owner == owner]

    def follow(self, stream: Stream, owner: str) -> None:
        self._owners[stream] = owner
        self._open.inc()
        stream.when_done(self._count)

    def _count(self, stream: Stream) -> None:
        del self._owners[stream]
        self._open.dec()
        last = stream.finished
        if stream.error or last is None:
            self._ended.labels("error").inc()
            return
        self._ended.labels(last.reason).inc()
        self._tokens.labels("prompt").inc(last.usage.prompt_tokens)
        self._tokens.labels("reply").inc(last.usage.completion_tokens)
        self._first.observe(last.timings.first_token)
        self._decode.inc(last.timings.decode)


class Counted(Wrapped):
    def __init__(self, engine: Engine, metrics: Metrics) -> None:
        super().__init__(engine)
        self._metrics = metrics

    def streams(self, request: Request) -> list[Stream]:
        for stream in (streams := self.inner.streams(request)):
            self._metrics.follow(stream, request.owner)
        return streams
