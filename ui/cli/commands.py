"""`mull` and `mull ask`."""

import contextlib
import os
import signal
import sys
import time
from pathlib import Path
from typing import Annotated

import typer

from core.attachment import Attachment
from core.engine.host import Host
from core.engine.stream import Stream
from core.errors import LoadError, RequestError
from core.events import Answer, Finished, Reasoning
from core.request import DEFAULT_THINKING_BUDGET, Message, Request, Stopping, Thinking
from core.settings import ModelSettings, ServerSettings
from ui.cli.flags import with_flags
from ui.cli.terminal import console, progress_bar

commands = typer.Typer(
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"]},
)


def _load(host: Host) -> None:
    with progress_bar() as report:
        loader = host.load_in_background(report)
        while loader.is_alive():
            loader.join(0.2)  # short waits let Ctrl-C through on Windows
    for notice in host.status.notices:
        console.print(notice, style="yellow")
    if host.status.error:
        raise LoadError(host.status.error)


@commands.callback(invoke_without_command=True)
@with_flags
def serve(model: ModelSettings, server: ServerSettings) -> None:
    """Chat with Qwen3.5 about pictures and videos. With no command, serves the page and the API.

    Each flag can also be set in the environment, as MULL_MODEL, MULL_PORT and so on.
    """
    from ui.server import serving

    host = Host(model)
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that the cache is written then too
    with contextlib.suppress(KeyboardInterrupt), serving(host, server) as address:
        console.print(f"Mull is at {address} and its API at {address}v1. Press Ctrl-C to quit.")
        try:
            _load(host)
            console.print(f"{host.engine.info.name} is ready.")
        except LoadError as error:
            if model.model:
                raise
            console.print(str(error), style="red")  # the page says so too, and offers to try again
        while True:
            time.sleep(3600)


@commands.command()
@with_flags
def ask(
    model: ModelSettings,
    question: Annotated[str, typer.Argument(help="What to ask.")],
    files: Annotated[list[Path] | None, typer.Argument(help="Pictures and videos.", show_default=False)] = None,
    system: Annotated[str, typer.Option(help="A system prompt.", show_default=False)] = "",
    think: Annotated[bool, typer.Option(help="Think before answering, if the model can.")] = True,
    thinking_budget: Annotated[
        int, typer.Option(min=-1, help="The most tokens of thought; -1 is no limit.")
    ] = DEFAULT_THINKING_BUDGET,
    max_tokens: Annotated[int | None, typer.Option(min=1, help="The most tokens to write.")] = None,
) -> None:
    """Ask one question. The answer goes to standard output, and the thinking to standard error."""
    from core.media.loader import open_media

    attachments = [Attachment.from_path(file) for file in files or []]
    if not question.strip() and not attachments:
        raise RequestError("The question is empty: write one in quotes after `mull ask`.")
    if files and os.path.isfile(question) and not all(map(os.path.exists, files)):  # noqa: PTH113 (Path raises on long text)
        raise RequestError(f'The question goes first: mull ask "QUESTION" {question}')
    for attachment in attachments:
        open_media(attachment)  # a wrong file is reported before the wait for a model
    host = Host(model)
    _load(host)
    with contextlib.closing(host):
        switch = think if host.engine.info.switches_thinking else None
        request = Request(
            [*([Message("system", system)] if system else []), Message("user", [*attachments, question])],
            thinking=Thinking(enable_thinking=switch, reasoning_budget_tokens=thinking_budget),
            stopping=Stopping(max_tokens=max_tokens),
        )
        with host.engine.stream(request) as stream:
            _print(stream)


def _print(stream: Stream) -> None:
    sys.stdout.reconfigure(encoding="utf-8")  # type: ignore[union-attr]  # a redirect on Windows would refuse an emoji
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
            case Finished(reason=reason, notes=notes):
                print(flush=True)
                for note in (*notes, *(["The reply reached the token limit."] if reason == "length" else [])):
                    console.print(note, style="yellow")
