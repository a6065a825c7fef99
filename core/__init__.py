"""Mull without a screen.

engine = core.load("demo")
reply = engine.stream(core.Request([core.Message("user", "Hello")])).result()
"""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from core.engine.base import Engine, Reply, Stream
    from core.request.errors import LoadError, MullError, RequestError
    from core.request.events import Answer, Event, Finished, Progress, Reasoning, Token, ToolCall
    from core.request.groups import Choices, Detail, Returns, Sampling, Setup, Speed, Stopping, Structure, Thinking
    from core.request.request import Attachment, Message, Request, ToolUse

VERSION = "0.1.0"

__all__ = [
    "Answer", "Attachment", "Choices", "Detail", "Engine", "Event", "Finished", "LoadError", "Message", "MullError",
    "Progress", "Reasoning", "Reply", "Request", "RequestError", "Returns", "Sampling", "Setup", "Speed", "Stopping",
    "Stream", "Structure", "Thinking", "Token", "ToolCall", "ToolUse", "load",
]  # fmt: skip


def __getattr__(name: str) -> Any:
    """These are imported at first use, so that a command which only talks to a running Mull starts at once."""
    for module in ("request.errors", "request.events", "request.groups", "request.request", "engine.base"):
        if name in __all__ and hasattr(found := importlib.import_module(f"core.{module}"), name):
            return getattr(found, name)
    raise AttributeError(name)


def load(model: str | None = None, **settings: Any) -> "Engine":
    """Load a model and wait until it is ready. The arguments are the command line's flags, such as `threads=4`."""
    from core.engine.manager import ModelManager
    from core.request.errors import LoadError
    from core.system.settings import ModelSettings

    if model:
        settings["model"] = model
    manager = ModelManager(ModelSettings(**settings))
    manager.load()
    if manager.status.error:
        raise LoadError(manager.status.error)
    return manager.engine
