"""`mull doctor`."""

import contextlib
from typing import Annotated

import typer

from core.engine.manager import ModelManager
from core.system.settings import ModelSettings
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
