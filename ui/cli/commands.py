"""The command line."""

import typer

from ui.cli.ask import ask
from ui.cli.bench import bench
from ui.cli.doctor import doctor
from ui.cli.flags import with_flags
from ui.cli.models import models
from ui.cli.serving import serve
from ui.cli.sharing import sharing

commands = typer.Typer(
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"]},
)
commands.add_typer(bench)
commands.add_typer(models, name="models")
commands.add_typer(sharing)
commands.callback(invoke_without_command=True)(with_flags(serve))
commands.command()(with_flags(ask))
commands.command()(with_flags(doctor))
