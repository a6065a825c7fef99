"""A tool, and what comes of calling one."""

import threading
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

from pydantic import BaseModel, ValidationError

from core.request.errors import MullError
from core.request.events import Report, silent
from core.request.request import Attachment
from core.request.sources import Source

A = TypeVar("A", bound=BaseModel)


class ToolError(MullError):
    """A call has failed. The model is told the message, and the reply goes on."""


@dataclass(frozen=True)
class Outcome:
    text: str
    files: Sequence[Attachment] = ()
    sources: Sequence[Source] = ()  # what the text shows of which files, and so may be cited
    notes: Sequence[str] = ()  # for the user


@dataclass(frozen=True)
class CallContext:
    stopped: threading.Event  # set when the user stops the reply
    shown: Sequence[Attachment]  # the pictures and clips of the prompt that the model wrote this call from
    tokens: int  # the most that the result should take
    report: Report = silent


@dataclass(frozen=True)
class Tool:
    name: str
    description: str
    parameters: Mapping[str, Any]  # a JSON schema
    run: Callable[[Mapping[str, Any], CallContext], Outcome]
    server: str = ""  # the name of the MCP server that has it
    full_name: str = ""  # as `server/tool`, which no other tool can have
    approval_key: str = ""
    """Names it in a user's list of tools that are always allowed. A tool without one needs no approval."""

    @property
    def definition(self) -> dict[str, Any]:
        """In OpenAI's form, as a `Request` takes it."""
        function = {"name": self.name, "description": self.description, "parameters": self.parameters}
        return {"type": "function", "function": function}


def typed_tool(
    name: str, description: str, kind: type[A], run: Callable[[A, CallContext], Outcome], *, needs_all: bool = False
) -> Tool:
    """One of Mull's own, whose arguments are the fields of a class."""

    def checked(arguments: Mapping[str, Any], call: CallContext) -> Outcome:
        try:
            return run(kind.model_validate(arguments), call)
        except ValidationError as error:
            problem = error.errors()[0]
            raise ToolError(f"{problem['loc'][0]}: {problem['msg']}.") from error

    schema = kind.model_json_schema()
    properties = {
        key: {word: value for word, value in field.items() if word not in ("title", "default")}
        for key, field in schema["properties"].items()
    }
    required = list(properties) if needs_all else schema["required"]
    return Tool(name, description, {"type": "object", "properties": properties, "required": required}, checked)
