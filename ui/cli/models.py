"""`mull models`."""

import contextlib
from typing import Annotated

import typer
from rich.console import Console
from rich.table import Table

from core.engine.manager import ModelManager
from core.request.events import gigabytes
from core.system.preferences import read_preferences
from core.system.settings import ModelSettings
from ui.cli.flags import with_flags
from ui.cli.terminal import console, load, progress_bar

models = typer.Typer(rich_markup_mode=None)
_FITS = {"GPU": "fits the GPU", "CPU": "fits", "no": "too large"}
Name = Annotated[str, typer.Argument(help="As --model takes it.")]
Place = Annotated[str, typer.Argument(help="A folder that holds models, up to four levels down.")]


@models.callback(invoke_without_command=True)
@with_flags
def show(model: ModelSettings) -> None:
    """List, download and choose models. With no command, lists those on disk and those recommended."""
    from core.model_store.catalogue import OFFERS, fits
    from core.model_store.disk import on_disk
    from core.model_store.downloads import paused

    preferences = read_preferences()
    found = on_disk()
    fit = fits(model)
    here = Table("On this machine", "Size", "", box=None, pad_edge=False)
    for row in found:
        remarks = [row.name] if row.place.startswith("Ollama") else []  # the path of its blob tells nothing
        if row.source == preferences.model:
            remarks.append("chosen")
        here.add_row(row.source, gigabytes(row.size or 0), ", ".join(remarks))
    if preferences.model and all(row.source != preferences.model for row in found):
        here.add_row(preferences.model, "", "chosen")
    for source, done in paused().items():
        here.add_row(source, done.stage, "unfinished: download resumes it")
    offers = Table("Recommended", "Download", "Free memory now", "", box=None, pad_edge=False)
    for offer in OFFERS:
        size = "done" if any(row.source == offer.source for row in found) else f"about {gigabytes(offer.download)}"
        offers.add_row(offer.source, size, _FITS[fit[offer.source]], offer.about if offer.form == "Q4_K_M" else "")
    out = Console(markup=False, emoji=False, highlight=False, width=1000)  # so that no name is cut short
    out.print(here, "", offers, *(f"Folder: {folder}" for folder in preferences.folders), sep="\n")


@models.command()
@with_flags
def search(
    model: ModelSettings, words: Annotated[str, typer.Argument(help="A part of a name, or owner/name.")]
) -> None:
    """Search the hub. For owner/name, show how it would run, and each form's size and fit."""
    from core.model_store import search as hub

    out = Console(markup=False, emoji=False, highlight=False, width=1000)
    if "/" in words:
        listing = hub.listing_of(words, model)
        out.print(listing.reason or "It runs on Mull's kernels.")
        rows = [(form.source, gigabytes(form.download), _FITS[form.fit]) for form in listing.forms]
    else:
        rows = [(found.repository, f"{found.downloads:,}", "downloads") for found in hub.search(words)]
    table = Table(box=None, pad_edge=False, show_header=False)
    for row in rows:
        table.add_row(*row)
    out.print(table if rows or "/" in words else "The hub has no chat model of that name.")


@models.command()
@with_flags
def download(model: ModelSettings, name: Name) -> None:
    """Fetch a model from the hub. Ctrl-C cancels, and the same command resumes."""
    from core.model_store.disk import resolved
    from core.model_store.downloads import fetch

    with progress_bar() as report:
        fetched = fetch(resolved(name), model, report, lambda reason: console.print(reason, style="yellow"))
    console.print(f"{fetched} is on this machine.")


@models.command()
@with_flags
def use(model: ModelSettings, name: Name) -> None:
    """Check that a model loads, and start with it from now on."""
    from core.model_store.disk import resolved

    with contextlib.closing(ModelManager(model)) as manager:
        load(manager, resolved(name), remember=True)
        console.print(
            f"Mull will start with {manager.engine.info.name}. One that is running switches in its Models tab."
        )


@models.command()
@with_flags
def delete(name: Name, yes: Annotated[bool, typer.Option("--yes", help="Do not ask first.")] = False) -> None:
    """Delete a model that Mull downloaded, after showing what that frees."""
    from core.model_store.disk import listed_as, resolved
    from core.model_store.downloads import delete_paused, deletion_of, paused

    if (source := resolved(name)) in paused():
        if yes or typer.confirm(f"Delete what has been downloaded of {source}?", abort=True):
            delete_paused(source)
            console.print(f"The unfinished download of {source} is deleted.")
        return
    deletion = deletion_of(listed_as(source))
    freed = gigabytes(deletion.freed)
    if yes or typer.confirm(f"Delete {deletion.model.name}, and free {freed}?", abort=True):
        deletion.carry_out()
        console.print(f"{deletion.model.name} is deleted, which freed {freed}.")


@models.command()
@with_flags
def add(folder: Place) -> None:
    """List a folder's models from now on."""
    from core.model_store.disk import add_folder

    add_folder(folder)


@models.command()
@with_flags
def remove(folder: Place) -> None:
    """Stop listing a folder's models. No file is deleted."""
    from core.model_store.disk import remove_folder

    remove_folder(folder)
