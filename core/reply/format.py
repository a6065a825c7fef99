"""How a family of models lays out a reply. The parser, the budget, the grammar and the cache know no tag but these."""

import json
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Literal

from core.request.messages import ToolUse

CallSyntax = Literal["xml", "json", "bare_json"]
"""Qwen3.5's `<function=…>` or a JSON object, between the call's tags; or Llama 3's JSON object as the whole answer."""


@dataclass(frozen=True)
class ReplyFormat:
    thought_start: str = "<think>"
    thought_end: str = "</think>"
    after_thought: str = "\n\n"  # the gap before the answer
    model_opens_thought: bool = False  # otherwise the template does, at the end of the prompt
    call_start: str = "<tool_call>"
    call_end: str = "</tool_call>"
    call_syntax: CallSyntax = "xml"
    end_tokens: tuple[str, ...] = ()  # these end a turn, even where the model's files do not list them
    box_scale: int = 1000  # a box's coordinates count up to this along each side, whatever the picture's size

    @property
    def tags(self) -> tuple[str, ...]:
        return self.thought_start, self.thought_end, self.call_start, self.call_end

    @property
    def opening(self) -> str:
        return f"{self.thought_start}\n"

    @property
    def closing(self) -> str:
        """Models were trained on the tag in a line of its own. Without the newlines, they write it a second time."""
        return f"\n{self.thought_end}{self.after_thought}"

    @property
    def empty_thought(self) -> str:
        return f"{self.opening}\n{self.thought_end}\n"

    @property
    def arguments_key(self) -> str:
        return "parameters" if self.call_syntax == "bare_json" else "arguments"

    def as_taught_by(self, template: str) -> "ReplyFormat":
        """A fine-tune may write calls in another way than its family. Its template's source then shows how."""
        if self.call_start not in template:
            return self
        return replace(self, call_syntax="xml" if "<function=" in template else "json")

    def opens_thought(self, prompt: str) -> bool:
        return prompt.rstrip().endswith(self.thought_start)

    def written(self, call: ToolUse, shield: Callable[[str], str]) -> str:
        """An earlier call as the model would have written it. `shield` keeps its name and arguments as text."""
        if self.call_syntax == "xml":
            parameters = "".join(
                f"<parameter={key}>\n{value if isinstance(value, str) else _as_json(value)}\n</parameter>\n"
                for key, value in call.arguments.items()
            )
            body = shield(f"<function={call.name}>\n{parameters}</function>")
        else:
            body = shield(_as_json({"name": call.name, self.arguments_key: call.arguments}))
        return body if self.call_syntax == "bare_json" else f"{self.call_start}\n{body}\n{self.call_end}"


COMMON_FORMAT = ReplyFormat()
"""For a model of no known family: these tags are the ones that most models share."""


def _as_json(value: object) -> str:
    return json.dumps(value, ensure_ascii=False)
