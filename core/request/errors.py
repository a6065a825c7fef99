"""The failures that people are told about. Each message names the cause and the cure."""

from collections.abc import Iterator
from contextlib import contextmanager


class MullError(Exception):
    """A failure with a message that is fit to show to anyone.

    What only the server's operator can act on, such as a flag or a path, is its `advice`.
    """

    def __init__(self, *arguments: object, advice: str = "") -> None:
        super().__init__(*arguments)
        self.advice = advice
        if advice:
            self.add_note(advice)  # for a program's traceback

    @property
    def with_advice(self) -> str:
        """The message for whoever started Mull."""
        return f"{self} {self.advice}" if self.advice else str(self)


class RequestError(MullError):
    """The request is wrong, and sending it again unchanged will not help."""


class SettingError(RequestError):
    """One setting is wrong. A protocol that has another name for it can put that in its place."""

    def __init__(self, name: str, problem: str, *, advice: str = "") -> None:
        super().__init__(name, problem, advice=advice)
        self.name = name
        self.problem = problem

    def __str__(self) -> str:
        return f"{self.name}: {self.problem}"


class MediaError(RequestError):
    """An attachment cannot be used."""


class NoVisionError(MediaError):
    """The model cannot see."""


class ContextError(RequestError):
    """The prompt does not fit the context."""

    def __init__(
        self, message: str, tokens: int | None = None, context: int | None = None, *, advice: str = ""
    ) -> None:
        super().__init__(message, advice=advice)
        self.tokens = tokens
        self.context = context


class UnsupportedError(RequestError):
    """The model that runs cannot do this."""


class TimeLimitError(MullError):
    """The request's own time-out has passed."""


def timed_out(milliseconds: int) -> TimeLimitError:
    return TimeLimitError(f"The reply took longer than its timeout_ms of {milliseconds:,}: raise it, or ask for less.")


class MemoryRanOutError(MullError):
    def __str__(self) -> str:
        return "Memory ran out: lower the token budget for pictures and video, or start a shorter chat."


@contextmanager
def memory_explained() -> Iterator[None]:
    try:
        yield
    except MemoryError as error:
        raise MemoryRanOutError from error


class LoadError(MullError):
    """A model cannot be loaded."""


class NotNativeError(LoadError):
    """Mull's own code cannot run a model, though transformers may. The message is only the cause."""


class HubError(LoadError):
    """The hub cannot supply a model."""


class UnavailableError(MullError):
    """No model is ready to answer."""


class ServerFailedError(UnavailableError):
    """The server behind Mull took a request, and failed on it. It may well answer others."""


class QuotaError(UnavailableError):
    """Someone has had their share of a public server, for now."""


class TooManyRepliesError(QuotaError):
    """The request would be accepted if one of its owner's other replies ended."""
