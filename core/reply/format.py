"""How a model lays out a reply. A format parses one, closes its thought, writes a call and gives the grammar of calls.

The chat template says which format a model was taught, whatever its architecture: see `format_of`.
"""

import json
import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import ClassVar, Literal

from core.reply import grammar
from core.reply.calls import CallParser
from core.reply.grammar import Part, Reference
from core.reply.reasoning import TAGS, ReasoningParser, Tags
from core.reply.tools import Function
from core.request.events import Answer, Reasoning
from core.request.request import ToolUse

ThoughtState = Literal["closed", "expected", "opened", "begun"]
"""At a prompt's end: no thought is due, the model will open one, its tag has just been written, or it has text."""


@dataclass(frozen=True)
class ReplyFormat(ABC):
    """A thought between tags, and then the answer. Each subclass writes calls in its own way."""

    tags: Tags = TAGS
    model_opens_thought: bool = False  # otherwise the template does, at the end of the prompt
    box_scale: int = 1000  # a box's coordinates count up to this along each side, whatever the image's size
    after_thought: ClassVar[str] = "\n\n"  # the gap before the answer

    def thought_parser(
        self, *, thinking: bool, begun: bool = False, closing: str = "", calls_close: bool = True
    ) -> ReasoningParser:
        """`closing` is a caller's own way to end the thought."""
        own = None if self.tags.thought_end in closing else closing.strip()
        return ReasoningParser(self.tags, thinking=thinking, closing=own, begun=begun, calls_close=calls_close)

    def split(self, text: str) -> tuple[str, str]:
        """The thought and the answer of a whole text whose prompt is unknown."""
        parser = self.thought_parser(thinking=self.tags.thought_end in text)
        events = parser.feed(text) + parser.finish()
        thought, answer = ("".join(own.text for own in events if isinstance(own, kind)) for kind in (Reasoning, Answer))
        return thought, answer

    def holds_thought(self, answer: str) -> bool:
        """Whether an earlier answer begins with a thought, and does not merely speak of the tags.

        A thought begins with its opening tag. If the prompt had that, the closing one comes first, alone in its line.
        """
        opening, closing = self.tags[:2]
        start = answer.lstrip()
        if start.startswith(opening):
            return not start.startswith(f"{opening} ")
        before, tag, after = answer.partition(closing)
        alone_in_line = bool(tag) and before[-1:] in ("", "\n") and after[:1] in ("", "\n")
        in_code = before.count("```") % 2 == 1
        return alone_in_line and not in_code and opening not in before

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
        return self.tags.opening

    @property
    def closing(self) -> str:
        return self.tags.closing

    @property
    def empty_thought(self) -> str:
        return f"{self.opening}\n{self.tags.thought_end}\n"

    def call_parser(self, functions: Mapping[str, Function], *, skip_failures: bool = False) -> CallParser:
        return CallParser(functions, self.tags, xml=isinstance(self, XmlCalls), skip_failures=skip_failures)

    def written(self, call: ToolUse, escape: Callable[[str], str]) -> str:
        """An earlier call as the model would have written it. `escape` keeps its name and arguments as text."""
        return f"{self.tags.call_start}\n{escape(self._body(call))}\n{self.tags.call_end}"

    def grammar(self, answer: Part | None, functions: Mapping[str, Function], choice: str) -> list[Part]:
        """Of an answer or calls. It is empty if the model may write as it likes."""
        return grammar.with_calls(answer, functions, choice, self._rules(), self._body_rules)

    def _rules(self) -> str:
        return grammar.tagged_rules(self.tags.call_start, self.tags.call_end)

    @abstractmethod
    def _body(self, call: ToolUse) -> str: ...

    @abstractmethod
    def _body_rules(self, function: Function, reference: Reference) -> Iterator[str]: ...


class JsonCalls(ReplyFormat):
    """A JSON object between the call's tags, as in Qwen3 and SmolLM3."""

    _ARGUMENTS = "arguments"

    def _body(self, call: ToolUse) -> str:
        return _as_json({"name": call.name, self._ARGUMENTS: call.arguments})

    def _body_rules(self, function: Function, reference: Reference) -> Iterator[str]:
        yield grammar.json_body(function, reference, self._ARGUMENTS)


class BareJsonCalls(JsonCalls):
    """Llama 3's: a JSON object is the whole answer."""

    _ARGUMENTS = "parameters"

    def written(self, call: ToolUse, escape: Callable[[str], str]) -> str:
        return escape(self._body(call))

    def _rules(self) -> str:
        return grammar.BARE_RULES


class XmlCalls(JsonCalls):
    """Qwen3.5's `<function=…>` between the call's tags. JSON is allowed too, since XML cannot follow every schema."""

    def _body(self, call: ToolUse) -> str:
        values = {key: value if isinstance(value, str) else _as_json(value) for key, value in call.arguments.items()}
        parameters = "".join(f"<parameter={key}>\n{value}\n</parameter>\n" for key, value in values.items())
        return f"<function={call.name}>\n{parameters}</function>"

    def _body_rules(self, function: Function, reference: Reference) -> Iterator[str]:
        yield from super()._body_rules(function, reference)
        if grammar.fits_xml(function):
            yield grammar.xml_body(function, reference)


JSON_CALLS, BARE_JSON_CALLS = JsonCalls(), BareJsonCalls()
COMMON_FORMAT = XmlCalls()
"""Where nothing shows a format: its parser also reads JSON between the tags that most models share."""
_EMPTY_THOUGHT = re.compile(rf"{TAGS.thought_start}(\\n|\s)*{TAGS.thought_end}")


def format_of(template: str, otherwise: ReplyFormat = COMMON_FORMAT) -> ReplyFormat:
    """From a template's source. One that writes an empty thought for no thinking lets the model open the others."""
    found = otherwise
    if TAGS.call_start in template:
        found = COMMON_FORMAT if "<function=" in template else JSON_CALLS
    elif '"parameters": ' in template and "<|start_header_id|>" in template:
        found = BARE_JSON_CALLS
    return replace(found, model_opens_thought=bool(_EMPTY_THOUGHT.search(template)))


def _as_json(value: object) -> str:
    return json.dumps(value, ensure_ascii=False)
