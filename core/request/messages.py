"""The messages of a chat, as a request holds them."""

from collections import defaultdict, deque
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import Any, Literal

from core.request.attachment import Attachment, as_attachment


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
