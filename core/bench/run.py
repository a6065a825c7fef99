"""Carry out a plan: each variant in turn, its cases through the engine's batch, and nothing twice."""

import hashlib
import threading
import time
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

import core
from core.bench.inputs import Inputs, Task, digests
from core.bench.plans import Asker
from core.bench.records import Journal, Row, RunPlan, RunRecord, Slot, Used, record_path
from core.bench.rows import about_calls, about_files, about_reply, returns_for, why_it_fails
from core.bench.service import BenchService, bench_service_of
from core.bench.templates import preview_html
from core.bench.variant import Variant
from core.conversation.loop import ToolLoop
from core.engine.base import Engine
from core.engine.manager import ModelManager
from core.engine.pool import Lease
from core.request.errors import (
    LoadError,
    MediaError,
    MullError,
    RequestError,
    ServerFailedError,
    SettingError,
    UnavailableError,
)
from core.request.events import Progress
from core.request.request import Attachment
from core.system.logs import log
from core.system.paths import home, replacing
from core.system.settings import ModelSettings

LOOK_SECONDS = 0.1
LOADING = {"mmproj", "device", "dtype", "pack", "context", "template"}
LISTENING = {"speech_model", "speech_language", "no_listening"}


@dataclass(frozen=True)
class Pending:
    task: Task
    row: Row  # as far as it is known
    files: dict[str, Any]
    loop: ToolLoop


class _RunStopped(BaseException):
    """Ends the wait for a transcript or an MCP server, when the run is stopped."""


class BenchRun:
    def __init__(
        self,
        plan: RunPlan,
        rows: Path,
        bench_service: BenchService | None = None,
        *,
        confined: bool = False,
        cap: int | None = None,
    ) -> None:
        """A `confined` run is a shared server's: it reads only its folder, and shows no path.

        `cap` is the most tokens that the server writes in a reply.
        Its corrections are those of the `bench_service`, which by default is that of this machine's user.
        """
        self.plan = plan
        self.corrections = (bench_service or bench_service_of("")).corrections
        self.preview_path = rows.with_name(f"{rows.stem}.preview.html")  # what an Inspect run's model was given
        self.inputs = Inputs.of(plan, confined=confined)
        self._confined = confined
        self._cap = cap
        with _explained(rows):
            self.journal = Journal(rows)
            self.tasks = self.inputs.tasks(plan)
        self.record = RunRecord(mull=core.VERSION, started=time.time(), plan=plan, total=len(self.slots))
        self.donor: Journal | None = None
        """Another run's rows. Those that this run would only write again are copied from there."""
        self.pending: dict[Slot, Pending] = {}
        self.kept = self.set_aside = 0  # rows of an earlier attempt that still held, and that did not
        self.running = False
        self._stop = threading.Event()
        self._stage: Progress | None = None
        self._recent = deque[float](maxlen=50)  # seconds for each row
        self._latest = 0.0  # when the last row came

    @classmethod
    def read(cls, rows: Path, bench_service: BenchService | None = None, *, confined: bool = False) -> "BenchRun":
        record = RunRecord.read(record_path(rows))
        run = cls(record.plan, rows, bench_service, confined=confined)
        if record.plan.kind == "batch":
            files = {case: entry.file for (_, case), entry in run.journal.entries.items()}
            run.tasks = run.inputs.tasks_of_rows(record.plan, files, with_new=record.done < record.total)
        done = sum(slot in run.journal.entries for slot in run.slots)
        run.record = record.model_copy(update={"done": done, "total": max(record.total, len(run.slots))})
        return run

    @property
    def shown_record(self) -> RunRecord:
        """The record as pages, reports and exports give it."""
        return self.record.without_paths() if self._confined else self.record

    def files_as_run(self, task: Task) -> list[Attachment] | None:
        """Find a task's files. Gives None if they are gone, or are no longer those that its rows are about."""
        slots = [(variant, task.id) for variant in range(len(self.plan.variants))]
        asked = {entry.sha256 for slot in slots if (entry := self.journal.entries.get(slot)) and entry.sha256}
        try:
            attachments = self.inputs.attachments(task)
            return attachments if asked <= {digests(attachments)} else None
        except MediaError:
            return None

    @property
    def lost_folder(self) -> str:
        """Say so if the folder with the run's files is no longer there."""
        if not self.plan.has_files or self.inputs.folder.is_dir():
            return ""
        return f"The folder {self.shown_record.plan.folder} is gone: if it was moved or renamed, put it back."

    @property
    def slots(self) -> list[Slot]:
        return [(variant, task.id) for variant in range(len(self.plan.variants)) for task in self.tasks]

    @property
    def whole(self) -> bool:
        return self.record.done == self.record.total

    @property
    def progress(self) -> Progress:
        done = self.record.done
        total = self.record.total
        recent = list(self._recent)
        left = (total - done) * sum(recent) / len(recent) if len(recent) > 2 and self.running and done < total else None
        stage = f"{done:,} of {total:,}"
        if left:
            stage += f" · about {_duration(left)} left"
        elif len(self.pending) > 1:  # they take turns, so the first rows come late and together
            stage += f" · reading {len(self.pending)} at once"
        return self._stage or Progress(stage, done / max(total, 1))

    def start(self, asker: Asker) -> threading.Thread:
        if self.lost_folder:
            raise RequestError(self.lost_folder)
        if not self.tasks:
            raise RequestError(f"There are no files in {self.plan.name}: add some, or name another folder.")
        name = hashlib.sha256(bytes(self.journal.path.resolve())).hexdigest()
        with _explained(self.journal.path):
            (home() / "locks").mkdir(parents=True, exist_ok=True)
            try:
                (lock := FileLock(home() / "locks" / name, thread_local=False)).acquire(blocking=False)
            except Timeout as error:
                raise RequestError(f"Another Mull is writing {self.journal.path}: wait for it, or stop it.") from error
            self._save()

        def work() -> None:
            try:
                self._carry_out(asker)
            finally:
                lock.release()
                self.running = False

        self.running = True
        (thread := threading.Thread(target=work, name="bench", daemon=True)).start()
        return thread

    def stop(self) -> None:
        self._stop.set()

    def _carry_out(self, asker: Asker) -> None:
        manager = asker.manager
        while (loading := manager.status.progress) and manager.loads and not self._stop.wait(LOOK_SECONDS):
            self._stage = Progress("Waiting for the model to load", loading.fraction)
        self._stage = None
        try:
            with _explained(self.journal.path):
                try:
                    self._ask_all(asker, manager.status.source)
                finally:
                    for pending in self.pending.values():
                        pending.loop.stop()
                    self.pending = {}
                    self.journal.rewrite(self.slots)
        except Exception as error:
            if not isinstance(error, MullError):
                log.error("A run failed", exc_info=error)
            self.record.problem = str(error) if isinstance(error, MullError) else "The run failed: see Mull's log."
        self._stage = None
        try:
            self._save()
        except OSError as error:
            log.warning(f"The record of a run cannot be saved ({error.strerror}).")

    def _ask_all(self, asker: Asker, current: str) -> None:
        manager = asker.manager
        wanted = set(self.slots)
        self.set_aside += self.journal.set_aside(lambda slot, _: slot not in wanted)
        sources = [variant.model or current for variant in self.plan.to_run]
        for number in sorted(range(len(sources)), key=lambda at: (sources[at] != current, sources.index(sources[at]))):
            if self._stop.is_set():
                return
            try:
                lease = self._lease(manager, sources[number])
            except LoadError as error:
                if len(set(sources)) == 1:
                    raise
                for task in self.tasks:  # the other models' columns are still worth having
                    self._add(self._row(number, task, "", ""), error=str(error))
                continue
            with lease as engine:
                self._ask_with(engine, lease.source, number, asker)

    def _ask_with(self, engine: Engine, source: str, number: int, asker: Asker) -> None:
        asked = self.plan.to_run[number]
        variant = asked.complete(engine.info, source, media=self.plan.has_files, cap=self._cap)
        self.record.used[number] = Used(
            name=engine.info.name,
            files=list(engine.info.files),
            loading=_loading_flags(asker.manager.settings_for(source)),
            template_sha256=_hashed(engine.info.template),
            settings=variant,
        )
        self._save()
        self._ask(engine, number, variant, asker)
        if self.plan.kind == "inspect" and not any(entry.failed for entry in self.journal.entries.values()):
            self._keep_preview(asker, engine, source)

    def _keep_preview(self, asker: Asker, engine: Engine, source: str) -> None:
        if self.journal.entries:
            preview = asker.preview(self.plan, source, confined=self._confined)
            self.preview_path.write_text(preview_html(preview, engine.info.name), "utf-8")

    def _lease(self, manager: ModelManager, source: str) -> Lease:
        """Another model is loaded beside the default one, if both fit."""
        try:
            if not manager.status.model:
                manager.load(self._loading, source or None)
                if manager.status.error:
                    raise LoadError(manager.status.error)
            return manager.lease(source, self._loading, fetch=True)
        finally:
            self._stage = None

    def _loading(self, progress: Progress) -> None:
        self._stage = progress

    def _ask(self, engine: Engine, number: int, variant: Variant, asker: Asker) -> None:
        used = self.record.used[number].model_dump_json(exclude={"name": True, "settings": {"model"}})
        keys = {task.id: _hashed(used + task.case.model_dump_json())[:16] for task in self.tasks}
        self.set_aside += self.journal.set_aside(lambda slot, entry: slot[0] == number and entry.key != keys[slot[1]])
        self._take_over(number, keys)
        self._latest = time.perf_counter()
        for task in self.tasks:
            self._collect(engine, variant, room=engine.info.places - 1)
            if self._stop.is_set():
                return
            self._begin(engine, task, self._row(number, task, engine.info.name, keys[task.id]), variant, asker)
        self._collect(engine, variant, room=0)

    def _take_over(self, number: int, keys: dict[str, str]) -> None:
        """Copy the donor's rows that came from this very variant and case. `_begin` then checks their files."""
        if not self.donor or not self.donor.path.exists():  # its run may have been deleted while a model loaded
            return
        slots = {
            case: (variant, case)
            for (variant, case), entry in self.donor.entries.items()
            if entry.key == keys.get(case) and not entry.failed
        }
        self.journal.add(row.model_copy(update={"variant": number}) for row in self.donor.rows(slots.values()))

    def _row(self, number: int, task: Task, model: str, key: str) -> Row:
        case = task.case
        return Row(
            file=task.file,
            question=self.plan.variants[number].asking(case.question),
            expected=case.expected or None,
            check=case.check,
            passed=False if case.check else None,
            model=model,
            variant=number,
            case=task.id,
            key=key,
        )

    def _begin(self, engine: Engine, task: Task, row: Row, variant: Variant, asker: Asker) -> None:
        try:
            attachments = self.inputs.attachments(task)
            row.sha256 = digests(attachments)
            old = self.journal.entries.get((row.variant, row.case))
            if old and old.sha256 == row.sha256 and not old.failed:
                self.kept = self.kept + 1
                self.record.done = self.record.done + 1
                return
            returns = returns_for(self.plan.kind, task.case)
            files = about_files(attachments)
            turn = asker.turn(self.inputs, task, variant, returns=returns, party=str(self.journal.path))
            loop = turn.made_ready(self._waiting).start(engine, self._waiting).begin()
            self.pending[row.variant, row.case] = Pending(task, row, files, loop)
        except _RunStopped:
            return
        except (SettingError, UnavailableError):  # no other row would fare better
            raise
        except (MullError, MemoryError) as error:
            self._add(row, error=str(error) or f"Memory ran out on {task.file}: scale it down.")
        finally:
            self._stage = None

    def _waiting(self, progress: Progress) -> None:
        if self._stop.is_set():
            raise _RunStopped
        self._stage = progress

    def _collect(self, engine: Engine, variant: Variant, room: int) -> None:
        """Write down what has ended, until no more than `room` are under way."""
        while True:
            for slot, pending in [item for item in self.pending.items() if item[1].loop.done]:
                self._finish(pending, engine, variant)
                del self.pending[slot]
            if len(self.pending) <= room or self._stop.wait(0.01):
                return

    def _finish(self, pending: Pending, engine: Engine, variant: Variant) -> None:
        try:
            reply = pending.loop.result()
        except ServerFailedError as error:
            engine.check()  # which ends the run if the server itself is in trouble
            return self._add(pending.row, error=f"On {pending.task.file}: {error}")
        except (SettingError, UnavailableError):
            raise
        except MullError as error:
            return self._add(pending.row, error=str(error))
        if reply.finished.reason == "cancelled":
            raise UnavailableError("The model was put away in mid-run: run it again to go on.")
        bound = variant.json_schema is not None or bool(pending.task.case.columns)
        fields = about_reply(reply, pending.task.case, pending.files, engine, bound=bound)
        fields["notes"] += about_calls(pending.loop.reply)
        fields["notes"] = list(filter(self.plan.variants[pending.row.variant].concerns, fields["notes"]))
        if pending.task.case.check and not fields["error"]:
            why = why_it_fails(pending.task.case, pending.row.model_copy(update=fields))
            fields |= {"passed": why is None, "why": why}
        return self._add(pending.row, **fields)

    def _add(self, row: Row, **fields: Any) -> None:
        now = time.perf_counter()
        self._recent.append(now - (self._latest or now))
        self.journal.add([row.model_copy(update={**fields, "seconds": round(self._recent[-1], 4)})])
        self.record.done = self.record.done + 1
        self._latest = now

    def _save(self) -> None:
        with replacing(record_path(self.journal.path)) as unfinished:
            unfinished.write_text(self.record.model_dump_json(indent=1), "utf-8")


@contextmanager
def _explained(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise MullError(
            f"{path} cannot be written ({error.strerror}): check the folder and the disk, and run it again to go on."
        ) from error


def _loading_flags(settings: ModelSettings) -> dict[str, Any]:
    """Those for speech are left out unless they were changed, so that the rows of an older run keep their keys."""
    speech = settings.model_dump(mode="json", include=LISTENING, exclude_defaults=True)
    return settings.model_dump(mode="json", include=LOADING) | speech


def _hashed(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()


def _duration(seconds: float) -> str:
    if seconds < 90:
        return f"{max(round(seconds), 1)} s"
    return f"{seconds / 60:.0f} min" if seconds < 5400 else f"{seconds / 3600:.1f} h"
