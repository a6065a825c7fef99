"""The seam between the engine and a model."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Any, Protocol

import numpy as np

from core.kernels.state import Array
from core.prompt.builder import PromptBuilder
from core.prompt.segments import Media
from core.request.groups import Detail, Pooling
from core.sampling.defaults import Defaults
from core.sampling.sampler import Shortlist, Wanted
from core.weights.lora import Adapter, LowRank, mixed

KEPT_MIXES = 8
Fits = Callable[[int], bool]
"""Whether a model fits in the memory that is free now, less so many bytes."""
MakeRoom = Callable[[Fits], None]
"""Puts other models away until it does. It is called after every check, just before the weights are read."""


@dataclass(frozen=True)
class Chunk:
    """Tokens to read in one step, with what the model's `look` made of the media that they stand for."""

    tokens: Sequence[int]
    media: Any = None


@dataclass(frozen=True)
class Run:
    """One request's share of a step."""

    chunk: Chunk
    state: Any  # from the same model's `new_state`; the step advances it
    logits: int = 1  # for how many of the last tokens
    rewindable: bool = False  # whether `save` or `rewind` may go back over these tokens, which must be text
    abandoned: Callable[[], bool] = lambda: False
    """A model that cannot read media in small steps asks this as it goes, and may then return nothing."""
    hidden: bool = False  # whether the output must have hidden states
    shortlist: Wanted | None = None  # what the output may have in place of all logits


@dataclass(frozen=True)
class Output:
    logits: np.ndarray  # float32 [asked, vocabulary], the caller's to overwrite
    hidden: np.ndarray | None = None  # float32 [tokens, width], after the last norm, if they were asked for
    shortlists: Sequence[Shortlist] = ()  # if there are any, `logits` has no rows


class Model(Protocol):
    """A model holds weights, and nothing that belongs to a request. One thread calls it."""

    def warm_up(self) -> None:
        """Do once whatever would make the first request slow."""

    def finish_loading(self) -> None:
        """Load what a reply to text does not need. That is otherwise done at its first use."""

    @property
    def rewinds(self) -> bool:
        """Whether a run can be `rewindable`."""

    def new_state(self) -> Any: ...

    def save(self, state: Any, back: int = 0) -> Mapping[str, Array] | None:
        """The state as it was `back` tokens ago, in arrays that nothing will change; None if that cannot be done."""

    def restore(self, saved: Mapping[str, Array]) -> Any: ...

    def fork(self, state: Any) -> Any:
        """A state that can go its own way from here."""

    def rewind(self, state: Any, back: int) -> None:
        """Take back the last tokens of the latest step, though not all of them."""

    def draft(self, state: Any, token: int, count: int) -> Sequence[int]:
        """The model's own cheap guess at what follows `token`, which the state has yet to read."""

    def look(self, media: Media) -> Iterator[float | Array]:
        """Work on pixels a little at a time: gives the share done so far, and last what it saw, if that can be kept."""

    def chunks(self, media: Media, seen: Array | None, size: int) -> Iterator[Chunk]: ...

    def step(self, runs: Sequence[Run]) -> list[Output]:
        """Read a ragged batch."""


class Adapters:
    """The LoRA adapters named at start. Each mix of them is a model of its own, which shares the base's weights."""

    def __init__(
        self,
        adapters: Sequence[Adapter],
        apply: Callable[[Mapping[str, LowRank]], Model],
        always: Sequence[Adapter] = (),
    ) -> None:
        self.names = tuple(adapter.name for adapter in adapters)
        self.identity = [adapter.identity for adapter in adapters]
        self.model = lru_cache(KEPT_MIXES)(
            lambda scales: apply(mixed([*adapters, *always], [*scales, *[1] * len(always)]))
        )
        """From a scale for each adapter."""


@dataclass(frozen=True)
class LoadedModel:
    """A model with all that is needed to chat with it."""

    name: str
    model: Model
    prompts: PromptBuilder
    end_ids: frozenset[int]
    sampling: Defaults
    detail: Detail
    context: int
    device: str
    backend: str  # as `/props` reports it
    runtime: str  # a backend's name, or transformers
    notes: tuple[str, ...] = ()
    identity: str = ""
    """Differs whenever the same prompt could give another state."""
    adapters: Adapters | None = None
    files: Sequence[tuple[str, int, int]] = ()
    layers_on_cpu: int = 0  # of a model that is otherwise on a GPU
    draft: "LoadedModel | None" = None  # a small model that guesses for this one
    has_experts: bool = False
    bytes_per_token: int = 0  # as in `ModelInfo`
    state_bytes: int = 0  # that one chat takes when it fills the context, where that is known


def ran_out_of_memory(error: Exception) -> bool:
    """PyTorch's own error is known by its name, so that it need not be imported."""
    is_said = any(words in str(error) for words in ("allocate memory", "malloc]", "Insufficient Memory"))
    return is_said or isinstance(error, MemoryError) or type(error).__name__ == "OutOfMemoryError"


def pooled(rows: np.ndarray, pooling: Pooling) -> np.ndarray:
    """[tokens, width] as [1, width]; with `none`, as it is. The result shares no memory with the rows."""
    if pooling == "mean":
        return rows.mean(0, keepdims=True)
    return {"cls": rows[:1], "last": rows[-1:], "none": rows}[pooling].copy()
