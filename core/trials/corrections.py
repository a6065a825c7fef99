"""What a person has changed in a batch's grid. It lies beside the model's rows, which it never alters."""

import hashlib
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Literal

from filelock import FileLock
from pydantic import BaseModel, ValidationError

from core.request.errors import RequestError
from core.system.paths import replacing
from core.trials.extraction.values import Value
from core.trials.records import Row


class Corrected(BaseModel):
    """The corrections for one file, each by its column's name."""

    values: dict[str, Value] = {}
    items: dict[str, dict[int, dict[str, Value]]] = {}
    """By the hash of an answer and then the item's number, since another answer may list other items."""

    def of_items(self, row: Row) -> dict[int, dict[str, Value]]:
        return self.items.setdefault(hashlib.sha256(row.answer.encode()).hexdigest()[:16], {})


class Affixes(BaseModel):
    """What stands before and after each caption, exactly as it was typed."""

    prefix: str = ""
    suffix: str = ""


class Corrections(BaseModel):
    format: Literal[1] = 1
    affixes: Affixes = Affixes()
    files: dict[str, Corrected] = {}

    def of(self, row: Row) -> Corrected:
        """They are tied to the file's path and bytes, so a file that is replaced starts without any."""
        return self.files.setdefault(f"{row.case} {row.sha256}", Corrected())


def corrections_path(rows: Path) -> Path:
    return rows.with_name(f"{rows.stem}.corrections.json")


def read_corrections(rows: Path) -> Corrections:
    path = corrections_path(rows)
    try:
        return Corrections.model_validate_json(path.read_bytes())
    except FileNotFoundError:
        return Corrections()
    except ValidationError as error:
        raise RequestError(f"{path} is damaged, or comes from a newer Mull: mend or move it.") from error


@contextmanager
def changing_corrections(rows: Path) -> Iterator[Corrections]:
    """Two windows lose none of each other's changes."""
    path = corrections_path(rows)
    with FileLock(path.with_name(f".{path.name}.lock")):
        corrections = read_corrections(rows)
        yield corrections
        with replacing(path) as partial:
            partial.write_text(corrections.model_dump_json(indent=1), "utf-8")


def carry_over(old_rows: Path, new_rows: Path) -> None:
    """Gives a new run over the same files the corrections of the run before it."""
    with suppress(FileNotFoundError):
        shutil.copyfile(corrections_path(old_rows), corrections_path(new_rows))
