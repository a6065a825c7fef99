"""The engine over a model on this machine. Callers' threads build prompts; one thread of its own runs the model."""

import threading
import time
from concurrent.futures import Future
from dataclasses import replace

import torch

from core.engine.base import ModelInfo
from core.engine.job import Job
from core.engine.scheduler import Scheduler
from core.engine.stream import Stream
from core.engine.writer import Writer
from core.errors import RequestError, UnavailableError
from core.kernels.threads import use_threads
from core.models.base import LoadedModel
from core.prompt.segments import Prompt
from core.request import Request

CPU_CHUNK, GPU_CHUNK = 192, 2048  # prompt tokens in a step: about as long as Stop and other users should wait


class LocalEngine:
    def __init__(self, loaded: LoadedModel, threads: int | None = None) -> None:
        """Returns once the model is warm."""
        self._loaded, prompts = loaded, loaded.prompts
        self.info = ModelInfo(
            loaded.name, loaded.device, loaded.context, prompts.eyes is not None, prompts.template.switches_thinking,
            loaded.sampling, loaded.detail, loaded.notes,
        )  # fmt: skip
        self._scheduler = Scheduler(loaded.model, CPU_CHUNK if loaded.device == "cpu" else GPU_CHUNK)
        self._changed, self._closed = threading.Condition(), False
        warm: Future[None] = Future()
        self._thread = threading.Thread(target=self._drive, args=(threads, warm), name="engine", daemon=True)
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
            self._changed.notify()
        self._thread.join()

    def _job(self, request: Request) -> Job:
        arrived, loaded = time.perf_counter(), self._loaded
        tokenizer = loaded.prompts.tokenizer
        if (highest := max(request.sampling.logit_bias or [0])) >= tokenizer.size:
            raise RequestError(f"logit_bias names the token {highest}: use ids below {tokenizer.size}.")
        prompt = loaded.prompts.build(replace(request, detail=request.detail.over(loaded.detail)), loaded.context)
        sampling = request.sampling.over(loaded.sampling.of_mode(thinking=prompt.opens_thinking))
        limit = min(request.stopping.max_tokens or loaded.context, loaded.context - len(prompt))
        writer = Writer(replace(request, sampling=sampling), prompt, tokenizer, loaded.end_ids, limit)
        return Job(prompt, writer, [*prompt.notes, *self._without_effect(request, prompt)], arrived)

    def _without_effect(self, request: Request, prompt: Prompt) -> list[str]:
        wanted = request.thinking.enable_thinking
        if wanted is None or self.info.switches_thinking or wanted == prompt.opens_thinking:
            return []
        return ["This model's template has no switch for thinking, so enable_thinking has no effect."]

    def _drive(self, threads: int | None, warm: Future[None]) -> None:
        try:
            use_threads(threads)
            with torch.inference_mode():
                self._loaded.model.warm_up()
        except Exception as error:
            return warm.set_exception(error)
        warm.set_result(None)
        while True:
            with self._changed:
                self._changed.wait_for(lambda: self._closed or self._scheduler.jobs)
                if self._closed and not self._scheduler.jobs:
                    return None
                for job in self._scheduler.jobs if self._closed else ():
                    job.stream.cancel()
            self._scheduler.step()
