"""What comes back from a request. Front ends render these, and never parse the model's text."""

from dataclasses import dataclass
from typing import Literal

from core.progress import Progress

Reason = Literal["stop", "length", "cancelled"]


@dataclass(frozen=True)
class Reasoning:
    """The next piece of the thought."""

    text: str


@dataclass(frozen=True)
class Answer:
    """The next piece of the answer."""

    text: str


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
    writing: float  # from the first token to the last


@dataclass(frozen=True)
class Finished:
    """The last event of a reply that did not fail."""

    reason: Reason
    usage: Usage
    timings: Timings
    notes: tuple[str, ...] = ()
    """What the caller might not expect: a budget that closed the thought, a setting without effect, unheard sound."""

    @property
    def tokens_per_second(self) -> float:
        return (self.usage.completion_tokens - 1) / self.timings.writing if self.timings.writing else 0.0


Event = Progress | Reasoning | Answer | Finished
