"""How a model lays out a reply. A format parses one, closes its thought, writes a call and gives the grammar of calls.

The chat template says which format a model was taught, whatever its architecture: see `formats.format_of`.
"""

import json
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, Literal

from core.reply import grammar
from core.reply.calls import Call, CallParser, from_json_or_xml
from core.reply.grammar import Part, Reference
from core.reply.reasoning import TAGS, ReasoningParser, Tags
from core.reply.tools import Function
from core.request.request import ToolUse

Mappings = Sequence[Mapping[str, Any]]
ThoughtState = Literal["closed", "expected", "opened", "begun"]
"""At a prompt's end: no thought is due, the model will open one, its tag has just been written, or it has text."""


@dataclass(frozen=True)
class ReplyFormat(ABC):
    """A thought between tags, and then the answer. Each subclass writes calls in its own way."""

    tags: Tags = TAGS
    model_opens_thought: bool = False  # otherwise the template does, at the end of the prompt
    box_scale: int = 1000  # a box's coordinates count up to this along each side, whatever the image's size
    parser: ClassVar[type[ReasoningParser]] = ReasoningParser
    other_markers: ClassVar[tuple[str, ...]] = ()  # texts that hold its control tokens, besides the tags
    switches_thinking: ClassVar[bool] = False  # whether `after_template` does, for a template that cannot
    inside_thought: ClassVar[str] = "\n"  # the gap between a thought and each of its tags
    after_thought: ClassVar[str] = "\n\n"
    before_answer: ClassVar[str] = ""  # a header, which a call does not have
    around_call: ClassVar[str] = "\n"  # the gap between a call and each of its tags, and between two calls

    def for_template(self, messages: Mappings, tools: Mappings) -> tuple[Mappings, Mappings]:
        """The messages and the tools in the shape that this format's templates read."""
        return messages, tools

    def after_template(self, prompt: str, thinking: bool | None) -> str:
        """What the prompt needs at its end."""
        return ""

    def thought_parser(
        self, *, thinking: bool, begun: bool = False, closing: str = "", calls_close: bool = True
    ) -> ReasoningParser:
        """`closing` is a caller's own way to end the thought."""
        own = None if self.tags.thought_end in closing else closing.strip()
        return self.parser(self.tags, thinking=thinking, closing=own, begun=begun, calls_close=calls_close)

    def thought_state(self, prompt: str, *, may_open: bool = False) -> ThoughtState:
        """At the end of a prompt as its template wrote it. `may_open` says whether thinking can be switched on."""
        end = prompt.rstrip()
        if end.endswith(self.tags.thought_start):
            return "opened"
        is_due = self.model_opens_thought and may_open and not end.endswith(self.tags.thought_end)
        return "expected" if is_due else "closed"

    def ends_inside_thought(self, prompt: str) -> bool:
        return prompt.rfind(self.tags.thought_start) > prompt.rfind(self.tags.thought_end)

    @property
    def opening(self) -> str:
        return self.tags.thought_start + self.inside_thought

    @property
    def closing(self) -> str:
        return self.inside_thought + self.tags.thought_end + self.after_thought

    @property
    def empty_thought(self) -> str:
        return self.opening + self.inside_thought + self.tags.thought_end + self.inside_thought

    def call_parser(self, functions: Mapping[str, Function], *, skip_failures: bool = False) -> CallParser:
        without_tags = "xml" if isinstance(self, XmlCalls) else "json" if isinstance(self, JsonCalls) else None
        return CallParser(functions, self.tags, self._read, without_tags=without_tags, skip_failures=skip_failures)

    def written(self, call: ToolUse, escape: Callable[[str], str]) -> str:
        """An earlier call as the model would have written it. `escape` keeps its name and arguments as text."""
        return self.around_call.join([self.tags.call_start, self._body(call, escape), self.tags.call_end])

    def grammar(self, answer: Part | None, functions: Mapping[str, Function], choice: str) -> list[Part]:
        """Of an answer or calls. It is empty if the model may write as it likes."""
        return grammar.with_calls(answer, functions, choice, self._rules(), self._body_rules, self.before_answer)

    def _rules(self) -> str:
        return grammar.tagged_rules(self.tags.call_start, self.tags.call_end, self.around_call)

    @abstractmethod
    def _body(self, call: ToolUse, escape: Callable[[str], str]) -> str: ...

    @abstractmethod
    def _read(self, body: str) -> list[Call]:
        """The calls between a pair of tags. Raises `ValueError` if that is something else."""

    @abstractmethod
    def _body_rules(self, function: Function, reference: Reference) -> Iterator[str]: ...


class JsonCalls(ReplyFormat):
    """A JSON object between the call's tags, as in Qwen3 and SmolLM3."""

    _ARGUMENTS = "arguments"

    def _body(self, call: ToolUse, escape: Callable[[str], str]) -> str:
        return escape(as_json({"name": call.name, self._ARGUMENTS: call.arguments}))

    def _read(self, body: str) -> list[Call]:
        return from_json_or_xml(body)

    def _body_rules(self, function: Function, reference: Reference) -> Iterator[str]:
        yield grammar.json_body(function, reference, self._ARGUMENTS)


class BareJsonCalls(JsonCalls):
    """Llama 3's: a JSON object is the whole answer."""

    _ARGUMENTS = "parameters"

    def written(self, call: ToolUse, escape: Callable[[str], str]) -> str:
        return self._body(call, escape)

    def _rules(self) -> str:
        return grammar.BARE_RULES


class XmlCalls(JsonCalls):
    """Qwen3.5's `<function=…>` between the call's tags. JSON is allowed too, since XML cannot follow every schema."""

    def _body(self, call: ToolUse, escape: Callable[[str], str]) -> str:
        values = {key: value if isinstance(value, str) else as_json(value) for key, value in call.arguments.items()}
        parameters = "".join(f"<parameter={key}>\n{value}\n</parameter>\n" for key, value in values.items())
        return escape(f"<function={call.name}>\n{parameters}</function>")

    def _body_rules(self, function: Function, reference: Reference) -> Iterator[str]:
        yield from super()._body_rules(function, reference)
        if grammar.fits_xml(function):
            yield grammar.xml_body(function, reference)


JSON_CALLS, BARE_JSON_CALLS = JsonCalls(), BareJsonCalls()
COMMON_FORMAT = XmlCalls()
"""Where nothing shows a format: its parser also reads JSON between the tags that most models share."""


def as_json(value: object) -> str:
    return json.dumps(value, ensure_ascii=False)
