"""The runs that the page starts. They belong to the server, and go on whether or not a page shows them."""

import json
import os
import threading
from pathlib import Path
from typing import Any

from cachetools import LRUCache
from pydantic import BaseModel

from core.engine.host import Host
from core.errors import RequestError
from core.settings import ServerSettings
from core.shelf.disk import resolved, typed_path
from core.trials.inputs import Inputs, files_in, printable
from core.trials.plans import plan_for
from core.trials.records import Case, Kind, Plan, Record
from core.trials.run import Run, record_path
from core.trials.variant import Variant
from core.trials.workshop import Workshop, expire_workshops, workshop_of

PUBLIC_REPLIES = 20  # in one run


class Order(BaseModel):
    """A view's form."""

    kind: Kind
    tray: str | None = None
    folder: str = ""
    question: str = ""
    variants: list[dict[str, Any]]
    run: str | None = None  # the one that the view shows


class Bench:
    def __init__(self, host: Host, folder: Path, settings: ServerSettings) -> None:
        self.host, self._folder, self.own_machine, self._public = host, folder, settings.own_machine, settings.public
        self._active: dict[str, tuple[str, Run, threading.Thread]] = {}  # each owner's latest
        self._read, self._lock = LRUCache[tuple[Path, int], Run](4), threading.RLock()

    def close(self) -> None:
        for _, run, _ in self._active.values():
            run.stop()
        for _, _, thread in self._active.values():
            thread.join(5)

    def shop(self, owner: str) -> Workshop:
        return workshop_of(owner, self._folder)

    def expire(self, before: float) -> None:
        with self._lock:
            self._active = {owner: own for owner, own in self._active.items() if own[1].running}
            expire_workshops(self._folder, before)

    def running(self, owner: str) -> str | None:
        name, run, _ = self._active.get(owner, (None, None, None))
        return name if run and run.running else None

    def run(self, owner: str, name: str) -> Run:
        rows = self.shop(owner).rows(name)
        with self._lock:
            if owner in self._active and self._active[owner][0] == name:
                return self._active[owner][1]
            if (key := (rows, rows.parent.stat().st_mtime_ns)) not in self._read:
                if not self.own_machine and not self.shop(owner).tray_at(Record.read(record_path(rows)).plan.folder):
                    raise RequestError("This run read a folder of the server's: it opens only without --no-sign-in.")
                self._read[key] = Run.read(rows, confined=not self.own_machine)
            return self._read[key]

    def variant(self, given: dict[str, Any]) -> Variant:
        own = dict(given)
        if isinstance(schema := own.get("json_schema"), str):
            try:
                own["json_schema"] = json.loads(schema)
            except (ValueError, RecursionError) as error:
                raise RequestError(f"The JSON schema is not valid JSON ({error}): mend it, or empty it.") from error
        if own.get("model") and not self.own_machine:
            self._check_model(own["model"])
        elif own.get("model"):
            own["model"] = resolved(str(own["model"]))
        return Variant().changed(own)

    def plan(self, owner: str, order: Order) -> Plan:
        shop, variants = self.shop(owner), [self.variant(own) for own in order.variants]
        if order.kind == "suite":
            suite = shop.suite(tray := order.tray or "")
            return plan_for("suite", suite.name, shop.tray(tray), suite.cases, variants, tray)
        if order.folder.strip():
            if not self.own_machine:
                raise RequestError("This server reads no folder of its own: drop the files.")
            if not (folder := typed_path(order.folder)).is_dir():
                raise RequestError(f"There is no folder {folder}: check the path.")
            return plan_for("batch", str(folder), folder, [Case(question=order.question)], variants)
        if order.kind == "batch" and not order.tray:
            raise RequestError("There are no files yet: drop some, or a folder.")
        files = files_in(folder := shop.tray(order.tray or shop.new_tray()))
        if order.kind == "batch":
            tops = {path.partition("/")[0] for path in files}
            name = printable(tops.pop()) if len(tops) == 1 else f"{len(files):,} dropped files"
            return plan_for("batch", name, folder, [Case(question=order.question)], variants)
        case = Case(file=" | ".join(files), question=order.question)
        return plan_for(order.kind, (", ".join(files) or order.question)[:100], folder, [case], variants)

    def start(self, owner: str, plan: Plan, again: str | None = None) -> str:
        """A batch of the same folder goes on in the run `again`, and so does a suite that was cut off."""
        shop = self.shop(owner)
        for variant in () if self.own_machine else plan.variants:
            self._check_model(variant.model)
        if (
            self._public
            and len(Inputs(Path(plan.folder), confined=True).tasks(plan)) * len(plan.variants) > PUBLIC_REPLIES
        ):
            raise RequestError(f"A public server writes {PUBLIC_REPLIES} replies in one run: use fewer files or cases.")
        with self._lock:
            if self.running(owner):
                raise RequestError("Another run is under way: wait for it, or open it under Runs and stop it.")
            if not self.host.status.model and not self.host.status.error:
                raise RequestError("The model is still loading: run this when it is ready.")
            old = shop.records().get(again or "")
            same = old and (old.plan.kind, old.plan.folder) == (plan.kind, plan.folder)
            goes_on = old and same and (plan.kind == "batch" or (plan.kind == "suite" and old.done < old.total))
            name = again if again and goes_on else shop.new_run()
            if tray := shop.tray_at(plan.folder):
                os.utime(shop.tray(tray))  # or it might expire in mid-run
            run = Run(plan, shop.rows(name), confined=not self.own_machine)
            self._active[owner] = name, run, run.start(self.host, owner, restore=True)
        return name

    def _check_model(self, model: object) -> None:
        if model not in (None, self.host.status.source):
            raise RequestError("On a shared server nobody can switch models: leave Model empty.")
