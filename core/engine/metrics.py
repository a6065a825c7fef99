"""Numbers for Prometheus. None has an owner for a label, and none counts cached tokens."""

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector

from core.engine.base import Engine, Wrapped
from core.engine.stream import Stream
from core.request.request import Request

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
