"""Have an errand run: by a Mull that is serving with the same settings, or else in this process."""

import contextlib
import json
import os
import textwrap
from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING, Any

from rich.prompt import Prompt
from rich.text import Text

from core.request.events import Progress, Report
from core.system import running
from core.system.settings import ModelSettings, ToolSettings
from ui.cli.terminal import console, progress_bar

if TYPE_CHECKING:
    from core.conversation.errands import Errands


class Runner(contextlib.ExitStack):
    """As a context manager, it closes what it has had to load."""

    def __init__(self, settings: ModelSettings, tools: ToolSettings | None = None) -> None:
        super().__init__()
        self.model = whole_path(settings.model) if settings.model and settings.model != "demo" else settings.model or ""
        self._settings = settings
        self._tools = tools or ToolSettings()
        self._own: Errands | None = None

    def run(self, tell: running.Tell, errand: str, **arguments: Any) -> Any:
        given = self._settings.model_dump(mode="json", include=self._settings.model_fields_set - {"model"})
        if not self._own and not self._tools.model_fields_set - {"look_again"}:
            is_served = False
            with contextlib.suppress(ConnectionError):
                is_served = running.call(tell, "serves", "", settings=given)
            if is_served:
                return running.call(tell, errand, self.model, **arguments)
        errands = self._errands()
        errands.tell, errands.model = tell, self.model
        return getattr(errands, errand)(**arguments)

    def _errands(self) -> "Errands":
        from core.conversation.errands import Errands  # which takes a second to import
        from core.engine.manager import ModelManager
        from core.tools.servers import Servers

        if not self._own:
            manager = self.enter_context(contextlib.closing(ModelManager(self._settings)))
            servers = self.enter_context(contextlib.closing(Servers(self._tools)))
            self._own = self.enter_context(contextlib.closing(Errands(manager, servers, print)))
        return self._own

    def shown(self, errand: str, **arguments: Any) -> Any:
        """With the answer on standard output, and all else on standard error."""
        with showing() as tell:
            return self.run(tell, errand, **arguments)


def whole_path(written: str) -> str:
    """For a Mull that runs in another folder. A name that is no file stays as it is."""
    path = os.path.expanduser(written)  # noqa: PTH111 (Path raises for a user who does not exist, and on long text)
    return os.path.abspath(path) if os.path.exists(path) else written  # noqa: PTH100, PTH110


def file_entry(written: str | os.PathLike[str], encoding: str | None = None) -> dict[str, Any]:
    return {"path": os.path.join(os.getcwd(), os.path.expanduser(written)), "encoding": encoding}  # noqa: PTH109, PTH111, PTH118


@contextlib.contextmanager
def showing() -> Iterator[running.Tell]:
    last = ""
    report: Report | None = None

    def tell(kind: str, *values: Any) -> str | None:
        nonlocal last, report
        if kind in ("progress", "waiting"):
            if values and last not in ("thought", "answer"):
                report = report or bar.enter_context(progress_bar())
                report(Progress(*values))
            return None
        bar.close()
        if last == "thought" != kind:
            console.print("\n")
        last, report = kind, None
        return _show(kind, *values)

    with contextlib.ExitStack() as bar:
        yield tell


def _show(kind: str, *values: Any) -> str | None:
    happening: list[Any] = [kind, *values]
    match happening:
        case "thought", text:
            console.print(text, end="", style="dim")
        case "answer", text:
            print(text, end="", flush=True)
        case ("end",):
            print(flush=True)
        case "note", text:
            console.print(text, style="yellow")
        case "check", text, found:
            console.print(printable(text), style="green" if found else "yellow" if found is None else "red")
        case "call", name, arguments:
            console.print(_written(name, arguments), style="cyan")
        case "result", heading, text:
            console.print(printable(textwrap.shorten(f"{heading}: {text[:1000]}", 300)), style="dim")
        case "asking", name, arguments, server:
            question = Text(f"{_written(name, arguments)}\nRun {name}, of the MCP server {server}?")
            return Prompt.ask(question, choices=["once", "always", "deny"], default="deny", console=console)
    return None


def _written(tool: str, arguments: Mapping[str, Any]) -> str:
    return printable(f"{tool} {json.dumps(arguments, ensure_ascii=False)}")


def printable(text: str) -> str:
    from core.reply.marks import visible  # which takes longer to import than a short answer takes

    return visible(text)
