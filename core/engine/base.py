"""The seam between front ends and whatever answers."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Protocol

from core.engine.stream import Stream
from core.prompt.segments import Preview, View
from core.reply.format import COMMON_FORMAT, ReplyFormat
from core.request.attachment import Attachment
from core.request.errors import SettingError
from core.request.groups import Detail
from core.request.request import Request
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
    backend: str = "remote"  # or cpu, gpu, pytorch or transformers
    runtime: str = ""  # what does the arithmetic, if that is on this machine
    bytes_per_token: int = 0  # the weights that decoding reads, if they all lie in one device's memory
    end_ids: tuple[int, ...] = ()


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

    def count(self, request: Request, *, past_context: bool = False) -> int:
        """The tokens in its prompt. Past the context, it raises `ContextError` unless told to count on."""

    def text_tokens(self, text: str) -> int:
        """What a text in a message takes. Counting may end once that is more than the context."""

    def preview(self, request: Request) -> Preview:
        """Its prompt, read back from the tokens and pixels that the model is fed."""

    def sight(self, attachment: Attachment, detail: Detail) -> View:
        """What a picture or a clip becomes in a prompt."""

    def check(self) -> None:
        """Raises `UnavailableError` if no reply could be had now."""

    def forget(self, chat: str) -> None:
        """Erase what is cached for a chat, as soon as the step at hand is done."""

    def close(self, reason: str = STOPPING) -> None:
        """Interrupt every reply, and let go of the model."""


class Wrapped:
    """An engine that passes each call on to another. A subclass overrides those that it changes."""

    def __init__(self, engine: Engine) -> None:
        self.inner = engine

    @property
    def info(self) -> ModelInfo:
        return self.inner.info

    @property
    def tokenizer(self) -> "Tokenizer":
        return self.inner.tokenizer

    def stream(self, request: Request) -> Stream:
        check_single(request)
        return self.streams(request)[0]

    def streams(self, request: Request) -> list[Stream]:
        return self.inner.streams(request)

    def prompt_text(self, request: Request, marker: str) -> str:
        return self.inner.prompt_text(request, marker)

    def count(self, request: Request, *, past_context: bool = False) -> int:
        return self.inner.count(request, past_context=past_context)

    def text_tokens(self, text: str) -> int:
        return self.inner.text_tokens(text)

    def preview(self, request: Request) -> Preview:
        return self.inner.preview(request)

    def sight(self, attachment: Attachment, detail: Detail) -> View:
        return self.inner.sight(attachment, detail)

    def check(self) -> None:
        self.inner.check()

    def forget(self, chat: str) -> None:
        self.inner.forget(chat)

    def close(self, reason: str = STOPPING) -> None:
        self.inner.close(reason)


def check_single(request: Request) -> None:
    if request.choices.count > 1:
        raise SettingError("n", "`stream` gives one reply: call `streams` for several.")


@dataclass(frozen=True)
class ZeroGpu:
    """Hugging Face's ZeroGPU, which gives a GPU to one call at a time."""

    on_gpu: Callable[[Callable[..., Any]], Callable[..., Any]]  # decorates a generator
    seconds: int
