"""Hugging Face's ZeroGPU, as a `Lender`."""

import os
from collections.abc import Callable, Iterator
from typing import Any

from core.engine.base import Lender
from core.request.errors import UnavailableError

LOAN_SECONDS = 60


def zero_gpu() -> Lender | None:
    """None anywhere else."""
    if os.environ.get("SPACES_ZERO_GPU", "").lower() not in ("1", "t", "true"):
        return None
    os.environ["TOKENIZERS_PARALLELISM"] = "false"  # its threads would not survive the fork
    import spaces  # before anything starts CUDA
    from gradio import Error

    def lend(steps: Callable[..., Iterator[Any]]) -> Callable[..., Iterator[Any]]:
        on_gpu = spaces.GPU(duration=LOAN_SECONDS)(steps)

        def explained(*arguments: Any) -> Iterator[Any]:
            try:
                yield from on_gpu(*arguments)
            except Error as error:
                raise UnavailableError(f"No GPU was lent: {error.message}") from error

        return explained

    return Lender(lend, LOAN_SECONDS)
