"""A chat as templates take it, and a model's own Jinja template, which is run in a sandbox."""

import contextlib
import json
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from datetime import datetime
from functools import cached_property
from itertools import count, groupby
from typing import Any, NoReturn, Protocol

import jinja2
from jinja2.sandbox import ImmutableSandboxedEnvironment

from core.prompt.tokenizer import MARK
from core.reply.format import ReplyFormat
from core.reply.reasoning import holds_thought, split_thought
from core.request.errors import LoadError, RequestError
from core.request.request import Attachment, Message

Parts = Sequence[Mapping[str, str]]
_TOOL_RESULT = re.compile(r"\s*<tool_response>(.*)</tool_response>\s*", re.DOTALL)


@dataclass(frozen=True)
class Extras:
    """What a template brings besides its text."""

    opening_ids: Sequence[int] = ()
    attachments: Sequence[Attachment] = ()  # in turns of its own, before the request's
    stops: Sequence[str] = ()
    end_ids: Sequence[int] = ()
    context: int | None = None
    chunk: int | None = None  # prompt tokens in a step
    batch: int | None = None  # sequences at once
    notes: Sequence[str] = ()


class _Escaped(str):
    """Some templates print a tool as Python does, which would spell out the marks in its texts."""

    def __repr__(self) -> str:
        return re.sub(r"\\(u[0-9a-f]{4}|.)", _mark_restored, super().__repr__())


def _mark_restored(escape: re.Match[str]) -> str:
    return MARK if escape[1] == f"u{ord(MARK):04x}" else escape[0]


@dataclass(frozen=True)
class TemplateInput:
    messages: Sequence[Message]
    tools: Sequence[Mapping[str, Any]]
    tool_choice: str | None
    variables: Mapping[str, Any]
    escape: Callable[[str], str]
    parts_of: Callable[[Attachment], Parts]
    written: Callable[[Parts], str]  # an attachment's parts as the model's own template would write them
    reply_format: ReplyFormat
    before_calls: str = ""  # opens each turn whose calls the template cannot write itself

    def escaped(self, value: Any) -> Any:
        if isinstance(value, str):
            return _Escaped(self.escape(value))
        if isinstance(value, Mapping):
            return {self.escaped(key): self.escaped(item) for key, item in value.items()}
        return [self.escaped(item) for item in value] if isinstance(value, list | tuple) else value

    def text(self, text: str, role: str) -> str:
        if role == "user" and (result := _TOOL_RESULT.fullmatch(text)):
            return f"<tool_response>{self.escape(result[1])}</tool_response>"
        return self.escape(text)

    def calls_after_text(self, message: Message) -> str:
        """A message's calls as the model wrote them, for a template that cannot write them itself."""
        calls = self.reply_format.around_call.join(
            self.reply_format.written(call, self.escape) for call in message.tool_calls
        )
        return "\n\n" + calls if calls and message.text else calls

    def mappings(self, *, strings: bool, shows_calls: bool) -> list[dict[str, Any]]:
        """For a Jinja template, which may not take `strings` as content, and may not show earlier calls."""
        mappings = [self._mapping(message, strings, shows_calls) for message in tidied(self.messages)]
        return _with_call_ids(mappings)

    def _mapping(self, message: Message, strings: bool, shows_calls: bool) -> dict[str, Any]:
        parts: list[Mapping[str, str]] = []
        for is_text, run in groupby(message.parts, lambda part: isinstance(part, str)):
            if is_text:
                parts.append({"type": "text", "text": self.text("".join(map(str, run)), message.role)})
            else:
                parts += [part for item in run if isinstance(item, Attachment) for part in self.parts_of(item)]
        if message.tool_calls and not shows_calls:
            parts.insert(0, {"type": "text", "text": self.before_calls})
            parts.append({"type": "text", "text": self.calls_after_text(message)})
        plain = strings and not message.attachments
        mapping: dict[str, Any] = {"role": message.role, "content": self.written(parts) if plain else parts}
        if message.role == "assistant":
            mapping["reasoning_content"] = self.escape(message.reasoning or "")
        if message.tool_calls and shows_calls:
            calls = [{"name": call.name, "arguments": call.arguments} for call in message.tool_calls]
            mapping["tool_calls"] = [{"type": "function", "function": self.escaped(call)} for call in calls]
        return mapping


def _with_call_ids(messages: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """Some templates pair results by id. Mistral's demand nine letters or digits, so ours are numbers."""
    numbers = count()
    waiting: list[dict[str, Any]] = []
    for message in messages:
        if message["role"] == "assistant":
            waiting = list(message.get("tool_calls", ()))
            for call in waiting:
                call["id"] = f"call{next(numbers):05}"
        elif message["role"] == "tool":
            call = waiting.pop(0) if waiting else {"id": f"call{next(numbers):05}", "function": {"name": "tool"}}
            message |= {"tool_call_id": call["id"], "name": call["function"]["name"]}
    return messages


class ChatTemplate(Protocol):
    @property
    def source(self) -> str: ...

    @property
    def extras(self) -> Extras: ...

    @property
    def switches_thinking(self) -> bool: ...

    @property
    def shows_tools(self) -> bool: ...

    def write(self, chat: TemplateInput) -> str:
        """The prompt, up to where the assistant goes on. All text from the request is escaped."""


def is_question(message: Message) -> bool:
    """A user message that is wholly a tool's result is none."""
    return message.role == "user" and not _TOOL_RESULT.fullmatch(message.text)


def check_answerable(messages: Sequence[Message]) -> None:
    if all(message.role == "system" for message in messages):
        raise RequestError("There is nothing to answer: send at least one user message.")
    if any(message.attachments for message in messages if message.role == "system"):
        raise RequestError("A system message cannot hold pictures or video: move them to a user message.")


def tidied(messages: Sequence[Message]) -> list[Message]:
    """As Qwen3.5's template takes them: one system message, at the start; and no thought left inline in an answer."""
    systems = [message.text for message in messages if message.role == "system"]
    merged = [Message("system", "\n\n".join(filter(None, systems)))] if systems else []
    return merged + [_thought_split_off(message) for message in messages if message.role != "system"]


def _thought_split_off(message: Message) -> Message:
    if message.role != "assistant" or message.reasoning is not None or message.attachments:
        return message
    if not holds_thought(message.text):
        return message
    reasoning, answer = split_thought(message.text)
    return replace(message, content=answer, reasoning=reasoning)


_TRAINING_TAGS = re.compile(r"(\{%-?\s*)(end)?generation(\s*-?%})")  # they only mark what a trainer scores
_PROBE, _ARGUMENT = "a question", "an argument"
_TOOL = {"type": "function", "function": {"name": "f", "description": "", "parameters": {"properties": {}}}}


def _refuse(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)


def _tojson(value: Any, **options: Any) -> str:
    """Jinja's own would sort the keys and escape HTML."""
    return json.dumps(value, **{**options, "ensure_ascii": False})


class Template:
    extras = Extras()

    def __init__(
        self, source: str, variables: Mapping[str, Any] | None = None, name: str = "The chat template"
    ) -> None:
        """`variables` are the model's own, such as `bos_token`."""
        self.source = source
        sandbox = ImmutableSandboxedEnvironment(
            trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
        )
        sandbox.filters["tojson"] = _tojson
        sandbox.globals |= {"raise_exception": _refuse, "strftime_now": lambda form: datetime.now().strftime(form)}
        plain = _TRAINING_TAGS.sub(lambda tag: tag[1] + ("endif" if tag[2] else "if true") + tag[3], source)
        try:
            self._template = sandbox.from_string(plain, dict(variables or {}))
        except jinja2.TemplateSyntaxError as error:
            raise LoadError(
                f"{name} is broken at line {error.lineno} ({error}): mend it, or download it again."
            ) from error

    def write(self, chat: TemplateInput) -> str:
        mappings = chat.mappings(strings=self.takes_strings, shows_calls=self.shows_calls)
        messages, tools = chat.reply_format.for_template(mappings, chat.tools)
        return self.render(messages, chat.escaped({**chat.variables, "tools": tools or None}))

    def render(self, messages: Sequence[Mapping[str, Any]], variables: Mapping[str, Any]) -> str:
        try:
            return self._template.render({**variables, "messages": messages, "add_generation_prompt": True})
        except (jinja2.TemplateError, TypeError, ValueError, LookupError, ArithmeticError) as error:
            raise RequestError(f"The model's chat template refuses these messages: {error}") from error

    def _probe(self, content: Any, *later: Mapping[str, Any], **variables: Any) -> str:
        with contextlib.suppress(RequestError):
            return self.render([{"role": "user", "content": content}, *later], variables)
        return ""

    @cached_property
    def takes_strings(self) -> bool:
        """Some vision models' templates read only lists of parts, and would drop a plain string without a word."""
        return _PROBE in self._probe(_PROBE)

    def _content(self, text: str) -> Any:
        return text if self.takes_strings else [{"type": "text", "text": text}]

    def _heeds(self, name: str, one: Any, other: Any) -> bool:
        content = self._content(_PROBE)
        return self._probe(content, **{name: one}) != self._probe(content, **{name: other})

    @cached_property
    def switches_thinking(self) -> bool:
        return self._heeds("enable_thinking", True, False)

    @cached_property
    def shows_tools(self) -> bool:
        return self._heeds("tools", [_TOOL], None)

    @cached_property
    def shows_calls(self) -> bool:
        """Some templates, as SmolLM3's, list the tools and yet leave out the calls that the model has made."""
        call = {"id": "call00000", "type": "function", "function": {"name": "f", "arguments": {"key": _ARGUMENT}}}
        turn = {"role": "assistant", "content": self._content(""), "tool_calls": [call]}
        return _ARGUMENT in self._probe(self._content(_PROBE), turn, tools=[_TOOL])
