"""One visitor's chat, as it really is. Prompts are built from this, never from what the page displays."""

from dataclasses import dataclass, field
from pathlib import Path

from core.attachment import Attachment
from core.engine.stream import Stream
from core.events import Answer, Finished, Reasoning
from core.request import Message


@dataclass
class Turn:
    """A question and its reply."""

    text: str
    attachments: list[Attachment]
    previews: list[Path]
    stream: Stream | None = None  # None while there is no model yet
    error: str | None = None
    stopped: bool = False
    followed: bool = False  # a page is already showing it

    @property
    def busy(self) -> bool:
        return not (self.stream.done if self.stream else self.error or self.stopped)

    @property
    def thinking(self) -> bool:
        return bool(self.stream and self.stream.thinking)

    @property
    def finished(self) -> Finished | None:
        last = self.stream.events[-1] if self.stream and self.stream.events else None
        return last if isinstance(last, Finished) else None

    def said(self, kind: type[Reasoning | Answer]) -> str:
        return self.stream.text(kind) if self.stream else ""

    def stop(self) -> None:
        self.stopped = True
        if self.stream:
            self.stream.cancel()

    def again(self) -> "Turn":
        return Turn(self.text, self.attachments, self.previews)


@dataclass
class Conversation:
    turns: list[Turn] = field(default_factory=list)

    def stop(self) -> None:
        if self.turns and self.turns[-1].busy:
            self.turns[-1].stop()

    def answer_now(self) -> None:
        if self.turns and (stream := self.turns[-1].stream):
            stream.answer_now()


def messages(system: str, earlier: list[Turn], turn: Turn) -> list[Message]:
    """A question that the engine refused is left out, or it would spoil every later one."""
    found = [Message("system", system)] if system.strip() else []
    for past in (past for past in earlier if past.stream or not past.error):
        found += [
            Message("user", [*past.attachments, past.text]),
            Message("assistant", past.said(Answer), past.said(Reasoning)),
        ]
    return [*found, Message("user", [*turn.attachments, turn.text])]
