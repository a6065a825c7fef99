"""What Mull remembers besides chats, in `MULL_HOME/preferences.json`. A new field needs a default."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from filelock import FileLock
from pydantic import BaseModel, ValidationError

from core.errors import MullError
from core.paths import home

log = logging.getLogger("mull")


class Person(BaseModel, extra="allow"):
    settings: dict[str, str | int | float | None] = {}  # those of the page that were changed
    prompts: dict[str, str] = {}  # system prompts by name


class Preferences(BaseModel, extra="allow", protected_namespaces=()):
    model: str | None = None
    folders: list[str] = []  # where the user keeps models
    people: dict[str, Person] = {}  # by owner


def _path() -> Path:
    return home() / "preferences.json"


def _read() -> Preferences:
    try:
        return Preferences.model_validate_json(_path().read_bytes())
    except FileNotFoundError:
        return Preferences()
    except (OSError, ValidationError) as error:
        raise MullError(f"{_path()} cannot be read, so nothing is remembered: mend or delete it.") from error


def read_preferences() -> Preferences:
    try:
        return _read()
    except MullError as error:
        log.warning(error)
        return Preferences()


@contextmanager
def changing_preferences() -> Iterator[Preferences]:
    """The file is whole whenever the process dies, and two processes lose none of each other's changes."""
    path = _path()
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(path.with_suffix(".lock")):
            yield (preferences := _read())
            path.with_suffix(".part").write_text(preferences.model_dump_json(indent=1), encoding="utf-8")
            path.with_suffix(".part").replace(path)
    except OSError as error:
        raise MullError(f"{path} cannot be saved ({error.strerror}): check the disk's free space.") from error
