"""Embeddings and reranking, by the models that flags name, or else by the chat model."""

from collections import deque
from collections.abc import Generator, Iterable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from typing import Protocol

import numpy as np

from core.engine.base import Engine, Reply, Stream
from core.request.events import Report
from core.request.groups import Pooling, Returns, Speed, Stopping, Thinking
from core.request.request import Message, RawPrompt, Request
from core.system.settings import ModelSettings

# Embed and rank. A chat model is trained for neither, so what it gives here is an approximation.

JUDGING = "Say whether the document helps to answer the query. Answer only yes or no."


class Embedder(Protocol):
    @property
    def name(self) -> str: ...

    def embed(self, inputs: Sequence[RawPrompt], pooling: Pooling | None) -> Generator[tuple[np.ndarray, int]]:
        """For each input, its vectors ([1, width] if pooled) and how many tokens it had."""


class Ranker(Protocol):
    @property
    def name(self) -> str: ...

    def rank(self, query: str, documents: Sequence[str]) -> Generator[tuple[float, int]]:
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

    def embed(self, inputs: Sequence[RawPrompt], pooling: Pooling | None) -> Generator[tuple[np.ndarray, int]]:
        requests = (Request(raw=raw, pooling=pooling or "mean", stopping=Stopping(max_tokens=0)) for raw in inputs)
        for reply in self._replies(requests):
            assert reply.finished.prompt.embedding is not None
            yield reply.finished.prompt.embedding, reply.finished.usage.prompt_tokens


class ChatRanker(_ChatModel):
    """The score is the probability of yes, among yes and no."""

    def rank(self, query: str, documents: Sequence[str]) -> Generator[tuple[float, int]]:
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
    """The models that embed and rerank, where flags name any. They stay while chat models are switched."""

    def __init__(self, settings: ModelSettings) -> None:
        self._settings = settings
        self._embedder: Embedder | None = None
        self._ranker: Ranker | None = None

    def load(self, report: Report) -> None:
        """Loads those that are not loaded yet."""
        settings = self._settings
        if not settings.embedding_model and not settings.rerank_model:
            return
        from core.models.others.encoders import CrossEncoder, SentenceEncoder  # it imports transformers

        if settings.embedding_model and not self._embedder:
            self._embedder = SentenceEncoder(settings.embedding_model, settings, report)
        if settings.rerank_model and not self._ranker:
            self._ranker = CrossEncoder(settings.rerank_model, settings, report)

    def embedder(self, chat_model: Engine, owner: str) -> Embedder:
        return self._embedder or ChatEmbedder(chat_model, owner)

    def ranker(self, chat_model: Engine, owner: str) -> Ranker:
        return self._ranker or ChatRanker(chat_model, owner)
