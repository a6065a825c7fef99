"""Hold the engine for the front ends: load it in the background, fall back where that is allowed, say how it stands.

PyTorch is imported only once loading begins, so that the page need not wait for it.
"""

import logging
import threading
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

from core.engine.base import Engine, ModelInfo
from core.engine.cache.chats import erase_files
from core.engine.relevance import ChatEmbedder, ChatRanker, Embedder, Ranker
from core.errors import HubError, LoadError, UnavailableError
from core.progress import Progress, Report, silent
from core.settings import ModelSettings

if TYPE_CHECKING:
    from core.models.base import LoadedModel

CPU_MODEL, GPU_MODEL = "unsloth/Qwen3.5-2B-GGUF:Q4_K_M", "Qwen/Qwen3.5-4B"
GPU_MODEL_BYTES = 11_500_000_000
FALLBACKS = ("HuggingFaceTB/SmolVLM2-256M-Video-Instruct", "demo")
DEMO_NOTE = "The demo model is a toy that knows only its examples."
log = logging.getLogger("mull")


@dataclass(frozen=True)
class Status:
    model: ModelInfo | None = None  # the one that answers, which goes on doing so while another loads
    progress: Progress | None = None
    error: str | None = None
    fallback: str | None = None  # why the model is not the default one

    @property
    def notices(self) -> list[str]:
        """What a user should know about the model that runs."""
        if self.model is None:
            return []
        stand_in = [f"Running {self.model.name} in place of Qwen3.5. {self.fallback}"] if self.fallback else []
        return [*stand_in, *([DEMO_NOTE] if self.model.name == "demo" else []), *self.model.notes]


class Host:
    def __init__(self, settings: ModelSettings) -> None:
        self.settings = settings
        self._report: Report = silent
        self.status = Status(progress=Progress("Starting"))
        self._engine: Engine | None = None
        self._embedder: Embedder | None = None
        self._ranker: Ranker | None = None
        self._loading = threading.Lock()

    @property
    def engine(self) -> Engine:
        if self._engine is None:
            raise UnavailableError(self.status.error or "Loading model")
        return self._engine

    @property
    def embedder(self) -> Embedder:
        """The model named for it, or else the chat model."""
        engine = self.engine
        return self._embedder or ChatEmbedder(engine)

    @property
    def ranker(self) -> Ranker:
        engine = self.engine
        return self._ranker or ChatRanker(engine)

    def load(self, report: Report = silent) -> None:
        """Load the named model, or the best default one to be had. A failure goes into `status`."""
        if not self._loading.acquire(blocking=False):
            return
        try:
            self._report = report
            self.status = replace(self.status, progress=Progress("Starting"), error=None)
            self._switch()
        except Exception as error:
            if not isinstance(error, LoadError):
                log.debug("Loading failed", exc_info=error)
            reason = (
                str(error)
                if isinstance(error, LoadError)
                else f"The model could not be loaded ({error!r}): check its files."
            )
            self.status = replace(self.status, progress=None, error=reason)
        finally:
            self._loading.release()

    def load_in_background(self, report: Report = silent) -> threading.Thread:
        """The thread ends with the load, and so do the OpenMP threads it used, which would slow the engine's."""
        self.status = replace(self.status, progress=self.status.progress or Progress("Starting"))
        thread = threading.Thread(target=self.load, args=(report,), name="loader", daemon=True)
        thread.start()
        return thread

    def forget(self, chat: str) -> None:
        erase_files(chat)
        if engine := self._engine:
            engine.forget(chat)

    def close(self) -> None:
        engine, self._engine = self._engine, None
        self.status = replace(self.status, model=None)
        if engine:
            engine.close()

    def _progress(self, progress: Progress) -> None:
        self.status = replace(self.status, progress=progress)
        self._report(progress)

    def _switch(self) -> None:
        from core.engine.local import LocalEngine

        self._load_encoders()
        loaded, fallback = self._first_available()
        if loaded:
            self.close()
            self._progress(Progress("Warming up; the first start also compiles kernels for this processor"))
            self._engine = LocalEngine(loaded, self.settings)
        self.status = Status(self.engine.info, fallback=fallback)

    def _load_encoders(self) -> None:
        embedding, rerank = self.settings.embedding_model, self.settings.rerank_model
        if embedding or rerank:
            from core.models.others.encoders import CrossEncoder, SentenceEncoder

            self._embedder = SentenceEncoder(embedding, self.settings, self._progress) if embedding else None
            self._ranker = CrossEncoder(rerank, self.settings, self._progress) if rerank else None

    def _first_available(self) -> tuple["LoadedModel | None", str | None]:
        """The model to run, or None to keep the one that runs; and why it is not the first choice."""
        from core.models.loading import load_model

        *preferred, last = [self.settings.model] if self.settings.model else [self._default(), *FALLBACKS]
        reason = None
        for name in (*preferred, last):
            if reason and self.status.model and name.endswith(self.status.model.name):
                break
            try:
                settings = self.settings.model_copy(update={"mmproj": None}) if reason else self.settings
                return load_model(name, settings, self._progress), reason
            except HubError as error:
                if name == last:
                    raise
                reason = reason or str(error)
        return None, reason

    def _default(self) -> str:
        from core.models.placement import free_bytes, gpu

        device = None if self.settings.device == "cpu" else gpu()
        return GPU_MODEL if device and free_bytes(device) >= GPU_MODEL_BYTES else CPU_MODEL
