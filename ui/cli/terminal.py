"""What the terminal shows besides an answer. All of it goes to standard error."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, NoReturn

import typer
from rich import progress as bars
from rich.console import Console

from core.request.errors import LoadError
from core.request.events import Progress, Report

if TYPE_CHECKING:
    from core.engine.manager import ModelManager

console = Console(stderr=True, markup=False, emoji=False, highlight=False, soft_wrap=True)


def fail(message: str) -> NoReturn:
    console.print(message, style="red")
    raise typer.Exit(1)


@contextmanager
def progress_bar() -> Iterator[Report]:
    """A bar that leaves no trace, and shows only on a terminal. Elsewhere a long, one-time stage is named."""
    columns = bars.SpinnerColumn(), bars.TextColumn("{task.description}", markup=False), bars.BarColumn()
    with bars.Progress(*columns, console=console, transient=True, disable=not console.is_terminal) as bar:
        task = bar.add_task("Starting", total=1)

        named = set[str]()

        def report(progress: Progress) -> None:
            if not console.is_terminal and progress.stage.endswith(", once") and progress.stage not in named:
                named.add(progress.stage)
                console.print(f"{progress.stage}.")
            bar.update(task, description=progress.stage, completed=min(progress.fraction or 0, 0.999))

        yield report


def load(manager: "ModelManager", name: str | None = None, *, remember: bool = False) -> None:
    with progress_bar() as report:
        loader = manager.load_in_background(report, name, remember=remember)
        while loader.is_alive():
            loader.join(0.2)  # short waits let Ctrl-C through on Windows
    if manager.status.error:
        raise LoadError(manager.status.error)
    for notice in manager.status.notices:
        console.print(notice, style="yellow")
