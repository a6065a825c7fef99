"""`mull space` and `mull users`."""

import sys
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Annotated

import typer

from core.request.errors import RequestError
from core.sharing.accounts import RESTORABLE_DAYS, folded, read_accounts, remove_user, set_password
from core.system.settings import ModelSettings, PublicSettings
from ui.access import cleanup
from ui.cli.flags import with_flags
from ui.cli.terminal import console

sharing = typer.Typer()
sharing.add_typer(users := typer.Typer(), name="users")
Name = Annotated[str, typer.Argument(help="The name to sign in with.")]


@sharing.command()
@with_flags
def space(
    model: ModelSettings,
    caps: PublicSettings,
    name: Annotated[str, typer.Argument(metavar="OWNER/NAME", help="The Space, which is made if need be.")],
    dry_run: Annotated[bool, typer.Option("--dry-run", help="List what would be sent, and send nothing.")] = False,
    stage: Annotated[Path | None, typer.Option(help="Keep the Space's files in this new folder.")] = None,
    hardware: Annotated[str | None, typer.Option(help="zero-a10g is ZeroGPU. The others need a paid plan.")] = None,
    private: Annotated[bool, typer.Option("--private", help="Only you and your organisation see it.")] = False,
) -> None:
    """Publish Mull as a Hugging Face Space, with the settings given here."""
    from core.sharing import space as spaces

    spaces.check_space(name, hardware)
    settings = spaces.variables(model, caps)
    with TemporaryDirectory() as temporary:
        files = spaces.stage(folder := stage or Path(temporary), settings)
        if dry_run:
            print(*(file.relative_to(folder).as_posix() for file in files), sep="\n")
        size = sum(file.stat().st_size for file in files) / 10**6
        said = " ".join(f"{variable}={value}" for variable, value in settings.items()) or "the default settings"
        console.print(f"{name} gets {len(files)} files, {size:.0f} MB, and {said}.")
        if model.remote_key:
            console.print(
                "--remote-key is not sent: add it to the Space as the secret MULL_REMOTE_KEY.", style="yellow"
            )
        if dry_run:
            console.print("This was a dry run, so nothing was sent.")
        else:
            print(spaces.publish(name, folder, hardware=hardware, private=private))


@users.callback(invoke_without_command=True)
@with_flags
def listed() -> None:
    """List the people who may sign in with --sign-in. A change holds at once, with no restart."""
    if not (names := sorted(read_accounts().users)):
        console.print("There are no users yet: add one with `mull users add NAME`.")
    for name in names:
        print(name)


@users.command()
@with_flags
def add(
    name: Name,
    restore: Annotated[bool, typer.Option("--restore", help="Give back what a removed user of this name had.")] = False,
) -> None:
    """Add a user, or give one a new password. It is asked for, or else read from standard input."""
    if restore and folded(name) not in read_accounts().users and not cleanup.accounts_named(name):
        raise RequestError(
            f"No removed user {name} has anything here. It is erased {RESTORABLE_DAYS} days after their removal: "
            "check the name, or leave --restore out."
        )
    if sys.stdin.isatty():
        password = typer.prompt("Password", hide_input=True, confirmation_prompt=True, err=True)
    else:
        password = sys.stdin.readline().rstrip("\r\n")
    new = set_password(name, password, restore=restore)
    console.print(f"{name} can now sign in." if new else f"{name} has a new password, and is signed out everywhere.")


@users.command()
@with_flags
def remove(
    name: Name,
    erase: Annotated[bool, typer.Option("--erase", help="Erase all that they had now, and for good.")] = False,
) -> None:
    """Take a user's sign-in away. Their chats, files, drafts, projects and runs are erased after 30 days."""
    if not erase or folded(name) in read_accounts().users or not cleanup.accounts_named(name):
        remove_user(name)
    if erase:
        for account_id in cleanup.accounts_named(name):
            cleanup.erase(account_id)
        console.print(f"{name} can no longer sign in, and all that they had is erased.")
    else:
        console.print(
            f"{name} can no longer sign in. All that they had is erased in {RESTORABLE_DAYS} days; "
            f"until then, `mull users add {name} --restore` gives it back."
        )
