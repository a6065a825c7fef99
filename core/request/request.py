"""What a caller asks of an engine: messages, the files in them, and settings."""

import hashlib
import io
import os
from collections import defaultdict, deque
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import pairwise
from pathlib import Path
from typing import Any, BinaryIO, Literal, Self

from PIL import Image

from core.request.errors import MediaError, RequestError
from core.request.groups import Choices, Detail, Pooling, Returns, Sampling, Setup, Speed, Stopping, Structure, Thinking
from core.request.speech import Line, Speech

Span = tuple[float, float]
"""From and to, in seconds."""
Region = tuple[int, int, int, int]
"""Left, top, right and bottom, in pixels of the upright picture."""
Form = Literal["text", "pictures", "both", "source"]


@dataclass(frozen=True)
class Attachment:
    """A picture, a video, a recording or a document. Its bytes say which; the name is only for messages."""

    source: Path | bytes = field(repr=False)
    name: str
    span: Span | None = None
    """Of a clip or a recording, only this stretch is taken."""
    page: int | None = None
    """Of a PDF or a TIFF, this page is seen as a picture. The first is 1."""
    encoding: str | None = None
    """Of a text file, such as `windows-1250`. Without it, the encoding is detected."""
    pages: tuple[int, ...] | None = None
    """Of a document, only these pages, slides, sheets or parts are taken. The first is 1."""
    form: Form | None = None
    """Whether the model gets a document's or a clip's words, its pictures, or both. By default, what it needs.

    `source` takes a web page, a mail or an RTF file as the text that it is stored as.
    """
    region: Region | None = None
    """Of a picture, only this part is seen. It is cut from the original."""
    detail: Literal["low", "high"] | None = None
    """A picture gets a quarter of its token budget, or four times as much."""
    speech: Speech | None = field(default=None, repr=False)
    """What is said in a clip or a recording. The model reads it beside the frames."""
    corrections: tuple[Line, ...] | None = field(default=None, repr=False)
    """The user's words, in place of what was heard at those times."""
    readings: tuple[Line, ...] = field(default=(), repr=False)
    """Subtitles that are not speech, such as a drone's position."""
    max_pictures: int | None = None
    """Of the pictures that a document can do without, only so many are seen."""

    @classmethod
    def from_path(cls, path: str | Path) -> "Attachment":
        return cls(Path(path), Path(path).name)

    @classmethod
    def of_digest(cls, path: Path, name: str, digest: str) -> "Attachment":
        """For a file whose hash is known."""
        vars(attachment := cls(path, name))["digest"] = digest
        return attachment

    def but(self, **changes: Any) -> Self:
        """Returns the same file with other choices. It is not hashed again."""
        changed = replace(self, **changes)
        vars(changed)["digest"] = self.digest
        return changed

    def open(self) -> BinaryIO:
        if isinstance(self.source, bytes):
            return io.BytesIO(self.source)
        try:
            return self.source.open("rb")
        except OSError as error:
            raise MediaError(
                f"{self.name} cannot be opened ({error.strerror}): check that it is there, and may be read."
            ) from error

    @cached_property
    def digest(self) -> str:
        """SHA-256 of the bytes."""
        with self.open() as file:
            return hashlib.file_digest(file, "sha256").hexdigest()  # type: ignore[call-overload]

    @property
    def identity(self) -> str:
        """Differs whenever the pixels may."""
        choices = [f"page {self.page}" if self.page else None, self.span, self.region]
        return " ".join([self.digest, *(str(choice) for choice in choices if choice)])

    @property
    def key(self) -> tuple[object, ...]:
        """Differs whenever anything may that a model gets of it. Two copies of a file have the same."""
        words = (self.speech, self.corrections, self.readings)
        return self.identity, self.name, self.encoding, self.pages, self.form, self.detail, self.max_pictures, *words


def as_attachment(media: object) -> Attachment:
    """Takes a path, a file's bytes, or a Pillow picture."""
    if isinstance(media, Attachment):
        return media
    if isinstance(media, os.PathLike):
        return Attachment.from_path(Path(media).expanduser())
    if isinstance(media, bytes | bytearray | memoryview):
        return Attachment(bytes(media), "the file")
    if isinstance(media, Image.Image):
        file = io.BytesIO()
        kind = "png" if media.mode in ("1", "L", "LA", "P", "RGB", "RGBA", "I;16") else "tiff"  # both lose nothing
        media.save(file, kind, exif=media.getexif(), compress_level=1)
        return Attachment(file.getvalue(), "the picture")
    raise RequestError(
        f"A message cannot hold a {type(media).__name__}: give text, a Path, bytes, a Pillow picture or an Attachment."
    )


@dataclass(frozen=True)
class ToolUse:
    """A call that the assistant makes."""

    name: str
    arguments: Mapping[str, Any]
    id: str | None = None
    """What its result names as `tool_call_id`."""


@dataclass(frozen=True)
class Message:
    """The messages of role `tool` after an assistant's calls are their results, paired by id or else in order."""

    role: Literal["system", "user", "assistant", "tool"]
    content: str | Sequence[Any]
    reasoning: str | None = None
    """An assistant's thinking. With None, a thought inlined in `content` is split off."""
    tool_calls: Sequence[ToolUse] = ()
    tool_call_id: str | None = None
    """In a result, the id of the call that it answers."""

    def __post_init__(self) -> None:
        """A Path, bytes or a Pillow picture in the content becomes an attachment. Any other type is refused."""
        if isinstance(self.content, str):
            return
        is_several = isinstance(self.content, Iterable) and not isinstance(self.content, bytes | bytearray | Mapping)
        given: Iterable[object] = self.content if is_several else [self.content]
        parts = [part if isinstance(part, str) else as_attachment(part) for part in given]
        object.__setattr__(self, "content", tuple(parts) if isinstance(self.content, tuple) else parts)

    @property
    def parts(self) -> Sequence[str | Attachment]:
        return [self.content] if isinstance(self.content, str) else self.content

    @property
    def text(self) -> str:
        return "".join(part for part in self.parts if isinstance(part, str))

    @property
    def attachments(self) -> list[Attachment]:
        return [part for part in self.parts if isinstance(part, Attachment)]


def in_call_order(messages: Sequence[Message]) -> list[Message]:
    """Templates show no ids, so this puts each assistant's results in the order of its calls, and open calls last."""
    ordered = list(messages)
    turns = [place for place, message in enumerate(messages) if message.role == "assistant"]
    for turn, end in pairwise([*turns, len(messages)]):
        calls = messages[turn].tool_calls
        if not calls:
            continue
        places = [place for place in range(turn, end) if messages[place].role == "tool"]
        call_of = _pair(calls, {place: messages[place].tool_call_id for place in places})
        sources = sorted(places, key=lambda place: call_of.get(place, len(calls)))
        for place, source in zip(places, sources, strict=True):
            ordered[place] = messages[source]
        answered = set(call_of.values())
        numbers = sorted(range(len(calls)), key=lambda number: number not in answered)
        ordered[turn] = replace(messages[turn], tool_calls=[calls[number] for number in numbers])
    return ordered


def pair_by_id(call_ids: Sequence[str | None], result_ids: Mapping[int, str | None]) -> dict[int, int]:
    """Returns the number of each result's call, by the result's place. Some clients give several calls one id."""
    waiting = defaultdict[str | None, deque[int]](deque)
    for number, call_id in enumerate(call_ids):
        if call_id is not None:
            waiting[call_id].append(number)
    return {place: waiting[call_id].popleft() for place, call_id in result_ids.items() if waiting[call_id]}


def _pair(calls: Sequence[ToolUse], result_ids: Mapping[int, str | None]) -> dict[int, int]:
    """Pairs by id first, and the remaining results in order."""
    call_of = pair_by_id([call.id for call in calls], result_ids)
    answered = set(call_of.values())
    open_calls = [number for number in range(len(calls)) if number not in answered]
    unpaired = [place for place in result_ids if place not in call_of]
    return call_of | dict(zip(unpaired, open_calls, strict=False))


class Owner(str):
    """The key under which someone's chats, files, runs and cached prompts are kept, and what is known of them.

    It is a `str`, because the key is stored, and because a program may give any text as a request's owner.
    """

    address: str | None = None
    """On a public server, all owners at one network address share an hourly quota."""
    is_shared: bool = False
    """Whether several people may be behind it. They must then get no prompt cache, which they would share too."""

    @classmethod
    def of_user(cls, account_id: str) -> Self:
        return cls(f"user:{account_id}")

    @classmethod
    def of_api_key(cls, key: bytes) -> Self:
        return cls(f"key:{hashlib.sha256(key).hexdigest()[:32]}")

    @classmethod
    def of_visitor(cls, address: str, visitor_id: str) -> Self:
        """One browser on a public server."""
        owner = cls(f"visitor:{visitor_id}")
        owner.address = address
        return owner

    @classmethod
    def of_address(cls, address: str) -> Self:
        """Whoever calls a public server's API from this address, without a key."""
        owner = cls(f"address:{address}")
        owner.address = address
        owner.is_shared = True
        return owner


LOCAL = Owner("")
"""The one user of a server that has neither sign-in nor visitors."""


def as_owner(owner: str) -> Owner:
    return owner if isinstance(owner, Owner) else Owner(owner)


RawPrompt = Sequence[str | int | Attachment]
"""Texts, token ids and media, with no template. Each text is tokenised alone, and its control tokens count."""


@dataclass(frozen=True)
class Request:
    messages: Sequence[Message] = ()
    sampling: Sampling = field(default_factory=Sampling)
    thinking: Thinking = field(default_factory=Thinking)
    stopping: Stopping = field(default_factory=Stopping)
    detail: Detail = field(default_factory=Detail)
    tools: Sequence[Mapping[str, Any]] = ()
    """In OpenAI's form."""
    template_variables: Mapping[str, Any] = field(default_factory=dict)
    speed: Speed = field(default_factory=Speed)
    owner: str = ""
    """Owners share no cached state, and take turns in the queue."""
    temporary: bool = False
    """Nothing of this request goes to disk."""
    structure: Structure = field(default_factory=Structure)
    choices: Choices = field(default_factory=Choices)
    returns: Returns = field(default_factory=Returns)
    setup: Setup = field(default_factory=Setup)
    raw: RawPrompt | None = None
    """In place of `messages`. The reply is then the model's text as it is, thought and all."""
    pooling: Pooling | None = None
    """Return the prompt's hidden states, pooled in this way."""
    chat: str = ""
    """The cached state of a chat that has a name is its own, and `Engine.forget` erases it."""
    project: str = ""
    """Its chats share the cached state of their system prompt, and `Engine.forget` erases all that they have."""
    party: str = ""
    """Among one owner's requests, those of one party take their turns in the queue as one."""
    every_step: bool = False
    """Each `Token` carries the vectors that `returns` asks for, and not only the last."""
    notes: tuple[str, ...] = ()
    """For the reply to pass on."""
    budget_note: str = ""
    """Said in place of the usual note, if the thought reaches its budget."""
    implied: frozenset[str] = frozenset()
    """The settings that Mull filled in, and not the caller. No note says that one of them has no effect."""
    after_sampling: bool = False
    """Probabilities are those that each token was drawn with, and not the model's own."""

    @property
    def attachments(self) -> list[Attachment]:
        parts = (part for message in self.messages for part in message.parts) if self.raw is None else self.raw
        return [part for part in parts if isinstance(part, Attachment)]

    @property
    def offered_tools(self) -> Sequence[Mapping[str, Any]]:
        return () if self.structure.tool_choice == "none" or self.raw is not None else self.tools
