"""What a caller asks of an engine."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from core.request.attachment import Attachment
from core.request.groups import Choices, Detail, Pooling, Returns, Sampling, Setup, Speed, Stopping, Structure, Thinking
from core.request.messages import Message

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
