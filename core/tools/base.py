"""A tool, and what comes of calling one."""

import threading
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from core.request.errors import MullError
from core.request.events import Report, silent
from core.request.request import Attachment


class ToolError(MullError):
    """A call has failed. The model is told the message, and the reply goes on."""


@dataclass(frozen=True)
class Outcome:
    text: str
    files: Sequence[Attachment] = ()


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
