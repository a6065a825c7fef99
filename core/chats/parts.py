"""The parts of a reply. These are stored and exported as JSON, so a new field needs a default."""

from collections.abc import Sequence
from typing import Annotated, Any, Literal, Self

from pydantic import BaseModel, Field

from core.request.attachment import Attachment, Form, Region, Span
from core.request.speech import Line

DIGEST = r"[0-9a-f]{64}"
LOST = "0" * 64  # the digest of a file that was missing when its chat was exported
MAX_CORRECTIONS = 100_000  # lines of one transcript
CUT_OFF = "This call was cut off, and has no result. It is not known whether it had effect."


class Record(BaseModel, frozen=True, allow_inf_nan=False):
    pass


def _is_none(value: object) -> bool:
    return value is None


class Choice(Record, frozen=True):
    """What the user has chosen to take of a file. The fields are those of `Attachment`."""

    span: Span | None = None
    pages: tuple[int, ...] | None = Field(default=None, max_length=10_000, exclude_if=_is_none)
    form: Form | None = Field(default=None, exclude_if=_is_none)
    region: Region | None = Field(default=None, exclude_if=_is_none)
    corrections: tuple[Line, ...] | None = Field(default=None, max_length=MAX_CORRECTIONS, exclude_if=_is_none)

    @property
    def chosen(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in Choice.model_fields}


class File(Choice, frozen=True):
    name: str
    digest: str = Field(pattern=f"^{DIGEST}$")

    @classmethod
    def of(cls, attachment: Attachment) -> Self:
        name = attachment.name.encode(errors="replace").decode()  # a browser can send half of a character
        chosen = {field: getattr(attachment, field) for field in Choice.model_fields}
        return cls(name=name, digest=attachment.digest, **chosen)


class Thought(Record, frozen=True):
    kind: Literal["thought"] = "thought"
    text: str
    seconds: float = 0


class Text(Record, frozen=True):
    kind: Literal["text"] = "text"
    text: str


class Call(Record, frozen=True):
    """The model's call of a tool."""

    kind: Literal["call"] = "call"
    id: str
    name: str
    arguments: dict[str, Any] = {}


class Result(Record, frozen=True):
    """What came of a call. If it failed or the user refused it, `text` says so to the model."""

    kind: Literal["result"] = "result"
    id: str  # of the call
    outcome: Literal["ok", "error", "refused"] = "ok"
    text: str = ""
    files: tuple[File, ...] = ()


Part = Annotated[Thought | Text | Call | Result, Field(discriminator="kind")]


def open_calls(parts: Sequence[Part]) -> list[Call]:
    answered = {part.id for part in parts if isinstance(part, Result)}
    return [part for part in parts if isinstance(part, Call) and part.id not in answered]


def with_calls_closed(parts: Sequence[Part]) -> tuple[Part, ...]:
    """A call that a stop or a crash left without a result is never run afterwards, since it may have run already."""
    return (*parts, *(Result(id=call.id, outcome="error", text=CUT_OFF) for call in open_calls(parts)))


def with_parts(reply: Any) -> Any:
    """Upgrades a reply as the database's format 2 and the export's format 1 have it: one thought, and one answer."""
    if not isinstance(reply, dict) or "parts" in reply:
        return reply
    upgraded = dict(reply)
    reasoning = upgraded.pop("reasoning", "")
    seconds = upgraded.pop("thought_seconds", 0)
    answer = upgraded.pop("answer", "")
    parts = []
    if reasoning:
        parts.append({"kind": "thought", "text": reasoning, "seconds": seconds})
    if answer:
        parts.append({"kind": "text", "text": answer})
    return upgraded | {"parts": parts}
