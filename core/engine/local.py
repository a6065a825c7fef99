"""The engine over a model on this machine. Callers' threads build prompts; one thread of its own runs the model."""

import threading
from concurrent.futures import Future

import torch

from core.attachment import Attachment
from core.engine.base import ModelInfo
from core.engine.cache.chats import cache_folder, ending, erase_files
from core.engine.cache.disk import DiskCache
from core.engine.cache.store import Store
from core.engine.intake import Intake
from core.engine.scheduler import CPU_PACE, GPU_PACE, Pace, Scheduler
from core.engine.stream import Stream
from core.errors import SettingError, UnavailableError
from core.kernels.threads import use_threads
from core.models.base import LoadedModel
from core.prompt.segments import Preview, Sight
from core.request import Detail, Request
from core.settings import ModelSettings

QUIET_SECONDS = 1.0  # with no request for this long, snapshots go to disk


class LocalEngine:
    def __init__(self, loaded: LoadedModel, settings: ModelSettings) -> None:
        """Returns once the model is warm."""
        prompts, template = loaded.prompts, loaded.prompts.template
        self._loaded, self.tokenizer = loaded, prompts.tokenizer
        usual = CPU_PACE if loaded.device == "cpu" else GPU_PACE
        pace = Pace(template.extras.chunk or usual.chunk, usual.drafts, template.extras.batch or usual.running)
        ends = map(self.tokenizer.text_of, sorted(loaded.end_ids))
        self.info = ModelInfo(
            loaded.name, loaded.device, loaded.context, prompts.eyes is not None, template.switches_thinking,
            loaded.sampling, loaded.detail, loaded.notes, template.source, template.shows_tools,
            loaded.adapters.names if loaded.adapters else (), pace.running,
            max(ends, key=lambda end: end in template.source, default=""), tuple(loaded.files),
        )  # fmt: skip
        self._store = Store(settings.cache_memory * 10**6, DiskCache(cache_folder(), settings.cache_disk * 10**6))
        self._scheduler, self._intake = Scheduler(pace), Intake(loaded, self._store, pace)
        self._changed, self._closed = threading.Condition(), False
        self._forgotten: list[str] = []
        warm: Future[None] = Future()
        self._thread = threading.Thread(target=self._drive, args=(settings.threads, warm), name="engine", daemon=True)
        self._thread.start()
        warm.result()

    def stream(self, request: Request) -> Stream:
        if request.choices.count > 1:
            raise SettingError("n", "`stream` gives one reply: call `streams` for several.")
        return self.streams(request)[0]

    def streams(self, request: Request) -> list[Stream]:
        job = self._intake.job(request)
        with self._changed:
            if self._closed:
                raise UnavailableError("The model is being put away: send the message again in a moment.")
            self._scheduler.add(job)
            self._changed.notify()
        return job.streams

    def prompt_text(self, request: Request, marker: str) -> str:
        return self._intake.text(request, marker)

    def count(self, request: Request) -> int:
        return len(self._intake.prompt(request))

    def preview(self, request: Request) -> Preview:
        return self._loaded.prompts.preview(self._intake.prompt(request))

    def sight(self, attachment: Attachment, detail: Detail) -> Sight:
        return self._loaded.prompts.sight(attachment, detail.over(self._loaded.detail))

    def forget(self, chat: str) -> None:
        with self._changed:
            self._forgotten += [chat] if chat else []
            self._changed.notify()

    def close(self) -> None:
        with self._changed:
            self._closed = True
            for stream in (stream for job in self._scheduler.jobs for stream in job.streams):
                stream.cancel()
            self._changed.notify()
        self._thread.join()

    def _drive(self, threads: int | None, warm: Future[None]) -> None:
        try:
            use_threads(threads)
            with torch.inference_mode():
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
                    patience if self._store.unwritten else None,
                )
            if self._forgotten:
                self._store.forget(ending(chat := self._forgotten.pop()))
                erase_files(chat)
            elif self._scheduler.busy:
                self._scheduler.step()
                patience = QUIET_SECONDS
            elif self._store.unwritten:
                self._store.write_one()
                patience = 0
