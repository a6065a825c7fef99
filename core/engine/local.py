"""The engine over a model on this machine. Callers' threads build prompts; one thread of its own runs the model."""

import threading
import time
from collections.abc import Iterable
from concurrent.futures import Future
from dataclasses import replace
from functools import partial

import torch

from core.engine.base import ModelInfo
from core.engine.cache.disk import DiskCache
from core.engine.cache.marks import snapshot_marks
from core.engine.cache.prefixes import Prefixes
from core.engine.cache.store import Store
from core.engine.job import Job
from core.engine.reading import Reading
from core.engine.scheduler import CPU_PACE, GPU_PACE, Scheduler
from core.engine.speculation import Lookup, Source
from core.engine.stream import Stream
from core.engine.writer import Writer
from core.errors import RequestError, UnavailableError
from core.kernels.threads import use_threads
from core.models.base import LoadedModel
from core.paths import home
from core.prompt.segments import Prompt
from core.prompt.tokenizer import cleaned
from core.reply.reasoning import OPEN
from core.request import Request, Speed
from core.settings import ModelSettings

QUIET_SECONDS = 1.0  # with no request for this long, snapshots go to disk


class LocalEngine:
    def __init__(self, loaded: LoadedModel, settings: ModelSettings) -> None:
        """Returns once the model is warm."""
        self._loaded, self._tokenizer, prompts = loaded, loaded.prompts.tokenizer, loaded.prompts
        self.info = ModelInfo(
            loaded.name, loaded.device, loaded.context, prompts.eyes is not None, prompts.template.switches_thinking,
            loaded.sampling, loaded.detail, loaded.notes,
        )  # fmt: skip
        self._pace = CPU_PACE if loaded.device == "cpu" else GPU_PACE
        self._scheduler = Scheduler(loaded.model, self._pace)
        self._store = Store(settings.cache_memory * 10**6, DiskCache(home() / "cache", settings.cache_disk * 10**6))
        self._changed, self._closed = threading.Condition(), False
        warm: Future[None] = Future()
        self._thread = threading.Thread(target=self._drive, args=(settings.threads, warm), name="engine", daemon=True)
        self._thread.start()
        warm.result()

    def stream(self, request: Request) -> Stream:
        job = self._job(request)
        with self._changed:
            if self._closed:
                raise UnavailableError("The model is being put away: send the message again in a moment.")
            self._scheduler.add(job)
            self._changed.notify()
        return job.stream

    def close(self) -> None:
        with self._changed:
            self._closed = True
            for job in self._scheduler.jobs:
                job.stream.cancel()
            self._changed.notify()
        self._thread.join()

    def _job(self, request: Request) -> Job:
        arrived, loaded = time.perf_counter(), self._loaded
        self._check_ids("logit_bias", request.sampling.logit_bias or ())
        self._check_ids("sp_advice_prompt_token_ids", request.speed.sp_advice_prompt_token_ids or ())
        prompt = loaded.prompts.build(replace(request, detail=request.detail.over(loaded.detail)), loaded.context)
        sampling = request.sampling.over(loaded.sampling.of_mode(thinking=prompt.opens_thinking))
        limit = min(request.stopping.max_tokens or loaded.context, loaded.context - len(prompt))
        writer = Writer(replace(request, sampling=sampling), prompt, self._tokenizer, loaded.end_ids, limit)
        notes = [*prompt.notes, *self._without_effect(request, prompt)]
        read = partial(self._reading, request, prompt)
        return Job(loaded.model, read, writer, self._sources(request.speed, prompt), notes, arrived, request.owner)

    def _check_ids(self, name: str, ids: Iterable[int]) -> None:
        if (highest := max(ids, default=0)) >= self._tokenizer.size:
            raise RequestError(f"{name} names the token {highest}: use ids below {self._tokenizer.size}.")

    def _reading(self, request: Request, prompt: Prompt) -> Reading:
        loaded = self._loaded
        system = bool(request.tools) or any(message.role == "system" for message in request.messages)
        cache = Prefixes(self._store, prompt, repr((loaded.identity, request.owner)), lasting=not request.temporary)
        marks = partial(snapshot_marks, prompt, loaded.end_ids, self._tokenizer.id_of(OPEN), system)
        return Reading(
            loaded.model, prompt, self._pace.chunk, None if request.speed.cache_prompt is False else cache, marks
        )

    def _sources(self, speed: Speed, prompt: Prompt) -> list[Source] | None:
        if speed.force_disable_sp_run or not self._loaded.model.rewinds:
            return None
        advice = speed.sp_advice_prompt_token_ids or ()
        if speed.sp_advice_prompt:  # cut, as no reply can follow more than a context of it
            advice = tuple(self._tokenizer.encode(cleaned(speed.sp_advice_prompt[: 8 * self._loaded.context])))
        return [
            Lookup(advice, match=2, from_start=True, forward_only=bool(speed.sp_edit)),
            Lookup(prompt.tokens, match=3),
        ]

    def _without_effect(self, request: Request, prompt: Prompt) -> list[str]:
        notes, wanted, speed = [], request.thinking.enable_thinking, request.speed
        if wanted not in (None, prompt.opens_thinking) and not self.info.switches_thinking:
            notes.append("This model's template has no switch for thinking, so enable_thinking has no effect.")
        advised = speed.sp_advice_prompt or speed.sp_advice_prompt_token_ids
        if advised and (speed.force_disable_sp_run or not self._loaded.model.rewinds):
            notes.append("Speculation is off for this request or this model, so the advice has no effect.")
        if speed.sp_edit and not advised:
            notes.append("sp_edit has no effect without sp_advice_prompt.")
        return notes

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
        while not self._closed or self._scheduler.busy or self._store.unwritten:
            with self._changed:
                self._changed.wait_for(
                    lambda: self._closed or self._scheduler.busy, patience if self._store.unwritten else None
                )
            if self._scheduler.busy:
                self._scheduler.step()
                patience = QUIET_SECONDS
            elif self._store.unwritten:
                self._store.write_one()
                patience = 0
