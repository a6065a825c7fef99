"""`mull projects`."""

import json
import os
import textwrap
from pathlib import Path
from typing import Annotated

import typer

from core.request.errors import RequestError
from core.system.settings import ModelSettings
from ui.cli.errands import Runner, printable
from ui.cli.flags import with_flags
from ui.cli.terminal import console

projects = typer.Typer(help="Index folders and files, so that they can be searched and asked.", rich_markup_mode=None)
Name = Annotated[str, typer.Argument(help="The project's.")]


@projects.callback(invoke_without_command=True)
@with_flags
def listed() -> None:
    with Runner(ModelSettings()) as runner:
        found = runner.shown("list_projects")
    for name, files, folders in found:
        typer.echo(printable("  ".join([name, f"{files:,} file{'s' * (files != 1)}", *folders])))
    if not found:
        console.print("There are no projects yet. Make one with: mull projects add NAME FOLDER")


projects.command("list", help="List the projects.")(listed)


@projects.command()
@with_flags
def add(
    model: ModelSettings,
    name: Name,
    paths: Annotated[
        list[Path] | None, typer.Argument(help="Folders to watch, and files to copy in.", show_default=False)
    ] = None,
    instructions: Annotated[str | None, typer.Option(help="For the model, in each of its chats.")] = None,
) -> None:
    """Make a project or add to it, and return when it is indexed. Run again, it brings the index up to date."""
    whole = [os.path.abspath(os.path.expanduser(path)) for path in paths or ()]  # noqa: PTH100, PTH111 (Path may raise)
    with Runner(model) as runner:
        done = runner.shown("add_to_project", name=name, paths=whole, instructions=instructions)
    for line in (*(f"{file}: {problem}" for file, problem in done["problems"]), *done["notices"]):
        console.print(printable(line), style="yellow")
    files, unreadable = done["files"], done["unreadable"]
    typer.echo(
        f"{name} has {files:,} file{'s' * (files != 1)}" + f", and {unreadable:,} cannot be read" * bool(unreadable)
    )


@projects.command()
@with_flags
def search(
    model: ModelSettings,
    name: Name,
    query: Annotated[str, typer.Argument(help="Words, or a question.")],
    as_json: Annotated[bool, typer.Option("--json", help="A list of path, text, and any page or seconds.")] = False,
    limit: Annotated[int, typer.Option(min=1, max=50, help="The most hits.")] = 10,
) -> None:
    """List the pages, moments and pictures that fit best."""
    with Runner(model) as runner:
        hits = runner.shown("search", project=name, query=query, most=limit)
    if as_json:
        return typer.echo(json.dumps(hits, ensure_ascii=False, indent=1))
    for hit in hits:
        place = f", page {hit['page']}" if "page" in hit else ""
        place += ", {}:{:02}".format(*divmod(int(hit["seconds"]), 60)) if "seconds" in hit else ""
        typer.secho(printable(hit["path"]) + place, bold=True)
        typer.echo(f"    {printable(textwrap.shorten(hit['text'], 240, placeholder=' …'))}\n")
    return None if hits else console.print("Nothing was found.")


@projects.command()
@with_flags
def remove(name: Name, path: Annotated[str, typer.Argument(help="A folder, or an added file's name.")]) -> None:
    """Take a folder or an added file out of a project. A folder itself is left as it is."""
    with Runner(ModelSettings()) as runner:
        runner.shown("remove_from_project", name=name, given=path, whole=os.path.realpath(os.path.expanduser(path)))  # noqa: PTH111


@projects.command()
@with_flags
def delete(name: Name, yes: Annotated[bool, typer.Option("--yes", "-y", help="Do not ask.")] = False) -> None:
    """Erase a project's index, instructions and added files. Its folders and its chats stay."""
    if not yes and not typer.confirm(f"Delete {name}, with its index and its added files?", err=True):
        raise RequestError("Nothing was deleted.")
    with Runner(ModelSettings()) as runner:
        runner.shown("delete_project", name=name)
