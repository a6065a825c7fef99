"""The models that embed and rerank, where flags name any. They stay while chat models are switched."""

from core.engine.base import Engine
from core.engine.relevance import ChatEmbedder, ChatRanker, Embedder, Ranker
from core.request.progress import Report
from core.system.settings import ModelSettings


class Encoders:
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
