"""The engine over a model on this machine. Callers' threads build prompts; one thread of its own runs the model."""

import contextlib
import threading
from abc import ABC, abstractmethod
from collections.abc import Sequence
from concurrent.futures import Future

from core.engine.base import STOPPING, ModelInfo, Stream, check_single
from core.engine.cache.disk import DiskCache, cache_folder, ending, erase_files
from core.engine.cache.store import Store
from core.engine.intake import Intake
from core.engine.job import Job
from core.engine.scheduler import CPU_LIMITS, EXPERT_LIMITS, GPU_LIMITS, MLX_LIMITS, BatchLimits, Scheduler
from core.kernels.threads import dismiss_streams, dismiss_threads, turn_at_kernels, use_threads
from core.models.base import LoadedModel
from core.models.placement import CPU_WORKING_BYTES, device_for, usual_cache_bytes
from core.prompt.segments import Preview, View
from core.request.errors import ContextError, UnavailableError, memory_explained
from core.request.groups import Detail
from core.request.request import Attachment, Request
from core.system.settings import ModelSettings


class ModelEngine(ABC):
    """Builds prompts and counts tokens, on the caller's thread. A subclass runs the model, in `streams`."""

    def __init__(self, loaded: LoadedModel, store: Store) -> None:
        prompts = loaded.prompts
        template = prompts.template
        self._loaded = loaded
        self.tokenizer = prompts.tokenizer
        on_cpu = EXPERT_LIMITS if loaded.has_experts else CPU_LIMITS
        on_gpu = MLX_LIMITS if loaded.device == "mlx" else GPU_LIMITS
        usual = on_cpu if loaded.device == "cpu" or loaded.layers_on_cpu else on_gpu
        # A template in MLC LLM's format may override the chunk size and the slots.
        self._limits = BatchLimits(
            chunk=template.extras.chunk or usual.chunk, drafts=usual.drafts, slots=template.extras.batch or usual.slots
        )
        self.info = ModelInfo(
            name=loaded.name,
            device=loaded.device,
            context=loaded.context,
            sees=prompts.processor is not None,
            switches_thinking=prompts.switches_thinking,
            sampling=loaded.sampling,
            detail=loaded.detail,
            notes=loaded.notes,
            template=template.source,
            shows_tools=template.shows_tools,
            adapters=loaded.adapters.names if loaded.adapters else (),
            places=self._limits.slots,  # `places` is the public API's name for slots
            end_token=_end_token(loaded),
            end_ids=tuple(sorted(loaded.end_ids)),
            files=tuple(loaded.files),
            reply_format=prompts.reply_format,
            backend=loaded.backend,
            runtime=loaded.runtime,
            bytes_per_token=loaded.bytes_per_token,
            reserved_bytes=CPU_WORKING_BYTES if loaded.device == "cpu" else loaded.state_bytes,
        )
        self._intake = Intake(loaded, store, self._limits)

    @abstractmethod
    def streams(self, request: Request) -> list[Stream]: ...

    def stream(self, request: Request) -> Stream:
        check_single(request)
        return self.streams(request)[0]

    def check(self) -> None:  # noqa: B027
        """The health check. It has nothing to do here, since a loaded model cannot be out of reach."""

    def prompt_text(self, request: Request, marker: str) -> str:
        return self._intake.text(request, marker)

    def count(self, request: Request, *, past_context: bool = False) -> int:
        try:
            return len(self._intake.prompt(request))
        except ContextError:
            if not past_context:
                raise
        return self._intake.length(request)

    def text_tokens(self, text: str) -> int:
        escaped = self.tokenizer.escape(text)  # as in a message, a typed control token stays text
        return self.tokenizer.count(escaped, most=self.info.context)

    def preview(self, request: Request) -> Preview:
        prompt = self._intake.prompt(request)
        return self._loaded.prompts.preview(prompt)

    @memory_explained()
    def sight(self, attachment: Attachment, detail: Detail) -> View:
        """Returns what the model is shown of a file: its pictures or frames, scaled to the token budget."""
        budgets = detail.over(defaults=self._loaded.detail)
        return self._loaded.prompts.sight(attachment, budgets)


def _end_token(loaded: LoadedModel) -> str:
    """Returns the first end token whose text appears in the chat template, or else the first of all."""
    tokens = [loaded.prompts.tokenizer.text_of(token) for token in sorted(loaded.end_ids)]
    for token in tokens:
        if token in loaded.prompts.template.source:
            return token
    return tokens[0] if tokens else ""


QUIET_SECONDS = 1.0  # with no request for this long, snapshots go to disk
DISK_WATCH_SECONDS = 5.0  # between looks at how full the disk is


class LocalEngine(ModelEngine):
    def __init__(self, loaded: LoadedModel, settings: ModelSettings) -> None:
        """Returns once the model is warm."""
        self._disk = DiskCache(cache_folder(), settings.cache_disk * 10**6)
        if settings.cache_memory is None:
            device = device_for(settings.device if settings.device.startswith(loaded.device) else loaded.device)
            self.store = Store(usual_cache_bytes(device, loaded.state_bytes), self._disk)
        else:
            self.store = Store(settings.cache_memory * 10**6, self._disk)
        super().__init__(loaded, self.store)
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
    def jobs(self) -> Sequence[Job]:
        return self._scheduler.jobs

    @property
    def under_way(self) -> list[Stream]:
        """The replies that wait or are being written."""
        return [stream for job in self.jobs for stream in job.streams]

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
                for loaded in filter(None, [self._loaded, self._loaded.draft]):
                    loaded.model.warm_up()
        except Exception as error:
            warm.set_exception(error)
            return
        warm.set_result(None)
        patience = QUIET_SECONDS
        is_whole = False
        while not self._closed or self._scheduler.busy or self.store.unwritten or self._forgotten:
            with self._changed:
                self._changed.wait_for(
                    lambda: self._closed or self._scheduler.busy or self._forgotten,
                    patience if self.store.unwritten or not is_whole else DISK_WATCH_SECONDS,
                )
            self._disk.give_way(every=DISK_WATCH_SECONDS)
            self.store.trim()
            if self._forgotten:
                self.store.forget(ending(chat := self._forgotten.pop()))
                erase_files(chat)
            elif self._scheduler.busy:
                with turn_at_kernels():
                    self._scheduler.step()
                patience = QUIET_SECONDS
            elif not is_whole and not self._closed:
                is_whole = True
                with contextlib.suppress(Exception):  # the first request that needs the rest is told what is wrong
                    self._loaded.model.finish_loading()
            elif self.store.unwritten:
                self.store.write_one()
                patience = 0
        dismiss_streams()
