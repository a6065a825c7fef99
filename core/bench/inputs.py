"""The files that a run is about: all those in a folder, or those that cases name as people write paths."""

import hashlib
import mimetypes
import os
import re
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path, PurePosixPath
from urllib.parse import unquote

from core.bench.records import Case, RunPlan
from core.chats.records import SavedReply, Text
from core.conversation.exchange import Exchange
from core.media.notation import split_choices
from core.media.subtitles import SUFFIXES
from core.request.errors import MediaError, RequestError
from core.request.request import Attachment

MAX_FILES = 200_000
_LITTER = re.compile(r"\..*|~\$.*|thumbs\.db|desktop\.ini|__macosx|@eadir|.*\.run\.json|.*\.jsonl\.old", re.IGNORECASE)


@dataclass(frozen=True, slots=True)
class Task:
    id: str
    file: str  # as it is shown
    case: Case
    path: str | None = None  # inside the folder, if the file was found there and not named


def printable(path: str) -> str:
    """A file's name need not be text in any encoding."""
    return os.fsencode(path).decode(errors="backslashreplace")


def files_in(folder: Path) -> list[str]:
    """Relative paths, in the order that a file manager shows. Hidden files and systems' litter are left out."""
    found = list[str]()
    seen = set()
    for place, below, names in os.walk(folder, followlinks=True):
        again = (real := os.path.realpath(place)) in seen
        below[:] = [] if again else sorted(name for name in below if not _LITTER.fullmatch(name))
        seen.add(real)
        inside = Path(place).relative_to(folder)
        found += [(inside / name).as_posix() for name in names if not again and not _LITTER.fullmatch(name)]
        if len(found) > MAX_FILES:
            raise RequestError(f"{folder} holds over {MAX_FILES:,} files: name a folder inside it.")
    return sorted(found, key=_natural)


def _natural(path: str) -> tuple[str, str]:
    return re.sub(r"\d+", lambda run: run[0].zfill(20), path.casefold()), path


def _without_captions(paths: list[str]) -> Iterator[str]:
    captioned = {name for path in paths if not path.endswith(".txt") for name in (path, path.rpartition(".")[0])}
    return (path for path in paths if not (path.endswith(".txt") and path.removesuffix(".txt") in captioned))


def _subtitles_of(path: Path) -> list[Path]:
    """In a batch, `talk.srt` goes with `talk.mp4`, and has no row of its own."""
    if not (mimetypes.guess_type(path.name)[0] or "").startswith(("video/", "audio/")):
        return []
    return [beside for suffix in SUFFIXES if (beside := path.with_suffix(suffix)).is_file()]


def _folded(path: str) -> tuple[str, ...]:
    return PurePosixPath(unicodedata.normalize("NFC", path.replace("\\", "/")).casefold()).parts


class Inputs:
    def __init__(self, folder: Path, *, confined: bool = False) -> None:
        """If `confined`, no name leads out of the folder."""
        self.folder = folder
        self._confined = confined

    @classmethod
    def of(cls, plan: RunPlan, *, confined: bool = False) -> "Inputs":
        return cls(Path(plan.folder), confined=confined)

    def tasks(self, plan: RunPlan) -> list[Task]:
        if plan.kind == "batch":
            outputs = {
                Path(path).relative_to(self.folder).as_posix()
                for path in plan.outputs
                if Path(path).is_relative_to(self.folder)
            }
            paths = list(_without_captions([path for path in files_in(self.folder) if path not in outputs]))
            subtitles = {beside for path in paths for beside in _subtitles_of(self.folder / path)}
            paths = [path for path in paths if self.folder / path not in subtitles]
            return [Task(_id(printable(path)), printable(path), plan.cases[0], path) for path in paths]
        repeats = Counter[str]()
        tasks = []
        for case in plan.cases:
            repeats[name := f"{case.file}\n{case.question}"] += 1
            tasks.append(Task(_id(f"{name}\n{repeats[name]}"), case.file, case))
        return tasks

    def tasks_of_rows(self, plan: RunPlan, files: Mapping[str, str], *, with_new: bool) -> list[Task]:
        """List a batch's tasks from the `files` of its rows, by task id, whatever has become of the folder."""
        present = {task.id: task for task in self.tasks(plan)}
        tasks = {id_: present.get(id_) or Task(id_, file, plan.cases[0], file) for id_, file in files.items()}
        return sorted((present | tasks if with_new else tasks).values(), key=lambda task: _natural(task.path or ""))

    def history(self, task: Task) -> list[Exchange]:
        """Returns a task's earlier turns. The model is shown them all, or the case fails."""
        return [
            Exchange(turn.question, self.named(turn.file), SavedReply(parts=(Text(text=turn.answer),)))
            for turn in task.case.earlier_turns
        ]

    def question(self, task: Task, text: str) -> Exchange:
        return Exchange(text, self._with_question(task))

    def attachments(self, task: Task) -> list[Attachment]:
        """Find the files of all its turns, in their order."""
        earlier = [attachment for turn in task.case.earlier_turns for attachment in self.named(turn.file)]
        return earlier + self._with_question(task)

    def _with_question(self, task: Task) -> list[Attachment]:
        if task.path is None:
            return self.named(task.case.file)
        if not (self.folder / task.path).is_file():  # opening a pipe would wait for ever
            raise MediaError(f"{task.file} is gone, or is not an ordinary file: check it.")
        path = self.folder / task.path
        subtitles = [Attachment(beside, printable(beside.name)) for beside in _subtitles_of(path)]
        return [Attachment(path, task.file.rpartition("/")[2]), *subtitles[:1]]

    def named(self, file: str) -> list[Attachment]:
        attachments = []
        for name in [file] if self._as_written(file) else filter(None, map(str.strip, file.split("|"))):
            plain_name, choices = (name, {}) if self._as_written(name) else split_choices(name)
            path = self._find(plain_name)
            attachments.append(Attachment(path, printable(path.name), **choices))
        return attachments

    def _as_written(self, name: str) -> Path | None:
        if "\0" in name:
            return None
        path = self.folder / os.path.expanduser(name)  # noqa: PTH111 (Path raises on an unknown user)
        if not os.path.isfile(path):  # noqa: PTH113 (Path raises on long text)
            return None
        return path if not self._confined or path.resolve().is_relative_to(self.folder.resolve()) else None

    def _find(self, name: str) -> Path:
        """A path from another machine means the file here whose own path ends most like it."""
        name = name.strip('"')
        name = unquote(name.removeprefix("file://")) if name.startswith("file://") else name
        if path := self._as_written(name) or self._as_written(name.replace("\\", "/")):
            return path
        parts = _folded(name)
        likeness = {
            path: len(os.path.commonprefix([parts[::-1], _folded(path)[::-1]]))  # noqa: RUF071 (of parts, not letters)
            for path in self._by_name.get(parts[-1] if parts else "", ())
        }
        best = [path for path, shared in likeness.items() if shared == max(likeness.values())]
        best = [path for path in best if likeness[path] == len(_folded(path))] or best
        if len(best) > 1:
            raise MediaError(f"{name} could be {printable(best[0])} or {printable(best[1])}: write which.")
        if not best:
            raise MediaError(f"There is no file {name} with the cases: add it, or mend its name.")
        return self.folder / best[0]

    @cached_property
    def _by_name(self) -> dict[str, list[str]]:
        paths = defaultdict(list)
        for path in files_in(self.folder):
            paths[_folded(path)[-1]].append(path)
        return paths


def digests(attachments: list[Attachment]) -> str:
    return " ".join(attachment.digest for attachment in attachments)


def _id(text: str) -> str:
    return hashlib.sha256(text.encode(errors="replace")).hexdigest()[:16]
