"""Take tool calls out of an answer, and read those in Qwen's XML or in JSON. Chunking changes no result."""

import json
import re
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from core.reply.reasoning import TAGS, Tags, partial_match
from core.reply.tools import Function, read_json
from core.request.events import Answer, ToolCall

_FUNCTION = re.compile(r"<function=([^<>\s]+)>(.*)</function>", re.DOTALL)
_PARAMETER = re.compile(r"\s*<parameter=([^>\n]+)>\n?(.*?)\n?</parameter>(?=\s*(?:<parameter=|\Z))", re.DOTALL)
_BARE_OPENINGS = ('{"name":', '{"type":"function"')
_UNTAGGED = re.compile(r"<function=([^<>\s]+)>(?=\s*(?:<parameter=|</function>))")
_MAY_BE_UNTAGGED = re.compile(r"<function=[^<>\s]*(?:>\s*(?:</?[a-z]{0,9})?)?\Z")
_FUNCTION_END = "</function>"


class Call(NamedTuple):
    """As the model wrote it."""

    name: str
    arguments: Any
    as_text: bool = False  # whether every value is text, whatever its type should be


def from_json_or_xml(body: str) -> list[Call]:
    return [from_json(read_json(body)) if body.startswith("{") else _from_xml(body)]


class CallParser:
    """A block is held until it closes, which without a closing tag is at the next block.

    The space around a call belongs to the call.
    Qwen's coder models often leave out the opening tag, and SmolLM3 both. Such a call must name a declared tool.
    """

    def __init__(
        self,
        functions: Mapping[str, Function],
        tags: Tags = TAGS,
        read: Callable[[str], list[Call]] = from_json_or_xml,
        *,
        without_tags: str | None = "xml",
        skip_failures: bool = False,
    ) -> None:
        self._read = read
        self._functions = functions
        self._skip_failures = skip_failures
        self._start = tags.call_start
        self._end = tags.call_end
        self._may_be_bare = without_tags == "json"
        self._may_be_untagged = without_tags == "xml"
        self._end_may_follow = False  # the closing tag, after a call that had no opening one
        self._pending = ""
        self._searched = 0
        self._spoken = self._after_call = False
        self.calls = 0

    def feed(self, text: str) -> list[Answer | ToolCall]:
        self._pending += text
        if self._may_be_bare and _begins_bare_call(self._pending):
            return []
        self._may_be_bare = False
        events: list[Answer | ToolCall] = []
        while self._passed_stray_end():
            start = self._pending.find(self._start)
            untagged = self._untagged(before=start if start >= 0 else len(self._pending))
            if untagged is None and start < 0:
                return events + self._say(self._undecided(), trim=True)
            if untagged is None:
                end = self._pending.find(self._end or self._start, max(start + 1, self._searched))
            else:
                start, end = untagged, self._end_of_function(untagged)
            if end < 0:
                events += self._say(start, trim=True)
                self._searched = len(self._pending) - max(len(self._end or self._start), len(_FUNCTION_END))
                break
            events += self._block(start, end) if untagged is None else self._untagged_block(start, end)
            self._searched = 0
        return events

    def _untagged(self, before: int) -> int | None:
        """Where a call without its opening tag begins."""
        openings = _UNTAGGED.finditer(self._pending, 0, before) if self._may_be_untagged else ()
        return next((found.start() for found in openings if found[1] in self._functions), None)

    def _undecided(self) -> int:
        """Where the text begins that may yet open a call."""
        text = self._pending
        if not self._may_be_untagged:
            return partial_match(text, self._start)
        begun = _MAY_BE_UNTAGGED.search(text)
        return min(partial_match(text, self._start), begun.start() if begun else partial_match(text, "<function="))

    def _end_of_function(self, start: int) -> int:
        """Past the first closing tag that does not lie within an argument, or -1."""
        end = max(start, self._searched)
        while (end := self._pending.find(_FUNCTION_END, end)) >= 0:
            inside = self._pending[start:end].rstrip()
            end += len(_FUNCTION_END)
            if inside.endswith("</parameter>") or "<parameter=" not in inside:
                return end
        return -1

    def _untagged_block(self, start: int, end: int) -> list[Answer | ToolCall]:
        text = self._pending
        if not (calls := self._calls(text[start:end])):
            return self._say(end, trim=False)
        events = self._say(start, trim=True)
        self._pending = text[end:]
        self._after_call = self._end_may_follow = True
        self.calls += len(calls)
        return [*events, *calls]

    def _passed_stray_end(self) -> bool:
        """False while it is open whether a closing tag follows."""
        if self._end_may_follow:
            text = self._pending.lstrip()
            if text.startswith(self._end):
                self._pending = text[len(self._end) :]
            elif self._end.startswith(text):
                return False
            self._end_may_follow = False
        return True

    def finish(self) -> list[Answer | ToolCall]:
        if self._may_be_bare:
            self._may_be_bare = False
            call = next(iter(self._calls(_without_strays(self._pending, self._end))), None)
            if call and call.name in self._functions:  # without tags, only the name tells a call from other JSON
                self._pending = ""
                self.calls = self.calls + 1
                return [call]
            return self.feed("") + self.finish()
        if not self._end and self._start in self._pending:
            return self._block(self._pending.find(self._start), len(self._pending))
        if self._skip_failures and self._start in self._pending:
            return []
        return self._say(len(self._pending), trim=self._after_call)

    def _block(self, start: int, end: int) -> list[Answer | ToolCall]:
        """A tag that the text only mentioned may stand before the real one, so the last is tried too."""
        text = self._pending
        after = end + len(self._end)
        for opening in (start, text.rfind(self._start, start, end)):
            if calls := self._calls(text[opening + len(self._start) : end].strip()):
                events = self._say(start if self._skip_failures else opening, trim=True)
                self._pending = text[after:]
                self._after_call = True
                self.calls += len(calls)
                return [*events, *calls]
        if not self._skip_failures:
            return self._say(after, trim=False)
        events = self._say(start, trim=True)
        self._pending = text[after:]
        self._after_call = True
        return events

    def _say(self, count: int, *, trim: bool) -> list[Answer | ToolCall]:
        text = self._pending[:count].rstrip() if trim else self._pending[:count]
        self._pending = self._pending[len(text) :]
        if not text:
            return []
        shown = text.lstrip() if self._after_call and not self._spoken else text
        self._spoken = True
        self._after_call = False
        return [Answer(shown)]

    def _calls(self, body: str) -> list[ToolCall]:
        try:
            return [self._typed(*call) for call in self._read(body)]
        except ValueError:
            return []

    def _typed(self, name: str, arguments: Mapping[str, Any], as_text: bool) -> ToolCall:
        if not isinstance(arguments, dict):
            raise ValueError("no arguments")
        function = self._functions.get(name) or Function(name, {})
        typed = {key: function.typed(key, value) for key, value in arguments.items() if as_text or function.types(key)}
        return ToolCall(name, arguments | typed)


def _begins_bare_call(text: str) -> bool:
    """Whether an answer may yet turn out to be a JSON object that opens with a call's first key."""
    start = "".join(text.lstrip()[:100].split())
    return any(start.startswith(opening) or opening.startswith(start) for opening in _BARE_OPENINGS)


def _without_strays(text: str, closing_tag: str) -> str:
    """A model that leaves out the opening tag may still write the closing one, and a brace too many."""
    text = text.strip().removesuffix(closing_tag)
    try:
        end = json.JSONDecoder(strict=False).raw_decode(text)[1]
    except (ValueError, RecursionError):
        return text
    return text if text[end:].replace("}", "").strip() else text[:end]


def _from_xml(body: str) -> Call:
    if not (function := _FUNCTION.fullmatch(body)):
        raise ValueError("no function")
    inside = function[2].rstrip()
    done = 0
    arguments = {}
    while done < len(inside):
        if not (parameter := _PARAMETER.match(inside, done)):
            raise ValueError("no parameter")
        arguments[parameter[1]], done = parameter[2], parameter.end()
    return Call(function[1], arguments, as_text=True)


def from_json(call: Any) -> Call:
    if not isinstance(call, dict):
        raise ValueError("no object")
    name = call.get("name")
    arguments = call.get("arguments") or call.get("parameters") or {}
    if isinstance(arguments, str):
        arguments = read_json(arguments)
    if not name or not isinstance(name, str) or not isinstance(arguments, dict):
        raise ValueError("no name and arguments")
    return Call(name, arguments)
