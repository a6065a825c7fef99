"""The seam between front ends and whatever answers."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Protocol

from core.attachment import Attachment
from core.engine.stream import Stream, the_only
from core.prompt.segments import Preview, Sight
from core.reply.format import COMMON_FORMAT, ReplyFormat
from core.request import Detail, Request
from core.sampling.defaults import Defaults

if TYPE_CHECKING:
    from core.prompt.tokenizer import Tokenizer

STOPPING = "The server is stopping: send this again once it is back."
SWITCHING = "The server is switching to another model: send this again in a moment."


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
    template: str = ""  # its source
    shows_tools: bool = False
    adapters: tuple[str, ...] = ()
    places: int = 1  # sequences that are written at once
    end_token: str = ""
    files: tuple[tuple[str, int, int], ...] = ()  # path, bytes, and nanoseconds of the last change
    reply_format: ReplyFormat = COMMON_FORMAT
    runtime: str = ""  # what does the arithmetic, if that is on this machine


class Engine(Protocol):
    @property
    def info(self) -> ModelInfo: ...

    @property
    def tokenizer(self) -> "Tokenizer": ...

    def stream(self, request: Request) -> Stream:
        """Start a reply. A request that is wrong raises `RequestError` here, before there is any event."""

    def streams(self, request: Request) -> list[Stream]:
        """The same for `choices.n` replies. Beams come best first."""

    def prompt_text(self, request: Request, marker: str) -> str:
        """A chat as its template writes it, with the marker for each attachment."""

    def count(self, request: Request) -> int:
        """The tokens in its prompt. Past the context, it raises `ContextError`."""

    def text_tokens(self, text: str) -> int:
        """What a text in a message takes. Counting may end once that is more than the context."""

    def preview(self, request: Request) -> Preview:
        """Its prompt, read back from the tokens and pixels that the model is fed."""

    def sight(self, attachment: Attachment, detail: Detail) -> Sight:
        """What a picture or a clip becomes in a prompt."""

    def check(self) -> None:
        """Raises `UnavailableError` if no reply could be had now."""

    def forget(self, chat: str) -> None:
        """Erase what is cached for a chat, as soon as the step at hand is done."""

    def close(self, reason: str = STOPPING) -> None:
        """Interrupt every reply, and let go of the model."""


class Wrapped:
    """An engine that leaves to another whatever it does not do itself."""

    def __init__(self, engine: Engine) -> None:
        self._engine = engine

    def __getattr__(self, name: str) -> Any:
        return getattr(self._engine, name)

    def stream(self, request: Request) -> Stream:
        return the_only(self.streams, request)


@dataclass(frozen=True)
class Lender:
    """Who lends a GPU for one call at a time."""

    lend: Callable[[Callable[..., Any]], Callable[..., Any]]  # decorates a generator
    seconds: int
