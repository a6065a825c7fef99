"""Small files in `MULL_HOME`, which several processes may change, and which may be damaged."""

import json
import time
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Generic, TypeVar

from filelock import FileLock
from pydantic import BaseModel

from core.request.errors import MullError
from core.system.logs import log
from core.system.paths import home, replacing

# A damaged file in `MULL_HOME` is set aside whole, so that saving goes on and nothing is destroyed.

_MARK = ".damaged-"


def aside_path(path: Path) -> Path:
    """Returns a free name beside a damaged file or folder, and logs that it goes there."""
    aside = path.with_name(f"{path.name}{_MARK}{time.strftime('%Y-%m-%d')}-{uuid.uuid4().hex[:6]}")
    log.warning("%s That folder is %s", _notice(aside), aside.parent)
    return aside


def damage_notices() -> list[str]:
    return [_notice(aside) for aside in sorted(home().glob(f"*{_MARK}*"))]


def _notice(aside: Path) -> str:
    name = aside.name.partition(_MARK)[0]
    if name == "chats":
        what = "The database of chats"
        outcome = "The chats that could be read were carried over."
    else:
        what = name
        outcome = "Settings and named prompts start afresh."
    return (
        f"{what} was empty or damaged. {outcome} The damaged copy is {aside.name} in Mull's folder (MULL_HOME):"
        " move or delete it to end this notice."
    )


T = TypeVar("T", bound=BaseModel)


@dataclass(frozen=True)
class JsonFile(Generic[T]):
    name: str
    kind: type[T]
    loss: str  # what follows if it cannot be read
    replaceable: bool = False  # if it is damaged, it is set aside, and a new one is begun

    def read(self) -> T:
        path = home() / self.name
        try:
            try:
                return self.kind.model_validate(json.loads(path.read_bytes()))
            except ValueError:
                if not self.replaceable:
                    raise
                path.rename(aside_path(path))
                return self.kind()
        except FileNotFoundError:
            return self.kind()
        except (OSError, ValueError) as error:
            raise MullError(f"{self.name} in MULL_HOME cannot be read, so {self.loss}: mend or delete it.") from error

    @contextmanager
    def changing(self) -> Iterator[T]:
        """Two processes lose none of each other's changes."""
        path = home() / self.name
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            with FileLock(path.with_suffix(".lock")), replacing(path) as partial:
                yield (contents := self.read())
                partial.touch(mode=0o600)
                partial.write_text(contents.model_dump_json(indent=1), encoding="utf-8")
        except OSError as error:
            raise MullError(f"{self.name} cannot be saved ({error.strerror}): check the disk's free space.") from error
