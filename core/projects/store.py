"""What a user has said of a project, and the files that they have put into it. Its index can always be made again."""

import json
import os
import re
import shutil
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Literal

from filelock import FileLock
from pydantic import BaseModel

from core.request.errors import MullError, RequestError
from core.system.logs import log
from core.system.paths import home, replacing, tag_of

MAX_NAME = 100
MAX_INSTRUCTIONS = 20_000
RECORD, DELETED = "project.json", "deleted"


class Project(BaseModel):
    format: Literal[1] = 1
    id: str
    owner: str
    name: str
    instructions: str = ""
    folders: list[str] = []  # whole paths, with links resolved
    mounts: list[str] = []  # those of them on which a drive is mounted, and which are empty without it

    @property
    def home(self) -> Path:
        return folder_of(self.owner) / self.id

    @property
    def uploads(self) -> Path:
        return self.home / "files"

    @property
    def exists(self) -> bool:
        return (self.home / RECORD).exists()

    @property
    def lock(self) -> FileLock:
        """Held by whoever indexes it, in any process."""
        return FileLock(home() / "locks" / f"project-{self.id}")


def folder_of(owner: str) -> Path:
    return home() / "projects" / tag_of(owner)


def projects_of(owner: str | None) -> list[Project]:
    """With None, everyone's."""
    found = []
    for path in (home() / "projects").glob(f"{'*' if owner is None else tag_of(owner)}/*/{RECORD}"):
        try:
            found.append(Project.model_validate(json.loads(path.read_bytes())))
        except FileNotFoundError:  # it has just been deleted
            pass
        except (OSError, ValueError):
            log.warning(f"{path} is damaged or from a newer Mull, so its project is left out: mend or delete it.")
    return sorted(found, key=lambda project: project.name.casefold())


def as_stored(project: Project) -> Project:
    if not (stored := next((own for own in projects_of(project.owner) if own.id == project.id), None)):
        raise RequestError("That project has been deleted.")
    return stored


def is_named(project: Project, name: str) -> bool:
    return name == project.id or _tidy(name).casefold() == project.name.casefold()


def _tidy(name: str) -> str:
    return " ".join(_whole(name).split())


def _whole(text: str) -> str:
    """A browser can send half of a character."""
    return text.encode(errors="replace").decode()


def new_project(owner: str, name: str) -> Project:
    return Project(id=uuid.uuid4().hex, owner=owner, name=name)


def _records_lock() -> FileLock:
    (home() / "projects").mkdir(mode=0o700, parents=True, exist_ok=True)
    return FileLock(home() / "projects" / "lock")


@contextmanager
def changing(project: Project, *, is_new: bool = False) -> Iterator[Project]:
    """Gives it as it is stored now. Two processes lose none of each other's changes."""
    try:
        with _records_lock():
            others = [other for other in projects_of(project.owner) if other.id != project.id]
            yield (stored := project if is_new else as_stored(project))
            stored.name, stored.instructions = _tidy(stored.name), _whole(stored.instructions)
            if not 0 < len(stored.name) <= MAX_NAME:
                raise RequestError(f"A project needs a name, of up to {MAX_NAME} characters.")
            if any(is_named(other, stored.name) for other in others):
                raise RequestError(f"There is a project named {stored.name} already: choose another name.")
            if len(stored.instructions) > MAX_INSTRUCTIONS:
                raise RequestError(f"Instructions take up to {MAX_INSTRUCTIONS:,} characters: put the rest in a file.")
            stored.mounts = [own for own in stored.folders if own in stored.mounts or os.path.ismount(own)]
            stored.uploads.mkdir(parents=True, exist_ok=True)
            with replacing(stored.home / RECORD) as partial:
                partial.write_text(json.dumps(stored.model_dump(), indent=1))
    except OSError as error:
        raise MullError(f"The project cannot be saved ({error.strerror}): check the disk's free space.") from error


def typed_path(typed: str) -> Path:
    """A file manager's Copy as path puts it in quotes."""
    try:
        path = Path(re.sub(r"""^(["'])(.*)\1$""", r"\2", typed.strip())).expanduser()
        if not path.is_absolute():
            raise RequestError(f"“{typed}” is not a whole path: write one such as ~/Documents.")
        path = path.resolve(strict=True)
    except (OSError, ValueError, RuntimeError) as error:
        raise RequestError(f"There is no folder {typed}: check the path.") from error
    if path.is_relative_to(home().resolve()):
        raise RequestError(f"{typed} is Mull's own folder: name another.")
    return path


def erase(project: Project) -> None:
    """If this is cut off, `finish_erasing` goes on with it."""
    with _records_lock(), suppress(FileNotFoundError):
        (project.home / RECORD).rename(project.home / DELETED)
    with project.lock:  # an indexer sees that the record is gone, and lets go
        finish_erasing()


def finish_erasing() -> None:
    for marker in (home() / "projects").glob(f"*/*/{DELETED}"):
        with suppress(OSError):  # on Windows, while another Mull reads it
            for path in set(marker.parent.iterdir()) - {marker}:
                shutil.rmtree(path) if path.is_dir() else path.unlink()
            shutil.rmtree(marker.parent)
