"""Load the default model in the background, switch it, and lend it or any other that is asked for."""

import contextlib
import threading
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import TYPE_CHECKING

from core.engine.base import STOPPING, Engine, ModelInfo, ZeroGpu
from core.engine.cache.disk import erase_files
from core.engine.choice import CPU_MODEL, GPU_MODEL, STAND_IN, candidates, remember_choice, settings_for
from core.engine.encoders import Encoders
from core.engine.eyes import Eyes
from core.engine.names import ModelNames, plain_name
from core.engine.pool import WAIT_SECONDS, Lease, Pool
from core.model_store.disk import InstalledModel, as_started, resolved
from core.models.placement import release_memory
from core.request.errors import HubError, LoadError, MullError, UnavailableError
from core.request.events import Progress, Report, silent
from core.speech.listener import Listener
from core.system.logs import log
from core.system.settings import ModelSettings
from core.weights.hub import without_link

if TYPE_CHECKING:
    from core.models.base import MakeRoom

DEMO_NOTE = "The demo model is a toy that knows only its examples."
NO_MODEL = "The server could not load its model."
QWEN_LABEL = "Qwen3.5"


@dataclass(frozen=True)
class Fallback:
    """Why the model that runs is not the one that was wanted."""

    wanted: str
    reason: str = ""


@dataclass(frozen=True)
class Status:
    """How the loading of models stands, as front ends show it."""

    model: ModelInfo | None = None  # the one that answers, which goes on doing so while another loads
    progress: Progress | None = None
    error: str | None = None
    fallback: Fallback | None = None
    source: str = ""  # of the model, as `--model` takes it

    @property
    def summary(self) -> tuple[object, ...]:
        """Differs when a load begins or ends, or the model changes, and not with each step of a load."""
        name = self.model.name if self.model else None
        return self.source, name, self.progress is not None, self.error, self.fallback

    @property
    def offers_thinker(self) -> bool:
        """Whether the model that runs is only a stand-in, and another could be had from where that came."""
        return self.model is not None and bool(self.fallback) and self.source == STAND_IN

    @property
    def notices(self) -> list[str]:
        """What a user should know about the model that runs."""
        if self.model is None:
            return []
        notices = []
        if self.fallback:
            notices.append(
                f"Running {self.model.name} in place of {self.fallback.wanted}. {self.fallback.reason}".strip()
            )
        if self.model.name == "demo":
            notices.append(DEMO_NOTE)
        return [*notices, *self.model.notes]

    def for_visitors(self) -> "Status":
        """Without the paths, addresses and flags, which only whoever started Mull should see or can use."""
        return Status(
            model=replace(self.model, notes=(), files=()) if self.model else None,
            progress=Progress("Loading the model", self.progress.fraction) if self.progress else None,
            error=NO_MODEL if self.error and not self.model else None,
            fallback=Fallback("the model that was wanted") if self.fallback else None,
        )


# Make the right kind of engine for a model's name.
# The kernels are imported only in here, once loading begins, so that the page need not wait for them.


def is_server(name: str) -> bool:
    """Whether the name is the URL of another server. A link to a model's page on the hub is none."""
    return name.lower().startswith(("http://", "https://")) and without_link(name) == name


def start_remote(url: str, settings: ModelSettings, report: Report, on_change: Callable[[], None]) -> Engine:
    """`on_change` is called when that server has gone over to another model."""
    from core.engine.remote.engine import RemoteEngine

    report(Progress("Asking the model's server what it runs"))
    return RemoteEngine(url, settings, on_change)


def start_local(
    name: str, settings: ModelSettings, report: Report, zero_gpu: ZeroGpu | None, make_room: "MakeRoom", offline: bool
) -> Engine:
    from core.engine.local import LocalEngine
    from core.engine.zero_gpu import ZeroGpuEngine
    from core.models.loading import load_model

    if zero_gpu:  # its GPU is absent while the model loads, and each call would compile the kernels anew
        settings = settings.model_copy(update={"gpu_kernels": "pytorch"})
    loaded = load_model(name, settings, report, make_room, offline)
    report(Progress("Warming up"))
    if zero_gpu:
        return ZeroGpuEngine(loaded, zero_gpu)
    release_memory()  # what loading needed only for a while
    return LocalEngine(loaded, settings)


def wait_for_quiet(manager: "ModelManager", seconds: float = 1.0) -> None:
    """Waits until no reply has been under way on this machine for so long."""
    quiet_since = time.monotonic()
    while time.monotonic() - quiet_since < seconds:
        time.sleep(WAIT_SECONDS)
        if any(slot.under_way for slot in manager.pool.slots):
            quiet_since = time.monotonic()


@dataclass(frozen=True)
class _Load:
    """One wish to load a model. Only the latest is carried out."""

    name: str | None = None  # without one, the candidates for a start are tried in order
    remember: bool = False  # whether Mull should start with this model from now on
    report: Report = silent


class _Superseded(BaseException):
    """Ends a load that is no longer wanted. As a `BaseException`, it passes the handlers that report a failed load."""


class ModelManager:
    def __init__(self, settings: ModelSettings, zero_gpu: ZeroGpu | None = None) -> None:
        self.settings = settings
        self.zero_gpu = zero_gpu
        self.pool = Pool(settings.max_models, settings.keep_alive)
        self.names = ModelNames(settings)
        self.encoders = Encoders(settings, self.names, lambda: self.engine, lambda: self.status.source)
        self.eyes = Eyes(self)
        self.listener = Listener(settings)
        self.status = Status(progress=Progress("Starting"))
        # Counts the loads requested so far. Pages watch it, so they notice even a load that fails at once.
        self.loads = 0
        self._first_model: str | None = None
        self._latest_load = _Load()
        self._loading = threading.Lock()

    @property
    def engine(self) -> Engine:
        """The default model's. It is loaded again if it has had to make room."""
        with self.lease() as engine:
            return engine

    @property
    def info(self) -> ModelInfo:
        """The default model's, whether or not it is in memory just now."""
        status = self.status
        if self.pool.closed:
            raise UnavailableError(STOPPING)
        if not status.model:
            raise UnavailableError(NO_MODEL, advice=status.error) if status.error else UnavailableError("Loading model")
        return self.pool.wrap(engine).info if (engine := self.pool.loaded(status.source)) else status.model

    def check(self) -> None:
        """Raises `UnavailableError` if no reply could be had now."""
        if self.info and (engine := self.pool.loaded(self.status.source)):
            engine.check()

    def others(self) -> dict[str, InstalledModel]:
        """The models that a request may name besides the default, by their ids."""
        status = self.status
        return {} if self.zero_gpu else self.names.others(status.source, status.model.name if status.model else "")

    def is_default(self, name: str) -> bool:
        return not name or bool((model := self.status.model) and plain_name(model.name) == plain_name(name))

    def source_named(self, name: str) -> str:
        """Empty for the default model, which is what any unknown name means."""
        if self.is_default(name):
            return ""
        others = self.others()
        known = {plain_name(row.source): row for row in others.values() if row.repository}
        row = (known | {plain_name(own): row for own, row in others.items()}).get(plain_name(name))
        return as_started(row.source, self.settings) if row else ""

    def has(self, name: str) -> bool:
        return self.is_default(name) or bool(self.source_named(name) or self.names.encoder(name))

    def lease_now(self, source: str = "") -> Lease | None:
        return self.pool.lease_now(self._key(source))

    def lease(self, source: str = "", report: Report = silent, *, fetch: bool = False, beside: str = "") -> Lease:
        """Waits for a model, by default the default one. Only with `fetch` may it be downloaded.

        `beside` names a model that the caller holds.
        """
        key = self._key(source)
        return self.pool.lease(key, partial(self._started, key, report, not fetch), report, beside)

    def _key(self, source: str) -> str:
        if source and not (self.status.model and source == resolved(self.status.source)):
            return source
        _ = self.info  # which raises if there is no default model yet
        return self.status.source

    def _started(self, name: str, report: Report, offline: bool, make_room: "MakeRoom") -> Engine:
        settings = self.settings_for(name)
        if is_server(name):
            return start_remote(name, settings, report, on_change=self._refresh_model_info)
        return start_local(name, settings, report, self.zero_gpu, make_room, offline)

    def settings_for(self, name: str) -> ModelSettings:
        return settings_for(name, self.settings, is_first=self._first_model in (None, name))

    def load(self, report: Report = silent, name: str | None = None, *, remember: bool = False) -> None:
        """Loads a model in place of the one that runs or loads. A failure goes into `status`, and the old one stays.

        Without a name, it loads `--model` if that is given. Otherwise it tries the model chosen last, then defaults.
        """
        # Loading starts OpenMP workers, which live as long as the thread that started them, and would slow replies.
        # So the load runs on a short-lived thread.
        self.load_in_background(report, name, remember=remember).join()

    def load_in_background(
        self, report: Report = silent, name: str | None = None, *, remember: bool = False
    ) -> threading.Thread:
        """Like `load`, but returns the loading thread without waiting for it."""
        load = _Load(name, remember, report)
        self._announce(load)
        thread = threading.Thread(target=self._carry_out, args=(load,), name="loader", daemon=True)
        thread.start()
        return thread

    def load_on_this_thread(self) -> None:
        """For ZeroGPU, where weights can be put on the GPU only by the thread that imported `spaces`."""
        load = _Load()
        self._announce(load)
        self._carry_out(load)

    def restore(self, before: Status, report: Report = silent) -> None:
        """Goes back to the model that ran earlier. `before` is the status from that time."""
        self.load(report, before.source)
        if self.status.source == before.source:
            # Loading cleared the notice "Running X in place of Y". It still applies, so put it back.
            self.status = replace(self.status, fallback=before.fallback)

    def try_again(self) -> None:
        """Repeats the latest load."""
        self.load_in_background(name=self._latest_load.name, remember=self._latest_load.remember)

    def forget(self, chat: str) -> None:
        """Erases a chat's or a project's prompt cache, on disk and in memory."""
        erase_files(chat)
        for slot in self.pool.slots:
            slot.engine.forget(chat)

    def close(self) -> None:
        """Closes the engines, and ends a load that is under way."""
        self.listener.interrupt(STOPPING)
        self.pool.close()
        self.status = replace(self.status, model=None)

    def _announce(self, load: _Load) -> None:
        """Makes this the load that is wanted. An earlier one ends the next time that it reports its progress."""
        self._latest_load = load
        self.loads += 1
        self.pool.closed = False  # a load after `close` opens the manager again
        stage = "Cancelling the previous load" if self._loading.locked() else "Starting"
        self.status = replace(self.status, progress=Progress(stage), error=None)

    def _carry_out(self, load: _Load) -> None:
        def report(progress: Progress) -> None:
            if load is not self._latest_load or self.pool.closed:
                raise _Superseded
            self.status = replace(self.status, progress=progress)
            load.report(progress)

        with self._loading, contextlib.suppress(_Superseded):
            error = self._switch(load.name, report)
            if load.name and load.remember and not error:
                remember_choice(load.name)
            if load is self._latest_load:
                self.status = replace(self.status, progress=None, error=error)

    def _switch(self, name: str | None, report: Report) -> str | None:
        """Returns why the switch failed, or None if it worked."""
        before = self.status
        try:
            self.encoders.load_named(report)
            names = [name] if name else candidates(self.settings)
            self._start_first_available(names, report)
            return None
        except MullError as error:
            reason = error.with_advice
        except Exception as error:
            log.debug("Loading failed", exc_info=error)
            reason = f"The model could not be loaded ({error!r}): check its files."
        if before.source and not self.status.model:  # the old model was closed to make room, so it is brought back
            try:
                self._start(before.source, report, before.fallback)
            except Exception as error:
                log.warning(f"{before.source} could not be loaded again ({error}).")
        return reason

    def _start_first_available(self, names: Sequence[str], report: Report) -> None:
        """Tries the names in order. If a later one runs, the status says why the first does not."""
        fallback = None
        for number, name in enumerate(names, 1):
            earlier_name_failed = fallback is not None
            this_name_is_running = self.status.model is not None and name == self.status.source
            if earlier_name_failed and this_name_is_running:
                # A retry of the wanted model failed too, and this substitute already runs. Only update the notice.
                self.status = replace(self.status, fallback=fallback)
                return
            try:
                self._start(name, report, fallback)
                return
            except LoadError as error:
                is_default_model = name in (CPU_MODEL, GPU_MODEL)
                # The default model falls back only if its download fails. The others fall back on any `LoadError`.
                is_fatal = is_default_model and not isinstance(error, HubError)
                is_last = number == len(names)
                if is_fatal or is_last:
                    raise
                if fallback is None:
                    wanted_label = QWEN_LABEL if is_default_model else "the model chosen last"
                    fallback = Fallback(wanted_label, reason=str(error))

    def _start(self, name: str, report: Report, fallback: Fallback | None) -> None:
        def on_change(engine: Engine | None) -> None:
            if engine:
                self._first_model = self._first_model or name
                self.status = Status(engine.info, self.status.progress, fallback=fallback, source=name)
            else:
                self.status = replace(self.status, model=None)

        self.pool.switch(name, partial(self._started, name, report, False), report, on_change)

    def _refresh_model_info(self) -> None:
        if engine := self.pool.loaded(self.status.source):
            self.status = replace(self.status, model=engine.info)
