"""The parts of a reply. These are stored and exported as JSON, so a new field needs a default."""

from typing import Annotated, Any, Literal

from pydantic import BaseModel, Field

from core.request.attachment import Span

DIGEST = r"[0-9a-f]{64}"
LOST = "0" * 64  # the digest of a file that was missing when its chat was exported


class Record(BaseModel, frozen=True, allow_inf_nan=False):
    pass


class File(Record, frozen=True):
    name: str
    digest: str = Field(pattern=f"^{DIGEST}$")
    span: Span | None = None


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
