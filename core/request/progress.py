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

    @property
    def time_left(self) -> str:
        """In words, at the speed so far. It is empty while that speed is unknown, or if little is left."""
        read = self.processed - self.cached
        left = self.seconds * (self.total - self.processed) / read if read > 0 and self.seconds >= 1 else 0
        if left < 5:
            return ""
        return f"about {5 * round(left / 5)} s left" if left < 90 else f"about {round(left / 60)} min left"


Report = Callable[[Progress], None]


def silent(progress: Progress) -> None:
    """The report for a caller that does not watch."""


def gigabytes(size: float) -> str:
    """A size in bytes as people read it."""
    return f"{size / 1e9:.1f} GB" if size >= 1e9 else f"{size / 1e6:.0f} MB"
