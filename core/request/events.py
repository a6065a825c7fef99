"""What comes back from a request. Front ends render these, and never parse the model's text."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Literal

from core.request.groups import Sampling
from core.request.request import ToolUse

if TYPE_CHECKING:
    import numpy as np


@dataclass(frozen=True)
class Progress:
    """A stage in words, and the share of it that is done, where that is known."""

    stage: str
    fraction: float | None = None


@dataclass(frozen=True)
class PromptProgress(Progress):
    """Of a prefill, in tokens."""

    total: int = 0
    cached: int = 0
    processed: int = 0  # with those that were cached
    seconds: float = 0

    @property
    def time_left(self) -> str:
        """In words, at the speed so far. It is empty while that speed is unknown, or if little is left."""
        read = self.processed - self.cached
        return time_left(self.seconds * (self.total - self.processed) / read if read > 0 and self.seconds >= 1 else 0)


def time_left(seconds: float) -> str:
    if seconds < 5:
        return ""
    if seconds < 90:
        return f"about {5 * round(seconds / 5)} s left"
    return f"about {round(seconds / 60)} min left" if seconds < 7200 else f"about {round(seconds / 3600)} h left"


@dataclass(frozen=True)
class DownloadProgress(Progress):
    done: int = 0  # bytes
    total: int = 0


Report = Callable[[Progress], None]


def silent(progress: Progress) -> None:
    """The report for a caller that does not watch."""


def gigabytes(size: float) -> str:
    """A size in bytes as people read it."""
    return f"{size / 1e9:.1f} GB" if size >= 1e9 else f"{size / 1e6:.0f} MB"


Reason = Literal["stop", "length", "tool_calls", "cancelled"]


@dataclass(frozen=True)
class Reasoning:
    """The next piece of the thought."""

    text: str


@dataclass(frozen=True)
class Answer:
    """The next piece of the answer."""

    text: str


@dataclass(frozen=True)
class ToolCall(ToolUse):
    """A whole call, its arguments typed by the tool's schema."""


@dataclass(frozen=True)
class Token:
    """One token with the numbers that `Returns` asked for. It follows the text that it completed."""

    id: int
    logprob: float | None = None
    top: Sequence[tuple[int, float]] = ()  # ids and log probabilities, likeliest first
    in_answer: bool = False  # so neither the thought, its closing, nor the end token
    vectors: Mapping[str, "np.ndarray"] = field(default_factory=dict, compare=False)  # logits, all_probs, hidden_states
    spelt: Mapping[int, bytes] = field(default_factory=dict, compare=False)  # its ids, if the engine has no tokenizer


@dataclass(frozen=True)
class Measured:
    """What was asked about the prompt."""

    ids: Sequence[int] = ()
    text: str = ""  # comes with the ids
    scored: Sequence[Token] = ()  # each token but the first
    embedding: "np.ndarray | None" = field(default=None, compare=False)  # [1, width]; without pooling, [tokens, width]


@dataclass(frozen=True)
class Usage:
    prompt_tokens: int
    cached_tokens: int
    completion_tokens: int
    reasoning_tokens: int
    drafted_tokens: int = 0
    accepted_tokens: int = 0  # of those drafted


@dataclass(frozen=True)
class Timings:
    """In seconds."""

    first_token: float  # from the request's arrival, so queueing and decoding media count
    prompt: float
    decode: float  # from the first token to the last
    media: float = 0  # decoding it, and making the prompt
    vision: float | None = None  # the part of `prompt` that the vision tower took, where that can be told


@dataclass(frozen=True)
class Finished:
    """The last event of a reply that did not fail."""

    reason: Reason
    usage: Usage
    timings: Timings
    notes: tuple[str, ...] = ()
    """What the caller might not expect: a budget that closed the thought, a setting without effect, unheard sound."""
    stop: str | None = None
    """The text of the stop that ended the reply, if one did."""
    prompt: Measured = field(default_factory=Measured)
    sampling: Sampling = field(default_factory=Sampling)
    """What the reply was sampled with, where the engine knows."""

    @property
    def tokens_per_second(self) -> float:
        return max(self.usage.completion_tokens - 1, 0) / self.timings.decode if self.timings.decode else 0.0


Said = Reasoning | Answer | ToolCall
Event = Progress | Said | Token | Finished
