"""The command line."""

import contextlib
from typing import Annotated

import typer

from core.engine.manager import ModelManager
from core.system.settings import ModelSettings
from ui.cli.bench import bench
from ui.cli.flags import with_flags
from ui.cli.models import models
from ui.cli.quick import commands
from ui.cli.serving import serve
from ui.cli.sharing import sharing
from ui.cli.terminal import load, progress_bar

Bench = Annotated[bool, typer.Option("--bench", help="Also load a model, and time it against the memory's bandwidth.")]


def doctor(model: ModelSettings, bench: Bench = False) -> None:
    """Describe this machine and check the kernels on it, in a form to paste into a bug report."""
    from core.bench.doctor import examine, time_model  # it imports PyTorch

    with progress_bar() as report:
        findings = examine(model, report)
    _print(findings.rows)
    if bench:
        with contextlib.closing(ModelManager(model)) as manager:
            load(manager)
            _print(time_model(manager, findings.bandwidths))
    if not findings.healthy:
        raise typer.Exit(1)


def _print(rows: list[tuple[str, str]]) -> None:
    for label, text in rows:
        typer.echo(f"{label:<12}{text}")


commands.add_typer(bench)
commands.add_typer(models, name="models")
commands.add_typer(sharing)
commands.callback(invoke_without_command=True)(with_flags(serve))
commands.command()(with_flags(doctor))
