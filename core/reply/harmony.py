"""Harmony, gpt-oss's format: a reply is a run of messages, and each one's header names its channel and any tool."""

import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import takewhile
from typing import Any

from core.reply import grammar
from core.reply.calls import Call
from core.reply.format import Mappings, ReplyFormat, as_json
from core.reply.grammar import Reference, quoted
from core.reply.reasoning import ReasoningParser, Tags, partial_match
from core.reply.tools import Function, read_json
from core.request.events import Answer, Reasoning
from core.request.request import ToolUse

START, CHANNEL, MESSAGE, END = "<|start|>", "<|channel|>", "<|message|>", "<|end|>"
_TO_A_TOOL = f"{START}assistant{CHANNEL}commentary to=functions."
_JSON = f" <|constrain|>json{MESSAGE}"
HARMONY_TAGS = Tags(f"{CHANNEL}analysis{MESSAGE}", END, _TO_A_TOOL, "<|call|>")
_HEADER_OPENINGS = (START, CHANNEL, "to=functions.")
_BODY_ENDS = (END, HARMONY_TAGS.call_end, "<|return|>")


class HarmonyParser(ReasoningParser):
    """Headers are dropped. A call, wherever its header names the tool, goes into the answer in one spelling."""

    _in_call = _in_header = _has_answered = False

    def passes_over(self, piece: bytes) -> bool:
        return self._in_header

    def feed(self, text: str) -> list[Reasoning | Answer]:
        was_in_body = self._state == self._body
        events = super().feed(text)
        self._in_header = not was_in_body and not events
        return events

    def finish(self) -> list[Reasoning | Answer]:
        if self._state == self._header:
            self._pending = ""
        return super().finish() + self._end_of_call()

    def _start(self) -> bool:
        """Between messages. Text without a header goes on with what the prompt has opened, or else is an answer."""
        text = self._pending.lstrip()
        if any(opening.startswith(text) for opening in _HEADER_OPENINGS):
            return False
        self._state = self._header if text.startswith(_HEADER_OPENINGS) else self._body
        return True

    def _header(self) -> bool:
        header, found, rest = self._pending.partition(MESSAGE)
        if not found:
            return False
        recipient = re.search(r"to=(?:functions\.)?([^\s<]+)", header)
        self.thinking = not recipient and f"{CHANNEL}analysis" in header
        self._in_call = bool(recipient)
        if recipient:
            self._events.append(Answer(f"{_TO_A_TOOL}{recipient[1]}{_JSON}"))
        elif self._spoken if self.thinking else self._has_answered:
            rest = f"\n\n{rest}"
        self._pending = rest
        self._state = self._body
        return True

    def _body(self) -> bool:
        say = self._reason if self.thinking else self._answer
        text = self._pending
        self._has_answered |= not self.thinking and not self._in_call
        ends = [(text.find(end), end) for end in _BODY_ENDS if end in text]
        if not ends:
            say(min(partial_match(text, end) for end in _BODY_ENDS))
            return False
        at, end = min(ends)
        say(at)
        self._pending = text[at + len(end) :]
        self._events += self._end_of_call()
        if self.thinking:
            self.thinking, self.thought_end = False, self._seen - len(self._pending)
        self._state = self._start
        return True

    def _end_of_call(self) -> list[Answer]:
        was_in_call, self._in_call = self._in_call, False
        return [Answer(HARMONY_TAGS.call_end)] if was_in_call else []


@dataclass(frozen=True)
class Harmony(ReplyFormat):
    tags: Tags = HARMONY_TAGS
    parser = HarmonyParser
    other_markers = (_JSON,)
    switches_thinking = True
    inside_thought = after_thought = around_call = ""
    before_answer = f"{START}assistant{CHANNEL}final{MESSAGE}"

    def after_template(self, prompt: str, thinking: bool | None) -> str:
        """The model always begins with a thought, so to have none it is given an empty one."""
        return self.opening + (END if thinking is False else "") if prompt.endswith(f"{START}assistant") else ""

    def for_template(self, messages: Mappings, tools: Mappings) -> tuple[Mappings, Mappings]:
        """The template shows one call in a message, with a thought or with text, and needs every description."""
        described = [{**tool, "function": {"description": "", **tool.get("function", tool)}} for tool in tools]
        return list(_one_call_each(messages)), described

    def _body(self, call: ToolUse, escape: Callable[[str], str]) -> str:
        return f"{escape(call.name)}{_JSON}{escape(as_json(call.arguments))}"

    def _read(self, body: str) -> list[Call]:
        name, _, arguments = body.partition(_JSON)
        return [Call(name, read_json(arguments.strip() or "{}"))]

    def _rules(self) -> str:
        return f"""
call: {quoted(_TO_A_TOOL)} body
calls: call
text_or_calls: call | {quoted(self.before_answer)} /(?s:.*)/
"""

    def _body_rules(self, function: Function, reference: Reference) -> Iterator[str]:
        yield f"{quoted(function.name + _JSON)} {grammar.json_arguments(function, reference)}"


def _one_call_each(messages: Sequence[Mapping[str, Any]]) -> Iterator[Mapping[str, Any]]:
    """Each call is followed by its result."""
    at = 0
    while at < len(messages):
        message, at = messages[at], at + 1
        if not message.get("tool_calls"):
            yield message
            continue
        results = list(takewhile(lambda later: later["role"] == "tool", messages[at:]))
        at += len(results)
        thought = "\n\n".join(filter(None, [message["reasoning_content"], message["content"]]))
        for call in message["tool_calls"]:
            yield {"role": "assistant", "tool_calls": [call], "thinking": thought}
            thought = ""
            if results:
                yield results.pop(0)
        yield from results
