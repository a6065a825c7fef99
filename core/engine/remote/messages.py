"""A chat in OpenAI's form. Media is decoded and sized here, so the server only ever gets small PNGs."""

import json
import math
import re
import threading
from collections import deque
from collections.abc import Sequence
from itertools import count
from typing import Any

from cachetools import LRUCache, cachedmethod

from core.engine.remote.server import Served
from core.media.loader import open_media
from core.media.picture import Picture
from core.media.sizing import Sizing
from core.media.storyboard import Storyboard
from core.media.thumbnails import data_url
from core.media.timeline import time_label
from core.prompt.chat import tidied
from core.prompt.segments import Shot, View
from core.prompt.tokenizer import cleaned
from core.request.errors import NoVisionError
from core.request.groups import Detail
from core.request.request import Attachment, Message, in_call_order

DECODED_BYTES = 128_000_000
LABEL_TOKENS = 10
BYTES_PER_TOKEN = 3.5
_CONTROL = re.compile(r"<(?=\|[^\s|<>]+\|>|/?(?:think|tool_call|tool_response)>|__media)")
_SIZING = Sizing()


def escaped(text: str) -> str:
    """The server would read a typed control token as a real one, so it gets a zero-width space."""
    return _CONTROL.sub("<\u200b", cleaned(text))


def estimated_tokens(text: str) -> int:
    """Many vocabularies have a token for each digit."""
    digits = sum(map(text.count, "0123456789"))
    return digits + math.ceil((len(text.encode(errors="replace")) - digits) / BYTES_PER_TOKEN)


def _bytes_held(view: View) -> int:
    return sum(3 * shot.frames[0].nbytes for shot in view.shots)  # with its PNG in base64


class Messages:
    def __init__(self, served: Served) -> None:
        self._served = served
        self._lock = threading.Lock()
        self._decoded = LRUCache[Any, View](DECODED_BYTES, _bytes_held)

    @cachedmethod(
        lambda self: self._decoded,
        key=lambda _, attachment, detail: (attachment.key, detail),
        lock=lambda self: self._lock,
    )
    def view(self, attachment: Attachment, detail: Detail) -> View:
        """Servers differ in what they make of a video, so a clip goes as pictures, each after its time."""
        if not self._served.sees:
            advice = "Or have that server run a vision model (a GGUF needs its mmproj)."
            raise NoVisionError(f"The model's server cannot see {attachment.name}: leave it out.", advice=advice)
        media = open_media(attachment)
        if isinstance(media, Picture):
            size = _SIZING.picture(media.size, media.budget(detail))
            shot = Shot([media.pixels(size)], (), _SIZING.tokens(size), _SIZING.unit)
            return View(shot.tokens, media.notes_at(size), [_picture(shot)], shots=[shot])
        board = Storyboard.of(media, detail)
        doubled, size = _SIZING.clip(media.size, 2 * board.count, board.tokens, LABEL_TOKENS)  # a frame costs a pair
        frames = media.frames(board.indices(doubled // 2), size)
        shots = [Shot([pixels], (time,), _SIZING.tokens(size), _SIZING.unit) for time, pixels in frames]
        parts = []
        tokens = 0
        for shot, words in zip(shots, board.words_after([shot.times[0] for shot in shots]), strict=True):
            parts += [_text(time_label(shot.times[0])), _picture(shot), *([_text(words)] if words else [])]
            tokens += LABEL_TOKENS + shot.tokens + estimated_tokens(words)
        return View(tokens, board.notes(len(shots)), parts, shots=shots)

    def written(self, messages: Sequence[Message], detail: Detail) -> list[dict[str, Any]]:
        """Each result of a tool answers the oldest call that has none yet."""
        written = []
        numbers = count()
        unanswered = deque[str]()
        for message in _without_empty_replies(tidied(in_call_order(messages))):
            entry: dict[str, Any] = {"role": message.role, "content": escaped(message.text)}
            if message.attachments:
                entry["content"] = [
                    piece
                    for part in message.parts
                    for piece in ([_text(part)] if isinstance(part, str) else self.view(part, detail).parts)
                ]
            if message.role == "assistant" and message.reasoning:
                entry[self._served.dialect.thought_field] = escaped(message.reasoning)
            if message.tool_calls:
                unanswered = deque(f"call{next(numbers):05}" for _ in message.tool_calls)
                entry["tool_calls"] = [
                    {
                        "id": name,
                        "type": "function",
                        "function": {"name": call.name, "arguments": _json(call.arguments)},
                    }
                    for name, call in zip(unanswered, message.tool_calls, strict=True)
                ]
            if message.role == "tool":
                entry["tool_call_id"] = unanswered.popleft() if unanswered else f"call{next(numbers):05}"
            written.append(entry)
        return written


def _without_empty_replies(messages: Sequence[Message]) -> list[Message]:
    """Servers refuse a reply that was stopped before its first word. The last may be a thought to go on from.

    Many templates want the roles to take turns, so the questions on either side of one are joined.
    """
    kept: list[Message] = []
    after_gap = False
    for number, message in enumerate(messages, 1):
        said = message.text.strip() or message.attachments or message.tool_calls
        begun = number == len(messages) and message.reasoning
        if message.role == "assistant" and not said and not begun:
            after_gap = True
            continue
        if after_gap and kept and kept[-1].role == message.role == "user":
            kept[-1] = Message("user", [*kept[-1].parts, "\n\n", *message.parts])
        else:
            kept.append(message)
        after_gap = False
    return kept


def _json(value: Any) -> str:
    return escaped(json.dumps(value, ensure_ascii=False))


def _text(text: str) -> dict[str, Any]:
    return {"type": "text", "text": escaped(text)}


def _picture(shot: Shot) -> dict[str, Any]:
    return {"type": "image_url", "image_url": {"url": data_url(shot.frames[0], exact=True)}}
