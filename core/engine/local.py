"""The engine over a model on this machine. Callers' threads build prompts; one thread of its own runs the model."""

import threading
from concurrent.futures import Future

from core.engine.base import STOPPING
from core.engine.cache.chats import cache_folder, ending, erase_files
from core.engine.cache.disk import DiskCache
from core.engine.cache.store import Store
from core.engine.model_engine import ModelEngine
from core.engine.scheduler import Scheduler
from core.engine.stream import Stream
from core.kernels.threads import dismiss_threads, turn_at_kernels, use_threads
from core.models.base import LoadedModel
from core.models.devices import device_for
from core.models.placement import usual_cache_bytes
from core.request.errors import UnavailableError
from core.request.request import Request
from core.system.settings import ModelSettings

QUIET_SECONDS = 1.0  # with no request for this long, snapshots go to disk
DISK_WATCH_SECONDS = 5.0  # between looks at how full the disk is


class LocalEngine(ModelEngine):
    def __init__(self, loaded: LoadedModel, settings: ModelSettings) -> None:
        """Returns once the model is warm."""
        self._disk = DiskCache(cache_folder(), settings.cache_disk * 10**6)
        if settings.cache_memory is None:
            device = device_for(settings.device if settings.device.startswith(loaded.device) else loaded.device)
            self._store = Store(usual_cache_bytes(device, loaded.state_bytes), self._disk)
        else:
            self._store = Store(settings.cache_memory * 10**6, self._disk)
        super().__init__(loaded, self._store)
        self._scheduler = Scheduler(self._limits)
        self._changed = threading.Condition()
        self._closed = ""  # why
        self._forgotten: list[str] = []
        dismiss_threads()  # which loading has used
        warm: Future[None] = Future()
        self._thread = threading.Thread(target=self._drive, args=(settings.threads, warm), name="engine", daemon=True)
        self._thread.start()
        warm.result()

    @property
    def under_way(self) -> list[Stream]:
        """The replies that wait or are being written."""
        return [stream for job in self._scheduler.jobs for stream in job.streams]

    def streams(self, request: Request) -> list[Stream]:
        job = self._intake.job(request)
        with self._changed:
            if self._closed:
                raise UnavailableError(self._closed)
            self._scheduler.add(job)
            self._changed.notify()
        return job.streams

    def forget(self, chat: str) -> None:
        with self._changed:
            self._forgotten += [chat] if chat else []
            self._changed.notify()

    def close(self, reason: str = STOPPING) -> None:
        with self._changed:
            self._closed = reason
            for stream in self.under_way:
                stream.interrupt(reason)
            self._changed.notify()
        self._thread.join()

    def _drive(self, threads: int | None, warm: Future[None]) -> None:
        try:
            use_threads(threads)
            with turn_at_kernels():
                self._loaded.model.warm_up()
        except Exception as error:
            warm.set_exception(error)
            return
        warm.set_result(None)
        patience = QUIET_SECONDS
        while not self._closed or self._scheduler.busy or self._store.unwritten or self._forgotten:
            with self._changed:
                self._changed.wait_for(
                    lambda: self._closed or self._scheduler.busy or self._forgotten,
                    patience if self._store.unwritten else DISK_WATCH_SECONDS,
                )
            self._disk.give_way(every=DISK_WATCH_SECONDS)
            if self._forgotten:
                self._store.forget(ending(chat := self._forgotten.pop()))
                erase_files(chat)
            elif self._scheduler.busy:
                with turn_at_kernels():
                    self._scheduler.step()
                patience = QUIET_SECONDS
            elif self._store.unwritten:
                self._store.write_one()
                patience = 0
