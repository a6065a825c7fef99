"""`mull ask`."""

import contextlib
import io
import json
import os
import shutil
import stat
import sys
import textwrap
import threading
import uuid
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Annotated, Any, cast

import typer
from rich.prompt import Prompt
from rich.text import Text

from core.chats.records import Result
from core.conversation.exchange import Exchange, TurnOptions
from core.conversation.loop import Asking, ToolLoop
from core.conversation.pending import PendingTurn
from core.engine.base import Stream
from core.engine.manager import ModelManager
from core.media import documents
from core.media.notation import named_file
from core.reply.marks import visible
from core.request.errors import RequestError
from core.request.events import Answer, Reasoning, ToolCall
from core.request.groups import DEFAULT_THINKING_BUDGET, Stopping
from core.request.request import Attachment, Request
from core.speech.listener import Transcripts, in_home
from core.system.paths import scratch
from core.system.settings import ModelSettings, ToolSettings
from core.tools.approval import Approval, Decision
from core.tools.servers import Servers
from ui.cli.terminal import console, load, progress_bar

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
    system: Annotated[str, typer.Option(help="A system prompt.", show_default=False)] = "",
    think: Annotated[bool, typer.Option(help="Think before answering, if the model can.")] = True,
    thinking_budget: Annotated[
        int, typer.Option(min=-1, help="The most tokens of thought; -1 is no limit.")
    ] = DEFAULT_THINKING_BUDGET,
    max_tokens: Annotated[int | None, typer.Option(min=1, help="The most tokens to write.")] = None,
    encoding: Annotated[
        str | None, typer.Option(help="The text files' encoding, such as windows-1250.", show_default="detected")
    ] = None,
) -> None:
    """Ask one question. The answer goes to standard output, and the thinking to standard error.

    Whatever is piped in is attached too.
    """
    attachments = [named_file(file, encoding) for file in files or [] if str(file) != "-"]
    if piped := _piped(encoding, is_asked_for=Path("-") in (files or [])):
        attachments.insert(0, piped)
    if not question.strip() and not attachments:
        raise RequestError("The question is empty: write one in quotes after `mull ask`.")
    check_order(question, files or [])
    for attachment in attachments:
        documents.contents_of(attachment)  # a wrong file shows before the wait
    settings = Request(stopping=Stopping(max_tokens=max_tokens))
    options = TurnOptions(system, think, thinking_budget, settings=settings, look_again=tools.look_again)
    can_ask = _is_at_a_terminal()
    approval = Approval(tools.allow_tool, owner="" if can_ask else None, can_ask=can_ask)
    with contextlib.closing(ModelManager(model)) as manager, contextlib.closing(Servers(tools)) as servers:
        transcripts = Transcripts(manager.listener, hears_clips=not model.no_listening, folder_for=in_home)
        pending = PendingTurn(
            options, [], Exchange(question, attachments), transcripts, servers, approval, drops_old_turns=False
        )
        with progress_bar() as report:
            pending = pending.made_ready(report)
        load(manager)
        with progress_bar() as report:
            loop = pending.start(manager.engine, report).begin()
        try:
            _follow(loop)
        finally:
            loop.stop()


def _is_at_a_terminal() -> bool:
    return sys.stdin.isatty() and console.is_terminal


def _piped(encoding: str | None, *, is_asked_for: bool) -> Attachment | None:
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
    return None if is_blank else Attachment(path, "standard input", encoding=encoding)


def check_order(question: str, files: Sequence[Path]) -> None:
    if os.path.isfile(question) and not all(map(os.path.exists, files)):  # noqa: PTH113 (Path raises on long text)
        raise RequestError(f'The question goes first: write "QUESTION" {question}')


def _follow(loop: ToolLoop) -> None:
    for happening in loop:
        match happening:
            case Stream():
                _print(happening)
            case Asking(call, tool):
                answer = Prompt.ask(
                    Text(f"{_written(call.name, call.arguments)}\nRun {tool.name}, of the MCP server {tool.server}?"),
                    choices=["once", "always", "deny"],
                    default="deny",
                    console=console,
                )
                loop.decide(call.id, cast(Decision, answer))
            case Result(outcome=outcome, text=text):
                console.print(visible(textwrap.shorten(f"{outcome}: {text[:1000]}", 300)), style="dim")
    finished = loop.result().finished
    print(flush=True)
    for note in (*finished.notes, *(["The reply reached the token limit."] if finished.reason == "length" else [])):
        console.print(note, style="yellow")


def _print(stream: Stream) -> None:
    thinking = False
    for event in stream:
        if thinking and not isinstance(event, Reasoning):
            console.print("\n")
        thinking = isinstance(event, Reasoning)
        match event:
            case Reasoning(text):
                console.print(text, end="", style="dim")
            case Answer(text):
                print(text, end="", flush=True)
            case ToolCall(name, arguments):
                console.print(_written(name, arguments), style="cyan")


def _written(tool: str, arguments: Mapping[str, Any]) -> str:
    return visible(f"{tool} {json.dumps(arguments, ensure_ascii=False)}")
