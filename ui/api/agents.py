"""What the Responses and Messages APIs share. Their clients are agents, with long prompts that barely change."""

import base64
import contextlib
from collections.abc import AsyncIterator, Iterator, Sequence
from dataclasses import replace
from typing import Protocol

from core.request.errors import SettingError
from core.request.events import Said
from core.request.request import Attachment, Message
from ui.api import reports
from ui.api.bodies import Generation
from ui.api.media import Sent
from ui.api.replies import ApiReplies, ReplyPiece
from ui.api.wire import Json

HEARTBEAT_SECONDS = 10  # clients give up on a stream that has only comments, as they do on a silent one
MAX_ITEMS = 10_000
_SEAL = "mull:"


class Transcript:
    """Gathers a protocol's items into messages, so that each request's prompt begins with the one before it."""

    def __init__(self, messages: list[Message] | None = None) -> None:
        self.messages = list(messages or [])

    def add(self, message: Message) -> None:
        """Neighbours of one role are joined, except results. A thought after an answer begins a new message."""
        last = self.messages[-1] if self.messages else None
        if message.role == "system" and last and last.role != "system":
            # A template takes only one, at the start. Moved there, this would change the whole prompt.
            message = replace(message, role="user")
        elif message.role == "tool" or (last and message.reasoning and (last.text or last.tool_calls)):
            last = None
        if last is None or last.role != message.role:
            self.messages.append(message)
            return
        gap: list[str | Attachment] = ["\n\n"] if last.parts and message.parts else []
        self.messages[-1] = replace(
            last,
            content=[*last.parts, *gap, *message.parts],
            reasoning="\n\n".join(filter(None, [last.reasoning, message.reasoning])) or last.reasoning,
            tool_calls=[*last.tool_calls, *message.tool_calls],
        )


def sealed(thought: str) -> str:
    """For the field that clients send back unread. It is no secret, and so only encoded."""
    return _SEAL + base64.b64encode(thought.encode(errors="replace")).decode()


def unsealed(seal: str | None) -> str:
    """Another server's gives nothing."""
    with contextlib.suppress(ValueError):
        if seal and seal.startswith(_SEAL):
            return base64.b64decode(seal.removeprefix(_SEAL)).decode()
    return ""


def check_one_reply(body: Generation) -> None:
    if body.settings.choices.count > 1:
        raise SettingError("n", "this API has room for one reply: leave it out.")


def extras(body: Generation, replies: ApiReplies) -> Json:
    """Returns Mull's notes, and any numbers that its own settings asked for."""
    report = reports.report(body, [replies.streams[0].result()])
    return {name: value for name, value in report.items() if name != "timings"}


class Translator(Protocol):
    """Turns a reply's steps into a protocol's events, and gathers the whole reply as it goes."""

    def opening(self) -> Iterator[Json]: ...

    def waiting(self, step: ReplyPiece) -> Iterator[Json]:
        """For a step that adds nothing to the reply."""

    def piece(self, said: Said, step: ReplyPiece) -> Iterator[Json]: ...

    def closing(self, step: ReplyPiece) -> Iterator[Json]: ...


async def events_of(translator: Translator, replies: ApiReplies, *, with_progress: bool = False) -> AsyncIterator[Json]:
    for event in translator.opening():
        yield event
    async for step in replies.steps(with_progress=with_progress, heartbeat=HEARTBEAT_SECONDS):
        for event in _events_of_step(translator, step):
            yield event


def _events_of_step(translator: Translator, step: ReplyPiece) -> Iterator[Json]:
    if not (step.said or step.token or step.finished):
        yield from translator.waiting(step)
    for said in step.said:
        yield from translator.piece(said, step)
    if step.finished:
        yield from translator.closing(step)


async def run_through(translator: Translator, replies: ApiReplies) -> None:
    """For a request that does not stream. It is cancelled if its client leaves."""
    await replies.whole()
    async for _ in events_of(translator, replies):
        pass


def apart(content: Sequence[str | Sent]) -> list[str | Sent]:
    """Blocks of text are paragraphs of their own, and must not run into each other."""
    spaced: list[str | Sent] = []
    for item in content:
        if isinstance(item, str) and spaced and isinstance(spaced[-1], str):
            spaced.append("\n\n")
        spaced.append(item)
    return spaced
