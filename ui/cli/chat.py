"""`mull chat`."""

import contextlib
import importlib
import os
import shlex
from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated, Any

import typer

from core.request.errors import MullError, RequestError
from core.request.groups import DEFAULT_THINKING_BUDGET
from core.system.settings import ModelSettings, ToolSettings
from ui.cli.ask import Budget, InProject, MaxTokens, System, Think
from ui.cli.errands import Runner, file_entry, showing, whole_path
from ui.cli.terminal import console

HELP = """/attach FILE…   Send these with the next question
/think on|off   Whether the model thinks first
/model NAME     Go on with another model
/new            Start a new chat
/quit           Leave, as Ctrl-D does. Ctrl-C stops a reply.
A line that ends in \\ goes on in the next."""


@dataclass
class Conversation:
    runner: Runner
    asking: dict[str, Any]
    files: list[dict[str, Any]]
    chat: str = field(default="")

    def resume(self) -> None:
        if not (found := self.runner.shown("latest_chat")):
            raise RequestError("There is no chat to continue: leave out --continue.")
        self.chat, turns = found
        for question, answer in turns:
            console.print(f"> {question}", style="bold")
            console.print(answer)

    def take(self, line: str) -> None:
        command, _, rest = line.partition(" ")
        match command, rest.strip():
            case "/attach", typed if typed:
                self.files += [file_entry(name) for name in _file_names(typed)]
            case "/think", "on" | "off" as switch:
                self.asking["think"] = switch == "on"
            case "/model", name if name:
                self.runner.model = whole_path(name)
            case "/new", "":
                self.chat, self.files = "", []
            case _ if command[1:].isalpha() and command.startswith("/"):
                console.print(HELP)
            case _:
                self._ask(line)

    def _ask(self, question: str) -> None:
        files, self.files = self.files, []
        with showing() as show:

            def tell(kind: str, *values: Any) -> Any:
                self.chat = values[0] if kind == "chat" else self.chat
                return show(kind, *values)

            self.runner.run(tell, "chat", chat=self.chat, question=question, files=files, **self.asking)


def _file_names(typed: str) -> list[str]:
    """As they are typed, or as a terminal quotes those that are dropped on it."""
    names = [typed]
    if not os.path.exists(typed):  # noqa: PTH110 (Path raises on long text)
        with contextlib.suppress(ValueError):
            names = [name.strip('"') for name in shlex.split(typed, posix=os.name == "posix")]
    for name in names:
        if not any(os.path.isfile(os.path.expanduser(own)) for own in (name, name.rpartition("#")[0])):  # noqa: PTH111, PTH113
            raise RequestError(f"There is no file {name}: check the path.")
    return names


def _typed() -> str:
    lines = [input("> " if console.is_terminal else "")]
    while lines[-1].endswith("\\"):
        lines[-1:] = lines[-1][:-1], input("  " if console.is_terminal else "")
    return "\n".join(lines).strip()


def chat(
    model: ModelSettings,
    tools: ToolSettings,
    files: Annotated[list[Path] | None, typer.Argument(help="For the first question.", show_default=False)] = None,
    resume: Annotated[bool, typer.Option("--continue", help="Go on with the latest chat.")] = False,
    project: InProject = "",
    system: System = "",
    think: Think = True,
    thinking_budget: Budget = DEFAULT_THINKING_BUDGET,
    max_tokens: MaxTokens = None,
) -> None:
    """Chat in the terminal. The chat is kept with the page's, and /help lists what else can be typed."""
    with contextlib.suppress(ImportError):  # Windows's console edits lines and recalls them by itself
        importlib.import_module("readline")
    asking = {"system": system, "think": think, "budget": thinking_budget, "max_tokens": max_tokens}
    with Runner(model, tools) as runner, contextlib.suppress(EOFError):
        attached = [file_entry(name) for file in files or () for name in _file_names(str(file))]
        conversation = Conversation(runner, asking | {"look_again": tools.look_again, "project": project}, attached)
        if resume:
            conversation.resume()
        console.print("Type a question, or /help.", style="dim")
        while True:
            try:
                if (line := _typed()) in ("/quit", "/exit", "/bye"):
                    return
                if line:
                    conversation.take(line)
            except KeyboardInterrupt:
                console.print("\nStopped. Ctrl-D leaves.", style="dim")
            except MullError as error:
                console.print(error.with_advice, style="red")
