"""A small JSON file in `MULL_HOME`, which several processes may change."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Generic, TypeVar

from filelock import FileLock
from pydantic import BaseModel

from core.request.errors import MullError
from core.system.damage import aside_path
from core.system.paths import home, replacing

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
