"""ZeroGPU is a Space's hardware, reached through Hugging Face's `spaces` package."""

import os
from collections.abc import Callable, Iterator
from typing import Any

from core.engine.base import ZeroGpu
from core.request.errors import UnavailableError

GPU_SECONDS = 60


def find_zero_gpu() -> ZeroGpu | None:
    """None anywhere else."""
    if os.environ.get("SPACES_ZERO_GPU", "").lower() not in ("1", "t", "true"):
        return None
    os.environ["TOKENIZERS_PARALLELISM"] = "false"  # its threads would not survive the fork
    import spaces  # before anything starts CUDA
    from gradio import Error

    def decorate(steps: Callable[..., Iterator[Any]]) -> Callable[..., Iterator[Any]]:
        on_gpu = spaces.GPU(duration=GPU_SECONDS)(steps)

        def explained(*arguments: Any) -> Iterator[Any]:
            try:
                yield from on_gpu(*arguments)
            except Error as error:
                raise UnavailableError(f"ZeroGPU gave no GPU: {error.message}") from error

        return explained

    return ZeroGpu(decorate, GPU_SECONDS)
