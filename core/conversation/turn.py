"""One step of a reply: ask the model, and gather what it writes into parts."""

import uuid
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from core.chats.parts import Call, Part, Result, Text, Thought
from core.chats.records import SavedReply
from core.conversation.exchange import Exchange
from core.conversation.options import TurnOptions
from core.engine.base import STOPPING, Engine, ModelInfo
from core.engine.stream import Stream
from core.request.attachment import Attachment
from core.request.events import Answer, Finished, Reasoning, ToolCall
from core.request.messages import Message

SWITCHED = "The model was switched in mid-reply."
SHUT_DOWN = "Mull was shut down in mid-reply."


@dataclass
class RunningTurn:
    stream: Stream
    model: ModelInfo
    beginning: SavedReply  # what is known before the stream starts: notes on the history, and any text to continue
    shown: Sequence[Attachment] = ()  # the pictures and clips in the prompt
    stopped: bool = False
    _call_prefix: str = field(default_factory=lambda: f"call_{uuid.uuid4().hex[:16]}")

    def stop(self) -> None:
        self.stopped = True
        self.stream.cancel()

    @property
    def reply(self) -> SavedReply:
        """The reply as far as it has come."""
        # `error` and `finished` are read before the text, so that an ended reply never lacks its last words.
        error = self.stream.error
        finished = self.stream.finished
        fields: dict[str, Any] = {
            "parts": self._parts(),
            "model": self.stream.model or self.model.name,
            "context": self.model.context,
            "box_scale": self.model.reply_format.box_scale,
            "used": self.stream.prompt_tokens,
        }
        if error:
            fields |= {"state": "failed", "error": str(error)}
        elif finished:
            fields |= self._ending(finished)
        return self.beginning.model_copy(update=fields)

    def _parts(self) -> tuple[Part, ...]:
        """Returns the saved parts plus the stream's.

        New thought and text are appended to the thought and the text that follow the last tool result.
        """
        earlier_rounds, last_round = _split_after_last_result(self.beginning.parts)
        thoughts = [part for part in last_round if isinstance(part, Thought)]
        texts = [part for part in last_round if isinstance(part, Text)]
        thought = "".join(part.text for part in thoughts) + self.stream.text(Reasoning)
        seconds = sum(part.seconds for part in thoughts) + self.stream.thought_seconds
        text = "".join(part.text for part in texts) + self.stream.text(Answer)

        parts = list(earlier_rounds)
        if thought:
            parts.append(Thought(text=thought, seconds=seconds))
        if text:
            parts.append(Text(text=text))
        parts += [part for part in last_round if isinstance(part, Call)]
        calls = [event for event in self.stream.events.copy() if isinstance(event, ToolCall)]
        for number, call in enumerate(calls):
            parts.append(Call(id=f"{self._call_prefix}_{number}", name=call.name, arguments=dict(call.arguments)))
        return tuple(parts)

    def _ending(self, finished: Finished) -> dict[str, Any]:
        notes = [*self.beginning.notes, *finished.notes]
        if finished.reason == "cancelled" and not self.stopped:
            notes.append(ended_because(self.stream.interruption))
        written = finished.usage.completion_tokens
        # A saved reply has no state for calls, since its parts show them.
        state = "stop" if finished.reason == "tool_calls" else finished.reason
        return {
            "state": state,
            "notes": tuple(dict.fromkeys(notes)),
            "tokens": self.beginning.tokens + written,
            "used": self.stream.prompt_tokens + written,
            "first_token_seconds": finished.timings.first_token,
            "tokens_per_second": finished.tokens_per_second,
        }


def ended_because(interruption: str) -> str:
    """Returns the note for a reply that the server cut off."""
    return SHUT_DOWN if interruption == STOPPING else SWITCHED


def start_turn(
    engine: Engine, options: TurnOptions, history: Sequence[Message], last: Exchange, beginning: SavedReply
) -> RunningTurn:
    """A request that is wrong raises here, before there is any reply."""
    model = engine.info
    request = options.request(model, history, last)
    return RunningTurn(engine.stream(request), model, beginning=beginning, shown=request.attachments)


def _split_after_last_result(parts: Sequence[Part]) -> tuple[Sequence[Part], Sequence[Part]]:
    ends = [number for number, part in enumerate(parts, 1) if isinstance(part, Result)]
    cut = max(ends, default=0)
    return parts[:cut], parts[cut:]
