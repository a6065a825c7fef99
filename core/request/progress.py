"""How slow work says where it is."""

from collections.abc import Callable
from dataclasses import dataclass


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


Report = Callable[[Progress], None]


def silent(progress: Progress) -> None:
    """The report for a caller that does not watch."""


def gigabytes(size: float) -> str:
    """A size in bytes as people read it."""
    return f"{size / 1e9:.1f} GB" if size >= 1e9 else f"{size / 1e6:.0f} MB"
