"""Hold the one engine that answers, and switch it for another in the background."""

import contextlib
import threading
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial

from core.engine.base import STOPPING, SWITCHING, Engine, ModelInfo, ZeroGpu
from core.engine.cache.disk import erase_files
from core.engine.choice import CPU_MODEL, GPU_MODEL, STAND_IN, candidates, remember_choice, settings_for
from core.engine.encoders import Encoders
from core.models.placement import release_memory
from core.request.errors import HubError, LoadError, MullError, UnavailableError
from core.request.events import Progress, Report, silent
from core.speech.listener import Listener
from core.system.in_use import Claim
from core.system.logs import log
from core.system.settings import ModelSettings
from core.weights.hub import without_link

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

WAIT_SECONDS = 0.1  # between looks at the replies that a switch waits for


def is_server(name: str) -> bool:
    """Whether the name is the URL of another server. A link to a model's page on the hub is none."""
    return name.lower().startswith(("http://", "https://")) and without_link(name) == name


def start_remote(url: str, settings: ModelSettings, report: Report, on_change: Callable[[], None]) -> Engine:
    """`on_change` is called when that server has gone over to another model."""
    from core.engine.remote.engine import RemoteEngine

    report(Progress("Asking the model's server what it runs"))
    return RemoteEngine(url, settings, on_change)


def start_local(
    name: str, settings: ModelSettings, report: Report, zero_gpu: ZeroGpu | None, make_room: Callable[[], None] | None
) -> Engine:
    """`make_room` is called if the model does not fit in memory beside the one that runs."""
    from core.engine.local import LocalEngine
    from core.engine.zero_gpu import ZeroGpuEngine
    from core.models.loading import load_model

    if zero_gpu:  # its GPU is absent while the model loads, and each call would compile the kernels anew
        settings = settings.model_copy(update={"gpu_kernels": "pytorch"})
    loaded = load_model(name, settings, report, make_room)
    report(Progress("Warming up"))
    if zero_gpu:
        return ZeroGpuEngine(loaded, zero_gpu)
    release_memory()  # what loading needed only for a while
    return LocalEngine(loaded, settings)


def wait_for_replies(engine: Engine | None, report: Report) -> None:
    """Waits until the replies that a local engine has under way have ended."""
    from core.engine.local import LocalEngine

    under_way = engine.under_way if isinstance(engine, LocalEngine) else []
    while not all(stream.done for stream in under_way):
        report(Progress("Waiting for the replies under way, since both models do not fit in memory"))
        time.sleep(WAIT_SECONDS)


def wait_for_quiet(manager: "ModelManager", seconds: float = 1.0) -> None:
    """Waits until no reply has been under way on this machine for so long."""
    quiet_since = time.monotonic()
    while time.monotonic() - quiet_since < seconds:
        time.sleep(WAIT_SECONDS)
        with contextlib.suppress(UnavailableError):
            if getattr(manager.engine, "under_way", ()):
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
        self.encoders = Encoders(settings)
        self.listener = Listener(settings)
        self.status = Status(progress=Progress("Starting"))
        # Counts the loads requested so far. Pages watch it, so they notice even a load that fails at once.
        self.loads = 0
        # A server sets this, to put its metrics and quotas around whichever engine runs.
        self.wrap: Callable[[Engine], Engine] = lambda engine: engine
        # Called just before an engine is closed to make way for another.
        self.on_switch: Callable[[], None] = lambda: None
        self._engine: Engine | None = None
        self._first_model: str | None = None
        self._files_in_use = Claim()
        self._stopping = False
        self._latest_load = _Load()
        self._loading = threading.Lock()

    @property
    def engine(self) -> Engine:
        if engine := self._engine:
            return self.wrap(engine)
        if self._stopping:
            raise UnavailableError(STOPPING)
        if error := self.status.error:
            raise UnavailableError(NO_MODEL, advice=error)
        raise UnavailableError("Loading model")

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
        """Erases a chat's prompt cache, on disk and in memory."""
        erase_files(chat)
        if engine := self._engine:
            engine.forget(chat)

    def close(self) -> None:
        """Closes the engine, and ends a load that is under way."""
        self._stopping = True
        self.listener.interrupt(STOPPING)
        self._close_engine(STOPPING)

    def _announce(self, load: _Load) -> None:
        """Makes this the load that is wanted. An earlier one ends the next time that it reports its progress."""
        self._latest_load = load
        self.loads += 1
        self._stopping = False  # a load after `close` opens the manager again
        stage = "Cancelling the previous load" if self._loading.locked() else "Starting"
        self.status = replace(self.status, progress=Progress(stage), error=None)

    def _carry_out(self, load: _Load) -> None:
        def report(progress: Progress) -> None:
            if load is not self._latest_load or self._stopping:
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
            self.encoders.load(report)
            names = [name] if name else candidates(self.settings)
            self._start_first_available(names, report)
            return None
        except MullError as error:
            reason = error.with_advice
        except Exception as error:
            log.debug("Loading failed", exc_info=error)
            reason = f"The model could not be loaded ({error!r}): check its files."
        if before.source and not self._engine:  # the old model was closed to make room, so it is brought back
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
            this_name_is_running = self._engine is not None and name == self.status.source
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
        """Loads the named model, and puts it in place of the one that runs.

        The old model answers until the new one is ready, unless there is no memory for both.
        """
        settings = self.settings_for(name)
        if is_server(name):
            engine = start_remote(name, settings, report, on_change=self._refresh_model_info)
        else:
            make_room = partial(self._make_room, report) if self._engine else None
            engine = start_local(name, settings, report, self.zero_gpu, make_room)
        try:
            report(Progress("Starting"))  # raises if this load was superseded while the model warmed up
        except _Superseded:
            engine.close(STOPPING)
            raise
        previous = self._engine
        self._engine = engine
        self._first_model = self._first_model or name
        self._files_in_use.set(path for path, _, _ in engine.info.files)
        self.status = Status(engine.info, self.status.progress, fallback=fallback, source=name)
        if previous:
            self.on_switch()
            previous.close(SWITCHING)
            del previous  # the last reference to its weights
            release_memory()

    def _make_room(self, report: Report) -> None:
        """Frees the memory of the model that runs, once its replies have ended."""
        wait_for_replies(self._engine, report)
        report(Progress("Putting the last model away"))
        self.on_switch()
        self._close_engine(SWITCHING)
        release_memory()

    def _close_engine(self, reason: str) -> None:
        engine = self._engine
        self._engine = None
        self.status = replace(self.status, model=None)
        if engine:
            engine.close(reason)
            self._files_in_use.set([])

    def _refresh_model_info(self) -> None:
        if engine := self._engine:
            self.status = replace(self.status, model=engine.info)
