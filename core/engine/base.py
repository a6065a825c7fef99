"""The seam between front ends and whatever answers."""

from dataclasses import dataclass
from typing import Protocol

from core.engine.stream import Stream
from core.request import Detail, Request
from core.sampling.defaults import Defaults


@dataclass(frozen=True)
class ModelInfo:
    name: str
    device: str
    context: int
    sees: bool
    switches_thinking: bool
    sampling: Defaults
    detail: Detail
    notes: tuple[str, ...] = ()


class Engine(Protocol):
    @property
    def info(self) -> ModelInfo: ...

    def stream(self, request: Request) -> Stream:
        """Start a reply. A request that is wrong raises `RequestError` here, before there is any event."""

    def close(self) -> None:
        """Cancel every reply, and let go of the model."""
