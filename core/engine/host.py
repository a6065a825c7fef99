"""Hold the engine for the front ends: load it in the background, fall back where that is allowed, say how it stands.

PyTorch is imported only once loading begins, so that the page need not wait for it.
"""

import contextlib
import threading
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial

from core.engine.base import STOPPING, SWITCHING, Engine, Lender, ModelInfo
from core.engine.cache.chats import erase_files
from core.engine.relevance import ChatEmbedder, ChatRanker, Embedder, Ranker
from core.errors import HubError, LoadError, MullError, UnavailableError
from core.logs import log
from core.preferences import changing_preferences, read_preferences
from core.progress import Progress, Report, silent
from core.settings import ModelSettings
from core.weights.names import without_link

CPU_MODEL, GPU_MODEL = "unsloth/Qwen3.5-2B-GGUF:Q4_K_M", "Qwen/Qwen3.5-4B"
GPU_MODEL_BYTES = 10_000_000_000
STAND_IN = "HuggingFaceTB/SmolVLM2-500M-Video-Instruct"
SMALLER_STAND_IN = "HuggingFaceTB/SmolVLM2-256M-Video-Instruct"  # which may be on disk when the hub cannot be reached
FALLBACKS = (STAND_IN, SMALLER_STAND_IN, "demo")
THINKER, THINKER_DOWNLOAD_BYTES = "HuggingFaceTB/SmolLM3-3B", 6_170_000_000  # on offer, as the stand-in does not think
PACKED_BITS = {STAND_IN: 8, SMALLER_STAND_IN: 8, THINKER: 4}  # on a CPU, unless --model names them
DEMO_NOTE = "The demo model is a toy that knows only its examples."
NO_MODEL = "The server could not load its model."
WAIT_SECONDS = 0.1  # between looks at the replies that a switch waits for
_FOR_ONE_MODEL: dict[str, object] = {"mmproj": None, "template": None, "lora": [], "remote_key": None}


@dataclass(frozen=True)
class Status:
    model: ModelInfo | None = None  # the one that answers, which goes on doing so while another loads
    progress: Progress | None = None
    error: str | None = None
    fallback: str | None = None  # which model was wanted, and why it does not run
    source: str = ""  # of the model, as `--model` takes it

    @property
    def offers_thinker(self) -> bool:
        """Whether the model that runs is only a stand-in, and another could be had from where that came."""
        return self.model is not None and bool(self.fallback) and self.source == STAND_IN

    @property
    def notices(self) -> list[str]:
        """What a user should know about the model that runs."""
        if self.model is None:
            return []
        stand_in = [f"Running {self.model.name} in place of {self.fallback}"] if self.fallback else []
        return [*stand_in, *([DEMO_NOTE] if self.model.name == "demo" else []), *self.model.notes]

    def for_visitors(self) -> "Status":
        """Without the paths, addresses and flags, which only whoever started Mull should see or can use."""
        return Status(
            model=replace(self.model, notes=(), files=()) if self.model else None,
            progress=Progress("Loading the model", self.progress.fraction) if self.progress else None,
            error=NO_MODEL if self.error and not self.model else None,
            fallback="the model that was wanted." if self.fallback else None,
        )


class _Superseded(BaseException):
    """Ends a load that is no longer wanted, through whatever handles failures on its way."""


class Host:
    def __init__(self, settings: ModelSettings, lender: Lender | None = None) -> None:
        self.settings, self.lender = settings, lender
        self.wrap: Callable[[Engine], Engine] = lambda engine: engine
        """What a server puts around whichever engine runs."""
        self.status = Status(progress=Progress("Starting"))
        self._engine: Engine | None = None
        self._stopping = False
        self._embedder: Embedder | None = None
        self._ranker: Ranker | None = None
        self._loading, self._latest = threading.Lock(), object()
        self.try_again: Callable[[], object] = self.load_in_background
        """Repeats the latest load."""

    @property
    def engine(self) -> Engine:
        if engine := self._engine:
            return self.wrap(engine)
        if self._stopping:
            raise UnavailableError(STOPPING)
        if error := self.status.error:
            raise UnavailableError(NO_MODEL, advice=error)
        raise UnavailableError("Loading model")

    def embedder(self, owner: str) -> Embedder:
        """The model named for it, or else the chat model."""
        engine = self.engine
        return self._embedder or ChatEmbedder(engine, owner)

    def ranker(self, owner: str) -> Ranker:
        engine = self.engine
        return self._ranker or ChatRanker(engine, owner)

    def load(self, report: Report = silent, name: str | None = None, *, remember: bool = False) -> None:
        """Load a model in place of the one that runs or loads. A failure goes into `status`, and the old one stays.

        Without a name it is the one in the settings, or else the last one chosen, or the best default to be had.
        """
        self.load_in_background(report, name, remember=remember).join()

    def load_in_background(
        self, report: Report = silent, name: str | None = None, *, remember: bool = False
    ) -> threading.Thread:
        """The thread ends with the load, and so do the OpenMP threads it used, which would slow the engine's."""
        thread = threading.Thread(target=self._load_to_be(report, name, remember), name="loader", daemon=True)
        thread.start()
        return thread

    def load_on_this_thread(self) -> None:
        """A lender catches the weights that go to the GPU only on the thread that imported it."""
        self._load_to_be(silent, None, False)()

    def _load_to_be(self, report: Report, name: str | None, remember: bool) -> Callable[[], None]:
        self._latest = ticket = object()
        self._stopping = False
        self.try_again = partial(self.load_in_background, silent, name, remember=remember)
        stage = "Waiting for the step that the last load is at" if self._loading.locked() else "Starting"
        self.status = replace(self.status, progress=Progress(stage), error=None)

        def advance(progress: Progress) -> None:
            if self._latest is not ticket:
                raise _Superseded
            self.status = replace(self.status, progress=progress)
            report(progress)

        def load() -> None:
            with self._loading, contextlib.suppress(_Superseded):
                error = self._switch(name, advance)
                if name and remember and not error:
                    with contextlib.suppress(MullError), changing_preferences() as preferences:
                        preferences.model = name
                if self._latest is ticket:
                    self.status = replace(self.status, progress=None, error=error)

        return load

    def settings_for(self, name: str) -> ModelSettings:
        """Some flags were meant for the model that Mull was started with, and no other."""
        settings = self.settings
        if name == (settings.model or self.default_model()):
            return settings
        if name in PACKED_BITS and not settings.pack and settings.dtype == "auto" and not self._has_gpu():
            settings = settings.model_copy(update={"pack": PACKED_BITS[name]})
        return settings.model_copy(update=_FOR_ONE_MODEL)

    def _has_gpu(self) -> bool:
        from core.models.placement import likely_on_cpu

        return not likely_on_cpu(self.settings.device)

    def default_model(self) -> str:
        from core.models.placement import gpu, room

        device = None if self.settings.device == "cpu" else gpu()
        return GPU_MODEL if device and room(device) >= GPU_MODEL_BYTES else CPU_MODEL

    def forget(self, chat: str) -> None:
        erase_files(chat)
        if engine := self._engine:
            engine.forget(chat)

    def close(self) -> None:
        self._stopping = True
        self._close_engine(STOPPING)

    def _close_engine(self, reason: str) -> None:
        engine, self._engine = self._engine, None
        self.status = replace(self.status, model=None)
        if engine:
            engine.close(reason)

    def _switch(self, name: str | None, report: Report) -> str | None:
        """Why it failed, if it did."""
        before = self.status
        try:
            self._load_encoders(report)
            self._start_first_available([name] if name else self._candidates(), report)
        except Exception as error:
            if not isinstance(error, MullError):
                log.debug("Loading failed", exc_info=error)
                error = LoadError(f"The model could not be loaded ({error!r}): check its files.")
            reason = error.with_advice
        else:
            return None
        if before.source and not self._engine:
            with contextlib.suppress(Exception):
                self._start(before.source, report, before.fallback)
        return reason

    def _load_encoders(self, report: Report) -> None:
        embedding, rerank = self.settings.embedding_model, self.settings.rerank_model
        if (embedding and not self._embedder) or (rerank and not self._ranker):
            from core.models.others.encoders import CrossEncoder, SentenceEncoder

            self._embedder = SentenceEncoder(embedding, self.settings, report) if embedding else None
            self._ranker = CrossEncoder(rerank, self.settings, report) if rerank else None

    def _candidates(self) -> list[str]:
        if self.settings.model:
            return [self.settings.model]
        return [*filter(None, [read_preferences().model]), self.default_model(), *FALLBACKS]

    def _start_first_available(self, names: Sequence[str], report: Report) -> None:
        reason = None
        for name in names:
            if reason and self._engine and name == self.status.source:
                self.status = replace(self.status, fallback=reason)
                return
            try:
                return self._start(name, report, reason)
            except LoadError as error:
                default = name in (CPU_MODEL, GPU_MODEL)
                if name is names[-1] or (default and not isinstance(error, HubError)):
                    raise
                reason = reason or f"{'Qwen3.5' if default else 'the model chosen last'}. {error}"

    def _start(self, name: str, report: Report, fallback: str | None) -> None:
        """The model that runs goes on answering until the new one has answered too, unless both do not fit."""
        settings = self.settings_for(name)
        if name.lower().startswith(("http://", "https://")) and without_link(name) == name:
            from core.engine.remote.engine import RemoteEngine

            report(Progress("Asking the model's server what it runs"))
            engine: Engine = RemoteEngine(name, settings, self._show_model)
        else:
            engine = self._local(name, settings, report)
        last, self._engine = self._engine, engine
        self.status = Status(engine.info, self.status.progress, fallback=fallback, source=name)
        if last:
            last.close(SWITCHING)
            del last
            _release_memory()

    def _show_model(self) -> None:
        """A server behind Mull has changed its model."""
        if engine := self._engine:
            self.status = replace(self.status, model=engine.info)

    def _local(self, name: str, settings: ModelSettings, report: Report) -> Engine:
        from core.engine.borrowed import BorrowedEngine
        from core.engine.local import LocalEngine
        from core.models.loading import load_model

        def make_room() -> None:
            """The new model may yet fail, so the replies under way are not given up for it."""
            under_way = self._engine.under_way if isinstance(self._engine, LocalEngine) else []
            while not all(stream.done for stream in under_way):
                report(Progress("Waiting for the replies under way, since both models do not fit in memory"))
                time.sleep(WAIT_SECONDS)
            report(Progress("Putting the last model away"))
            self._close_engine(SWITCHING)
            _release_memory()

        loaded = load_model(name, settings, report, make_room if self._engine else None)
        report(Progress("Warming up"))
        if self.lender:
            return BorrowedEngine(loaded, self.lender)
        _release_memory()  # what loading needed only for a while
        return LocalEngine(loaded, settings)


def _release_memory() -> None:
    from core.models.placement import release_memory

    release_memory()
