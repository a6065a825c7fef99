"""The runs that the page starts. They belong to the server, and go on whether or not a page shows them."""

import json
import shutil
import threading
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from cachetools import LRUCache
from pydantic import BaseModel

from core.bench.inputs import Inputs, files_in, printable
from core.bench.plans import Asker, plan_for, repeated
from core.bench.records import Case, Kind, RunPlan, RunRecord, record_path
from core.bench.run import BenchRun
from core.bench.service import BenchService, bench_service_of, expire_bench_services
from core.bench.variant import Variant
from core.engine.manager import ModelManager
from core.model_store.disk import resolved, typed_path
from core.request.errors import RequestError
from core.sharing.policy import Policy
from core.tools.servers import Servers


class Order(BaseModel):
    """A view's form."""

    kind: Kind
    tray: str | None = None
    folder: str = ""
    question: str = ""
    columns: str = ""
    variants: list[dict[str, Any]]
    run: str | None = None  # the one that the view shows


class Bench:
    def __init__(self, manager: ModelManager, folder: Path, policy: Policy, servers: Servers | None = None) -> None:
        self._servers = servers or Servers()
        self.manager = manager
        self.policy = policy
        self.confined = not policy.own_machine
        self._folder = folder
        self._cap = policy.quota.reply_tokens if policy.quota else None
        self._active: dict[str, tuple[str, BenchRun, threading.Thread]] = {}  # each owner's latest
        self._read = LRUCache[tuple[Path, int], BenchRun](4)
        self._lock = threading.RLock()

    def close(self) -> None:
        for _, run, _ in self._active.values():
            run.stop()
        for _, _, thread in self._active.values():
            thread.join(5)

    def service(self, owner: str) -> BenchService:
        return bench_service_of(owner, self._folder, expires=self.policy.idle_seconds is not None)

    def expire(self, before: float) -> None:
        with self._lock:
            self._active = {owner: latest for owner, latest in self._active.items() if self.running(owner)}
            expire_bench_services(self._folder, before)

    def asker(self, owner: str) -> Asker:
        return Asker(self.manager, owner, self._servers)

    def running(self, owner: str) -> str | None:
        name, run, _ = self._active.get(owner, (None, None, None))
        return name if run and run.running else None

    def activity(self, owner: str) -> object:
        """Returns something that differs whenever the owner's latest run may have more to show."""
        if owner not in self._active:
            return None
        name, run, thread = self._active[owner]
        return name, time.monotonic() if run.running else thread.native_id  # a resumed run has a new thread

    def opens(self, owner: str, record: RunRecord) -> bool:
        """A shared server keeps closed the runs that read its folders, or that may tell why a model did not load."""
        if self.policy.own_machine:
            return True
        unloaded = {variant.model for at, variant in enumerate(record.plan.variants) if at not in record.used}
        return bool(self.service(owner).tray_at(record.plan.folder)) and unloaded <= {None, self.manager.status.source}

    def run(self, owner: str, name: str) -> BenchRun:
        rows = self.service(owner).rows(name)
        with self._lock:
            if owner in self._active and self._active[owner][0] == name:
                return self._active[owner][1]
            if (key := (rows, rows.parent.stat().st_mtime_ns)) not in self._read:
                if not self.opens(owner, RunRecord.read(record_path(rows))):
                    raise RequestError("This run names the server's own files: it opens only without --no-sign-in.")
                self._read[key] = BenchRun.read(rows, self.service(owner), confined=self.confined)
            return self._read[key]

    def variant(self, given: dict[str, Any]) -> Variant:
        settings = dict(given)
        if isinstance(schema := settings.get("json_schema"), str):
            try:
                settings["json_schema"] = json.loads(schema)
            except (ValueError, RecursionError) as error:
                raise RequestError(f"The JSON schema is not valid JSON ({error}): mend it, or empty it.") from error
        if settings.get("model"):
            if not self.policy.own_machine:
                raise RequestError("On a shared server nobody can switch models: leave Model empty.")
            settings["model"] = resolved(str(settings["model"]))
        return Variant().changed(settings)

    def plan(self, owner: str, order: Order) -> RunPlan:
        service = self.service(owner)
        variants = [self.variant(given) for given in order.variants]
        if order.kind == "suite":
            suite = service.suite(tray := order.tray or "")
            return plan_for("suite", suite.name, service.tray(tray), suite.checked(), variants, tray)
        if order.kind == "batch":
            folder = self.batch_folder(owner, order)
            name = str(folder) if order.folder.strip() else _name_of_dropped(files_in(folder))
            case = Case(question=order.question, columns=order.columns.strip())
            return plan_for("batch", name, folder, [case], variants)
        files = files_in(folder := service.tray(order.tray or service.new_tray()))
        case = Case(file=" | ".join(files), question=order.question)
        return plan_for(order.kind, (", ".join(files) or order.question)[:100], folder, [case], variants)

    def batch_folder(self, owner: str, order: Order) -> Path:
        """Returns the folder that was typed, or else the tray of dropped files."""
        if not order.folder.strip():
            if not order.tray:
                raise RequestError("There are no files yet: drop some, or a folder.")
            return self.service(owner).tray(order.tray)
        if not self.policy.own_machine:
            raise RequestError("This server reads no folder of its own: drop the files.")
        if not (folder := typed_path(order.folder)).is_dir():
            raise RequestError(f"There is no folder {folder}: check the path.")
        return folder

    def start(self, owner: str, plan: RunPlan, shown: str | None = None) -> str:
        """Start a new run, which may copy the rows that still hold from the run `shown`."""
        service = self.service(owner)
        with self._lock:
            self._check(owner, plan)
            old = service.records().get(shown or "")
            name = service.new_run()
            try:
                run = BenchRun(plan, service.rows(name), service, confined=self.confined, cap=self._cap)
                if shown and old and _carries_on(plan, old):
                    run.donor = self.run(owner, shown).journal
                self._set_going(owner, name, run)
            except Exception:
                shutil.rmtree(service.rows(name).parent)
                raise
        return name

    def repeat(self, owner: str, name: str) -> str:
        plan = repeated(self.run(owner, name).record)
        return self.start(owner, plan.model_copy(update={"repeats": name}))

    def resume(self, owner: str, name: str) -> None:
        """Go on with a run that was cut off, under the model, settings and seed that it began with."""
        with self._lock:
            old = self.run(owner, name)
            if old.whole:
                raise RequestError("This run has finished: press Run or Repeat for a new one.")
            self._check(owner, plan := repeated(old.record))
            run = BenchRun(plan, old.journal.path, self.service(owner), confined=self.confined, cap=self._cap)
            run.record.started = old.record.started
            self._set_going(owner, name, run)

    def _check(self, owner: str, plan: RunPlan) -> None:
        status = self.manager.status
        if self.running(owner):
            raise RequestError("Another run is under way: wait for it, or open it under Runs and stop it.")
        if not self.policy.own_machine and any(variant.model not in (None, status.source) for variant in plan.to_run):
            raise RequestError(
                "This run had another model, and on a shared server nobody can switch models: press Run."
            )
        if quota := self.policy.quota:
            tasks = Inputs.of(plan, confined=True).tasks(plan)
            most = quota.replies_in_a_run
            if len(tasks) * len(plan.variants) > most:
                raise RequestError(f"A public server writes {most} replies in one run: use fewer files or cases.")

    def _set_going(self, owner: str, name: str, run: BenchRun) -> None:
        self.service(owner).note_use(name, run.plan.folder)
        self._active[owner] = name, run, run.start(self.asker(owner))


def _carries_on(plan: RunPlan, old: RunRecord) -> bool:
    """A suite that has finished is measured afresh."""
    if (old.plan.kind, old.plan.folder) != (plan.kind, plan.folder):
        return False
    return plan.kind == "batch" or (plan.kind == "suite" and old.done < old.total)


def _name_of_dropped(files: Sequence[str]) -> str:
    tops = {path.partition("/")[0] for path in files}
    return printable(tops.pop()) if len(tops) == 1 else f"{len(files):,} dropped files"
