"""Time a model's decoding against what the memory could deliver."""

import time

import torch

from core.engine.base import Engine
from core.kernels.threads import dismiss_threads
from core.request.groups import Sampling, Speed, Stopping, Thinking
from core.request.messages import Message
from core.request.request import Request

PROBE_BYTES = 2**29  # far more than a cache holds


def story(tokens: int) -> Request:
    """A request for exactly so many tokens, each of which takes a step of its own."""
    return Request(
        [Message("user", "Tell me a story about the sea.")],
        Sampling(temperature=0),
        Thinking(enable_thinking=False),
        Stopping(max_tokens=tokens, ignore_eos=True),
        speed=Speed(no_speculation=True),
    )


def tokens_per_second(engine: Engine, request: Request) -> float:
    return engine.stream(request).result().finished.tokens_per_second


def memory_bandwidth(device: str) -> float:
    """Bytes a second, for PyTorch's sum of a large array: the best of three rounds."""
    memory = torch.ones(PROBE_BYTES // 4, device=device)
    sums = 8 if device == "cpu" else 64

    def seconds() -> float:
        start = time.perf_counter()
        totals = [memory.sum() for _ in range(sums)]
        totals[-1].item()  # which waits for a GPU
        return time.perf_counter() - start

    best = min(seconds() for _ in range(3))
    dismiss_threads()
    return sums * PROBE_BYTES / best
