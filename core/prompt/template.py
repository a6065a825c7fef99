"""A model's own Jinja chat template, run in a sandbox."""

import contextlib
import json
import re
from collections.abc import Mapping, Sequence
from datetime import datetime
from functools import cached_property
from typing import Any, NoReturn

import jinja2
from jinja2.sandbox import ImmutableSandboxedEnvironment

from core.prompt.chat import Extras, TemplateInput
from core.request.errors import LoadError, RequestError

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
        variables = chat.escaped({**chat.variables, "tools": chat.tools or None})
        return self.render(chat.mappings(strings=self.takes_strings, shows_calls=self.shows_calls), variables)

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
        call = {"type": "function", "function": {"name": "f", "arguments": {"key": _ARGUMENT}}}
        turn = {"role": "assistant", "content": self._content(""), "tool_calls": [call]}
        return _ARGUMENT in self._probe(self._content(_PROBE), turn, tools=[_TOOL])
