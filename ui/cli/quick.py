"""The commands that a running Mull can answer. They are apart from the rest, which take a second to import."""

import typer

from ui.cli.ask import ask
from ui.cli.chat import chat
from ui.cli.flags import with_flags
from ui.cli.lending import mcp, transcribe
from ui.cli.projects import projects

commands = typer.Typer(
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"]},
)
for command in (ask, chat, transcribe, mcp):
    commands.command()(with_flags(command))
commands.add_typer(projects, name="projects")
NAMES = ("ask", "chat", "transcribe", "mcp", "projects")
