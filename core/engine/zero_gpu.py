"""The engine for ZeroGPU, which gives a GPU to one call at a time.

The call runs in a forked process, with its arguments and yields pickled. So the prompt is built here, the reply is
stepped there alone and with no cache, and Stop and Answer now reach it through shared memory.
"""

import contextvars
import mmap
import threading
import time
from collections.abc import Iterator
from dataclasses import replace

from core.engine.base import STOPPING, Stream, ZeroGpu
from core.engine.cache.disk import DiskCache, cache_folder
from core.engine.cache.store import Store
from core.engine.local import ModelEngine
from core.engine.scheduler import Scheduler, explained
from core.models.base import LoadedModel
from core.prompt.segments import Prompt
from core.request.errors import MullError, UnavailableError
from core.request.events import Event, Finished, Progress
from core.request.groups import Speed
from core.request.request import Request

MAX_CALLS = 32
SEND_SECONDS = 0.05
THINKING_SHARE, DECODE_SHARE = 0.5, 0.8  # of that time, which also pays for moving the weights
OUT_OF_TIME = "ZeroGPU allows {seconds} seconds, so this reply was cut short."
_CANCEL = 1
_FORCE_ANSWER = 2
_News = tuple[list[Event], MullError | None]


class ZeroGpuEngine(ModelEngine):
    def __init__(self, loaded: LoadedModel, zero_gpu: ZeroGpu) -> None:
        super().__init__(loaded, Store(0, DiskCache(cache_folder(), 0)))
        self._seconds = zero_gpu.seconds
        self._gpu_steps = zero_gpu.on_gpu(self._steps)
        self._wishes = mmap.mmap(-1, MAX_CALLS)
        self._lock = threading.Lock()
        self._calls: dict[int, list[Stream]] = {}  # by their byte in `_wishes`

    def streams(self, request: Request) -> list[Stream]:
        request = replace(request, speed=Speed(cache_prompt=False).over(request.speed))
        prompt = self._intake.prompt(request)
        streams = self._intake.job(request, prompt).streams  # so what is wrong costs nobody's quota
        with self._lock:
            if (slot := next((number for number in range(MAX_CALLS) if number not in self._calls), None)) is None:
                raise UnavailableError(f"{MAX_CALLS} replies are waiting for a GPU already: try again shortly.")
            for stream in streams:
                stream.put(Progress(f"Waiting for a GPU: number {len(self._calls) + 1} in this Space's queue"))
            self._calls[slot] = streams
            self._wishes[slot] = 0
        visitor = contextvars.copy_context()  # ZeroGPU finds the visitor's quota in it
        threading.Thread(target=visitor.run, args=(self._follow, request, prompt, slot), daemon=True).start()
        return streams

    def forget(self, chat: str) -> None:
        """Nothing is cached."""

    def close(self, reason: str = STOPPING) -> None:
        for stream in [stream for streams in list(self._calls.values()) for stream in streams]:
            stream.interrupt(reason)

    def _follow(self, request: Request, prompt: Prompt, slot: int) -> None:
        streams = self._calls[slot]
        try:
            for news in self._gpu_steps(request, prompt, slot):
                for stream, (events, error) in zip(streams, news, strict=True):
                    for event in events:
                        stream.put(event)
                    if error and not stream.done:
                        stream.fail(error)
                cancelled = all(stream.cancelled for stream in streams)
                answer_forced = any(stream.answer_forced for stream in streams)
                self._wishes[slot] = _CANCEL * cancelled | _FORCE_ANSWER * answer_forced
        except Exception as failure:
            for stream in (stream for stream in streams if not stream.done):
                stream.fail(explained(failure))
        finally:
            del self._calls[slot]

    def _steps(self, request: Request, prompt: Prompt, slot: int) -> Iterator[list[_News]]:
        """In ZeroGPU's process. Yields each reply's new events, and its failure."""
        scheduler = Scheduler(self._limits)
        job = self._intake.job(request, prompt)
        scheduler.add(job)
        start = sent_at = time.monotonic()
        sent = [0] * len(job.streams)
        short = False
        while not job.done:
            used = (time.monotonic() - start) / self._seconds
            for stream in job.streams:
                short |= used > (THINKING_SHARE if stream.thinking else DECODE_SHARE)
                stream.answer_forced = bool(self._wishes[slot] & _FORCE_ANSWER) or used > THINKING_SHARE
                stream.cancelled = bool(self._wishes[slot] & _CANCEL) or used > DECODE_SHARE
            scheduler.step()
            if job.done or time.monotonic() - sent_at > SEND_SECONDS:
                yield [
                    ([self._noted(event) if short else event for event in stream.events[count:]], stream.error)
                    for stream, count in zip(job.streams, sent, strict=True)
                ]
                sent = [len(stream.events) for stream in job.streams]
                sent_at = time.monotonic()

    def _noted(self, event: Event) -> Event:
        if not isinstance(event, Finished):
            return event
        notes = (*event.notes, OUT_OF_TIME.format(seconds=self._seconds))
        return replace(event, notes=notes, reason="length" if event.reason == "cancelled" else event.reason)
