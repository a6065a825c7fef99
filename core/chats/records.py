"""What is kept of a chat and its replies. These are stored and exported as JSON, so a new field needs a default."""

from collections.abc import Iterable, Sequence
from contextlib import suppress
from typing import Annotated, Any, Literal, Self

from pydantic import BaseModel, Field, model_validator

from core.request.request import Attachment, Form, Region, Span
from core.request.sources import Check, Source
from core.request.speech import Line

DIGEST = r"[0-9a-f]{64}"
LOST = "0" * 64  # the digest of a file that was missing when its chat was exported
MAX_CORRECTIONS = 100_000  # lines of one transcript
CUT_OFF = "This call was cut off, and has no result. It is not known whether it had effect."


class Record(BaseModel, frozen=True, allow_inf_nan=False):
    pass


def _is_none(value: object) -> bool:
    return value is None


def _is_empty(value: object) -> bool:
    return not value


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
    checks: tuple[Check, ...] = Field(default=(), exclude_if=_is_empty)


class Call(Record, frozen=True):
    """The model's call of a tool."""

    kind: Literal["call"] = "call"
    id: str
    name: str
    arguments: dict[str, Any] = {}
    is_ours: bool = Field(default=False, exclude_if=_is_empty)  # Mull made it, and not the model


class Result(Record, frozen=True):
    """What came of a call. If it failed or the user refused it, `text` says so to the model."""

    kind: Literal["result"] = "result"
    id: str  # of the call
    outcome: Literal["ok", "error", "refused"] = "ok"
    text: str = ""
    files: tuple[File, ...] = ()
    sources: tuple[Source, ...] = Field(default=(), exclude_if=_is_empty)  # what the text shows of which files
    is_ours: bool = Field(default=False, exclude_if=_is_empty)  # the model gets it with the question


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


ChatSettings = dict[str, str | bool | int | float | None]
"""Those of the page that differ from their defaults, with the system prompt among them."""
TOOL_SETTING = "tool:"
"""Begins the name of a setting that switches off an MCP server, or one of its tools."""


def with_tools_off(settings: ChatSettings | None, switches: Iterable[str]) -> ChatSettings:
    return (settings or {}) | {TOOL_SETTING + switch: False for switch in switches}


class Seen(Record, frozen=True):
    """What a model that can see was asked about a file of the question, for one that cannot."""

    digest: str
    label: str  # the file's name, with any page
    question: str
    model: str
    text: str
    page: int | None = None


class SavedReply(Record, frozen=True):
    state: Literal["writing", "stop", "length", "cancelled", "failed", "refused"] = "writing"
    """One that is `writing` while no reply runs was cut off by a crash. A `refused` question reached no model."""
    parts: tuple[Part, ...] = ()
    seen: tuple[Seen, ...] = Field(default=(), exclude_if=_is_empty)
    notes: tuple[str, ...] = ()
    error: str = ""
    tokens: int = 0
    first_token_seconds: float = 0
    tokens_per_second: float = 0
    model: str = ""
    context: int = 0  # of that model
    used: int = 0  # of that context, by the prompt and the reply
    left_out: int = Field(default=0, ge=0)  # so many of the branch's first turns were not in the prompt
    seen_at: str = ""  # the size at which the model got the branch's latest picture
    boxes_on: int | None = Field(default=None, ge=0)  # which of the branch's pictures, if the user has chosen one
    box_scale: int = Field(default=1000, gt=0)  # what the model's boxes count up to

    @model_validator(mode="before")
    @classmethod
    def _reads_older_formats(cls, reply: Any) -> Any:
        """An old export or a damaged database is read as it is, without a migration."""
        return with_parts(reply)

    @property
    def reasoning(self) -> str:
        return "\n\n".join(part.text for part in self.parts if isinstance(part, Thought))

    @property
    def answer(self) -> str:
        return "\n\n".join(part.text for part in self.parts if isinstance(part, Text))

    @property
    def checks(self) -> list[tuple[str, Check]]:
        """Each with the words that were checked."""
        texts = (part for part in self.parts if isinstance(part, Text))
        return [(part.text[check.start : check.end], check) for part in texts for check in part.checks]

    @property
    def files(self) -> list[File]:
        """Those that tools gave."""
        return [file for part in self.parts if isinstance(part, Result) for file in part.files]


class Turn(Record, frozen=True):
    """A question and its reply. Turns with one parent are branches: edits of the question, or retries."""

    id: int
    parent: int | None
    question: str
    files: tuple[File, ...] = ()
    reply: SavedReply = SavedReply()

    @property
    def all_files(self) -> list[File]:
        """The question's and the reply's."""
        return [*self.files, *self.reply.files]


class Listed(Record, frozen=True):
    id: str
    title: str
    updated: float
    pinned: bool = False
    project: str = Field(default="", exclude_if=_is_empty)  # its id; the project may have been deleted


class ChatMatch(Listed, frozen=True):
    turn: int | None = None  # the latest that has the words searched for


class StoredChat(Listed, frozen=True):
    turns: tuple[Turn, ...]  # oldest first, so each comes after its parent
    leaf: int  # the last turn of the branch that is shown
    settings: ChatSettings | None = None  # None if it is from before chats had their own

    @model_validator(mode="before")
    @classmethod
    def _reads_older_formats(cls, chat: Any) -> Any:
        """In an export of format 2, the latest reply says which tools are switched off."""
        with suppress(KeyError, TypeError, StopIteration):
            latest = next(turn for turn in chat["turns"] if turn["id"] == chat["leaf"])
            return chat | {"settings": with_tools_off(chat.get("settings"), latest["reply"]["tools_off"])}
        return chat

    def check_tree(self) -> None:
        """Raises ValueError unless each turn comes after its parent, and the leaf is among them."""
        seen: set[int | None] = {None}
        for turn in self.turns:
            if turn.parent not in seen or turn.id in seen:
                raise ValueError("its turns are out of order")
            seen.add(turn.id)
        if self.leaf not in seen:
            raise ValueError("its last turn is missing")

    @property
    def branch(self) -> list[Turn]:
        return self.branch_to(self.leaf)

    def branch_to(self, last: int) -> list[Turn]:
        """Empty if the chat has no such turn."""
        by_id = {turn.id: turn for turn in self.turns}
        found = []
        turn = by_id.get(last)
        while turn:
            found.append(turn)
            turn = None if turn.parent is None else by_id[turn.parent]
        return found[::-1]
