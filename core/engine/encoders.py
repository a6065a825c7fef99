"""Embeddings and reranking, by models that are trained for it, or by the chat model if a flag says so."""

import threading
from collections import deque
from collections.abc import Callable, Generator, Iterable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from typing import Any, Protocol

import numpy as np
from cachetools import TTLCache

from core.engine.base import Engine, Reply, Stream
from core.engine.names import ModelNames
from core.model_store.disk import InstalledModel, resolved
from core.request.errors import LoadError, UnavailableError
from core.request.events import Report, silent
from core.request.groups import Pooling, Returns, Speed, Stopping, Thinking
from core.request.request import Message, RawPrompt, Request
from core.system.settings import ModelSettings

# Embed and rank. A chat model is trained for neither, so what it gives here is an approximation.

CHAT = "chat"  # as a flag names the chat model
JUDGING = "Say whether the document helps to answer the query. Answer only yes or no."


class Embedder(Protocol):
    @property
    def name(self) -> str: ...

    def embed(
        self, inputs: Sequence[RawPrompt], pooling: Pooling | None, *, cut: bool = False
    ) -> Generator[tuple[np.ndarray, int]]:
        """For each input, its vectors ([1, width] if pooled) and its tokens, of which too many are refused or `cut`."""


class Ranker(Protocol):
    @property
    def name(self) -> str: ...

    def rank(self, query: str, documents: Sequence[str], *, cut: bool = False) -> Generator[tuple[float, int]]:
        """For each document, its score and how many tokens were read."""


@dataclass(frozen=True)
class _ChatModel:
    engine: Engine
    owner: str

    @property
    def name(self) -> str:
        return self.engine.info.name

    def _replies(self, requests: Iterable[Request]) -> Generator[Reply]:
        """A few at a time, so that the queue keeps room for others. Closing this cancels them."""
        started = deque[Stream]()
        with ExitStack() as streams:
            for request in requests:
                started.append(streams.enter_context(self.engine.stream(replace(request, owner=self.owner))))
                if len(started) > self.engine.info.places // 2:
                    yield _whole(started.popleft())
            yield from map(_whole, started)


def _whole(stream: Stream) -> Reply:
    reply = stream.result()
    stream.raise_if_interrupted()
    return reply


class ChatEmbedder(_ChatModel):
    """Pools the hidden states after the last norm."""

    def embed(
        self, inputs: Sequence[RawPrompt], pooling: Pooling | None, *, cut: bool = False
    ) -> Generator[tuple[np.ndarray, int]]:
        requests = (Request(raw=raw, pooling=pooling or "mean", stopping=Stopping(max_tokens=0)) for raw in inputs)
        for reply in self._replies(requests):
            assert reply.finished.prompt.embedding is not None
            yield reply.finished.prompt.embedding, reply.finished.usage.prompt_tokens


class ChatRanker(_ChatModel):
    """The score is the probability of yes, among yes and no."""

    def rank(self, query: str, documents: Sequence[str], *, cut: bool = False) -> Generator[tuple[float, int]]:
        words = tuple(self.engine.tokenizer.encode(word)[0] for word in ("yes", "Yes", "no", "No"))
        requests = (
            Request(
                [Message("system", JUDGING), Message("user", f"Query: {query}\n\nDocument: {document}")],
                thinking=Thinking(enable_thinking=False),
                stopping=Stopping(max_tokens=1),
                returns=Returns(return_logits=True, select_tokens_id=words),
                speed=Speed(cache_prompt=False),  # each document's snapshot would push out a chat's
            )
            for document in documents
        )
        for reply in self._replies(requests):
            yes, no = np.logaddexp.reduce(reply.tokens[0].vectors["logits"].astype(float).reshape(2, 2), axis=1)
            yield float(np.exp(yes - np.logaddexp(yes, no))), reply.finished.usage.prompt_tokens


class Encoders:
    """The models that embed and rerank. The flags' stay, and those that requests name go once they are idle."""

    def __init__(
        self, settings: ModelSettings, names: ModelNames, chat_model: Callable[[], Engine], chat_name: Callable[[], str]
    ) -> None:
        self._settings, self._names = settings, names
        self._chat_model, self._chat_name = chat_model, chat_name
        self._loaded: dict[str, Any] = {}
        self._locks = {flag: threading.Lock() for flag in ("embedding_model", "rerank_model")}
        self._demanded: TTLCache[tuple[str, str], Any] = TTLCache(settings.max_models, settings.keep_alive)
        self._demanding = threading.Lock()
        self._expiry: threading.Timer | None = None

    def load_named(self, report: Report) -> None:
        """Those that flags name, so that a slip shows at the start."""
        for flag in self._locks:
            if flag in self._settings.model_fields_set and getattr(self._settings, flag) != CHAT:
                self._load(flag, report)

    @property
    def embedder_name(self) -> str:
        """Tells whose vectors they are, and loads nothing."""
        name = self._settings.embedding_model
        return f"{name} {self._chat_name()}" if name == CHAT else name

    def embedder(self, owner: str = "", report: Report = silent, name: str = "") -> Embedder:
        return self._chosen("embedding_model", name, report) or ChatEmbedder(self._chat_model(), owner)

    def ranker(self, owner: str = "", report: Report = silent, name: str = "") -> Ranker:
        return self._chosen("rerank_model", name, report) or ChatRanker(self._chat_model(), owner)

    def _chosen(self, flag: str, name: str, report: Report) -> Any:
        """The encoder of that name if it is on this machine, or else the flag's. None means the chat model."""
        usual = getattr(self._settings, flag)
        if name and (row := self._names.encoder(name)) and row.source != resolved(usual):
            return self._on_demand(flag, row, report)
        try:
            return None if usual == CHAT else self._load(flag, report)
        except LoadError as error:
            advice = f"{error.with_advice} To use a folder, name it with --{flag.replace('_', '-')}."
            raise UnavailableError(
                f"The {flag.replace('_', ' ')} could not be fetched or loaded.", advice=advice
            ) from error

    def _load(self, flag: str, report: Report) -> Any:
        with self._locks[flag]:
            if flag not in self._loaded:
                self._loaded[flag] = _kind(flag)(getattr(self._settings, flag), self._settings, report)
            return self._loaded[flag]

    def _on_demand(self, flag: str, row: InstalledModel, report: Report) -> Any:
        with self._demanding:
            try:
                found = self._demanded.get(key := (flag, row.source))
                self._demanded[key] = found = found or _kind(flag)(row.source, self._settings, report, offline=True)
            except LoadError as error:
                problem = f"{row.name} could not be loaded: name another model, or none for the default."
                raise UnavailableError(problem, advice=error.with_advice) from error
            if self._expiry:
                self._expiry.cancel()
            self._expiry = threading.Timer(min(self._settings.keep_alive, threading.TIMEOUT_MAX), self._expire)
            self._expiry.daemon = True
            self._expiry.start()
            return found

    def _expire(self) -> None:
        with self._demanding:
            self._demanded.expire()


def _kind(flag: str) -> Any:
    from core.models.encoders import CrossEncoder, SentenceEncoder  # it imports the kernels

    return SentenceEncoder if flag == "embedding_model" else CrossEncoder
