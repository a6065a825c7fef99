"""Turn a request's messages into a prompt."""

import re
import threading
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import groupby
from typing import Any

from cachetools import LRUCache, cachedmethod

from core.attachment import Attachment
from core.errors import ContextError, MediaError, RequestError
from core.prompt.segments import Eyes, Prompt, Text, View
from core.prompt.template import Template
from core.prompt.tokenizer import MARK, Tokenizer
from core.reply.reasoning import split_reasoning
from core.request import Detail, Message, Request

MAX_CHARACTERS_PER_TOKEN = 32  # no real text comes near, so a longer one is refused without being tokenised
DECODED_BYTES = 128_000_000
_TOOL_RESULT = re.compile(r"\s*<tool_response>(.*)</tool_response>\s*", re.DOTALL)


@dataclass
class PromptBuilder:
    tokenizer: Tokenizer
    template: Template
    eyes: Eyes[Any] | None

    def __post_init__(self) -> None:
        self._decoded: LRUCache[Any, View] = LRUCache(DECODED_BYTES, lambda view: sum(p.nbytes for p in view.pieces))
        self._lock = threading.Lock()

    def build(self, request: Request, context: int) -> Prompt:
        """The prompt, which leaves room in the context for at least one token."""
        messages = _tidied(request.messages)
        if (characters := sum(len(message.text) for message in messages)) > context * MAX_CHARACTERS_PER_TOKEN:
            raise _too_long(f"{characters:,} characters", context)
        views = self._views(messages, request.detail, context)
        variables = self._shielded({**request.template_variables, "tools": request.tools or None})
        if request.thinking.enable_thinking is not None:
            variables["enable_thinking"] = request.thinking.enable_thinking
        text = self.template.render([self._as_mapping(message, views) for message in messages], variables)

        shown = [views[attachment] for message in messages for attachment in message.attachments]
        segments = self.eyes.segments(text, shown) if self.eyes and shown else [Text(self.tokenizer.encode(text))]
        notes = dict.fromkeys(note for attachment in messages[-1].attachments for note in views[attachment].notes)
        prompt = Prompt(text.replace(MARK, ""), segments, tuple(notes))
        if len(prompt) >= context:
            raise _too_long(f"{len(prompt):,} tokens", context)
        if not len(prompt):
            raise RequestError("The prompt is empty: send a message with some text.")
        return prompt

    def _views(self, messages: Sequence[Message], detail: Detail, context: int) -> dict[Attachment, View]:
        views: dict[Attachment, View] = {}
        tokens = 0
        for attachment in (attachment for message in messages for attachment in message.attachments):
            if self.eyes is None:
                raise MediaError(
                    f"This model has no vision weights, so it cannot see {attachment.name}: "
                    "leave it out, or start Mull with a vision model (a GGUF needs its mmproj)."
                )
            if attachment not in views:
                views[attachment] = self._view(self.eyes, attachment, detail)
            if (tokens := tokens + views[attachment].tokens) >= context:
                raise _too_long(f"at least {tokens:,} tokens of pictures and video", context)
        return views

    @cachedmethod(
        lambda self: self._decoded,
        key=lambda _, eyes, attachment, detail: (attachment.digest, attachment.name, detail),
        lock=lambda self: self._lock,
    )
    def _view(self, eyes: Eyes[Any], attachment: Attachment, detail: Detail) -> View:
        """Each turn of a chat brings its media again, and a video takes seconds to decode."""
        return eyes.view(attachment, detail)

    def _as_mapping(self, message: Message, views: Mapping[Attachment, View]) -> dict[str, Any]:
        parts: list[Mapping[str, str]] = []
        for is_text, run in groupby(message.parts, lambda part: isinstance(part, str)):
            if is_text:
                parts.append({"type": "text", "text": self._shielded_text("".join(map(str, run)), message.role)})
            else:
                parts += [part for item in run if isinstance(item, Attachment) for part in views[item].parts]
        plain = self.template.takes_strings and not message.attachments
        mapping: dict[str, Any] = {
            "role": message.role,
            "content": "".join(p["text"] for p in parts) if plain else parts,
        }
        if message.role == "assistant":
            mapping["reasoning_content"] = self.tokenizer.shield(message.reasoning or "")
        if message.tool_calls:
            calls = [{"name": call.name, "arguments": call.arguments} for call in message.tool_calls]
            mapping["tool_calls"] = [{"type": "function", "function": self._shielded(call)} for call in calls]
        return mapping

    def _shielded_text(self, text: str, role: str) -> str:
        if role == "user" and (result := _TOOL_RESULT.fullmatch(text)):
            return f"<tool_response>{self.tokenizer.shield(result[1])}</tool_response>"
        return self.tokenizer.shield(text)

    def _shielded(self, value: Any) -> Any:
        if isinstance(value, str):
            return self.tokenizer.shield(value)
        if isinstance(value, Mapping):
            return {self._shielded(key): self._shielded(item) for key, item in value.items()}
        return [self._shielded(item) for item in value] if isinstance(value, list | tuple) else value


def _tidied(messages: Sequence[Message]) -> list[Message]:
    """One system message, at the start; and no thought left inline in an answer."""
    if not any(message.role != "system" for message in messages):
        raise RequestError("There is nothing to answer: send at least one user message.")
    systems = [message for message in messages if message.role == "system"]
    if any(message.attachments for message in systems):
        raise RequestError("A system message cannot hold pictures or video: move them to a user message.")
    merged = [Message("system", "\n\n".join(filter(None, (message.text for message in systems))))] if systems else []
    return merged + [_thought_split_off(message) for message in messages if message.role != "system"]


def _thought_split_off(message: Message) -> Message:
    if message.role != "assistant" or message.reasoning is not None or message.attachments:
        return message
    reasoning, answer = split_reasoning(message.text)
    return replace(message, content=answer, reasoning=reasoning)


def _too_long(size: str, context: int) -> ContextError:
    return ContextError(
        f"The prompt has {size}, and the context holds {context:,} tokens with the reply: "
        "shorten it, start a new chat, or raise --context."
    )
