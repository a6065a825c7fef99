"""`mull ask`."""

import contextlib
import io
import os
import shutil
import stat
import sys
import threading
import uuid
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, Any

import typer

from core.request.errors import RequestError
from core.request.groups import DEFAULT_THINKING_BUDGET
from core.system.paths import scratch
from core.system.settings import ModelSettings, ToolSettings
from ui.cli.errands import Runner, file_entry
from ui.cli.terminal import console

System = Annotated[str, typer.Option(help="A system prompt.", show_default=False)]
Think = Annotated[bool, typer.Option(help="Think before answering, if the model can.")]
Budget = Annotated[int, typer.Option(min=-1, help="The most tokens of thought; -1 is no limit.")]
MaxTokens = Annotated[int | None, typer.Option(min=1, help="The most tokens to write.")]
InProject = Annotated[str, typer.Option(help="Ask with a project's instructions and files.", show_default=False)]
HINT_SECONDS = 5


def ask(
    model: ModelSettings,
    tools: ToolSettings,
    question: Annotated[str, typer.Argument(help="What to ask.")],
    files: Annotated[
        list[Path] | None,
        typer.Argument(
            help="Pictures, videos, recordings and documents. Take a part with FILE#t=1:00,2:30 or FILE#pages=1-3.",
            show_default=False,
        ),
    ] = None,
    project: InProject = "",
    system: System = "",
    think: Think = True,
    thinking_budget: Budget = DEFAULT_THINKING_BUDGET,
    max_tokens: MaxTokens = None,
    encoding: Annotated[
        str | None, typer.Option(help="The text files' encoding, such as windows-1250.", show_default="detected")
    ] = None,
) -> None:
    """Ask one question. The answer goes to standard output, and the thinking to standard error.

    Whatever is piped in is attached too.
    """
    attachments = [file_entry(file, encoding) for file in files or [] if str(file) != "-"]
    if piped := _piped(encoding, is_asked_for=Path("-") in (files or [])):
        attachments.insert(0, piped)
    if not question.strip() and not attachments:
        raise RequestError("The question is empty: write one in quotes after `mull ask`.")
    check_order(question, files or [])
    asking = {"system": system, "think": think, "budget": thinking_budget, "max_tokens": max_tokens}
    asking |= {"look_again": tools.look_again, "can_ask": _is_at_a_terminal(), "project": project}
    with Runner(model, tools) as runner:
        runner.shown("ask", question=question, files=attachments, **asking)


def _is_at_a_terminal() -> bool:
    return sys.stdin.isatty() and console.is_terminal


def _piped(encoding: str | None, *, is_asked_for: bool) -> dict[str, Any] | None:
    """A program that starts Mull may leave it a socket that never ends, so only a pipe or a file is read unasked."""
    if _is_at_a_terminal() and not is_asked_for:
        return None
    with contextlib.suppress(io.UnsupportedOperation):
        mode = os.fstat(sys.stdin.fileno()).st_mode
        if not (is_asked_for or stat.S_ISFIFO(mode) or stat.S_ISREG(mode)):
            return None
    hint = threading.Timer(HINT_SECONDS, console.print, ["Reading standard input. To send none, add </dev/null"])
    hint.start()
    try:
        with (path := scratch() / uuid.uuid4().hex).open("wb") as copy:
            shutil.copyfileobj(sys.stdin.buffer, copy)
    finally:
        hint.cancel()
    is_blank = path.stat().st_size < 100 and not path.read_bytes().strip()
    return None if is_blank else file_entry(path, encoding) | {"name": "standard input"}


def check_order(question: str, files: Sequence[Path]) -> None:
    if os.path.isfile(question) and not all(map(os.path.exists, files)):  # noqa: PTH113 (Path raises on long text)
        raise RequestError(f'The question goes first: write "QUESTION" {question}')
