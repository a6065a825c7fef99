"""The Bench tab's routes for files and runs."""

import base64
import math
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any

import anyio
from fastapi import APIRouter, Query, Request, Response

from core.bench import exports
from core.bench.changes import Earlier
from core.bench.inputs import files_in, printable
from core.bench.plans import repeated
from core.bench.records import RunRecord
from core.bench.report import LEGIBLE, PAGE_ROWS, picture_of, report, run_html
from core.bench.run import BenchRun
from core.bench.scores import departures
from core.bench.service import CLEARED
from core.bench.sheet import Sheet
from core.bench.spreadsheets import write_xlsx
from core.bench.templates import preview_html
from core.bench.variant import Variant
from core.bench.wording import counted
from core.model_store.disk import on_disk
from core.request.errors import MullError, RequestError
from ui.bench.bench import Bench, Order
from ui.common.service import Owner, download
from ui.common.uploads import receive

_NOT_KEPT = {"Cache-Control": "no-store"}  # someone else may sign in at this browser
_BLANK = b'<svg xmlns="http://www.w3.org/2000/svg"/>'


@dataclass(frozen=True)
class RunRoutes:
    bench: Bench

    def router(self) -> APIRouter:
        router = APIRouter()
        router.get("/means")(self.means)
        router.get("/trays/{tray}")(self.files)
        router.get("/runs")(self.listed)
        router.get("/runs/{name}")(self.view)
        router.get("/runs/{name}/order")(self.order)
        router.get("/runs/{name}/pictures/{number}")(self.picture)
        router.get("/runs/{name}/export/{form}")(self.export)
        router.post("/trays")(self.new_tray)
        router.post("/trays/{tray}/files")(self.upload)
        router.post("/trays/{tray}/clear")(self.clear)
        router.post("/preview")(self.preview)
        router.post("/runs")(self.start)
        router.post("/runs/{name}/stop")(self.stop)
        router.post("/runs/{name}/repeat")(self.repeat)
        router.post("/runs/{name}/delete")(self.delete)
        router.post("/runs/{name}/resume")(self.resume)
        router.post("/runs/{name}/captions")(self.captions)
        return router

    def means(self, owner: Owner) -> dict[str, Any]:
        self.bench.service(owner).sweep()
        models = [found.source for found in on_disk()] if self.bench.policy.own_machine else []
        model = self.bench.manager.status.model
        contrast = Variant().contrasted(model) if model else Variant(think="Off")
        compared = {name: value for name, value in contrast.flat.items() if value != Variant().flat.get(name)}
        return {"own_machine": self.bench.policy.own_machine, "models": models, "compared": compared}

    def new_tray(self, owner: Owner) -> str:
        return self.bench.service(owner).new_tray()

    def clear(self, owner: Owner, tray: str) -> None:
        self.bench.service(owner).clear_tray(tray)

    def files(self, owner: Owner, tray: str) -> list[str]:
        return [printable(path) for path in files_in(self.bench.service(owner).tray(tray))]

    async def upload(self, owner: Owner, tray: str, path: str, connection: Request) -> str:
        """Gives the path that the file got."""
        service = self.bench.service(owner)
        try:
            with service.arriving(tray) as partial:
                await receive(connection, partial)
                return await anyio.to_thread.run_sync(service.keep, tray, path, partial)
        except OSError as error:
            raise MullError(f"It cannot be saved ({error.strerror}): check its name, and the disk.") from error

    def preview(self, owner: Owner, order: Order) -> str:
        """It is empty while the first model loads, and the page asks again."""
        manager = self.bench.manager
        if manager.status.progress and not manager.status.model:
            return ""
        plan = self.bench.plan(
            owner, order.model_copy(update={"kind": "inspect", "question": order.question.strip() or "…"})
        )
        if plan.variants[0].model not in (None, manager.status.source):
            raise RequestError("The preview needs the model to be loaded: choose it in the Models tab.")
        return preview_html(
            self.bench.asker(owner).preview(plan, confined=self.bench.confined), manager.engine.info.name
        )

    def start(self, owner: Owner, order: Order) -> str:
        return self.bench.start(owner, self.bench.plan(owner, order), order.run)

    def repeat(self, owner: Owner, name: str) -> str:
        return self.bench.repeat(owner, name)

    def resume(self, owner: Owner, name: str) -> str:
        self.bench.resume(owner, name)
        return name

    def stop(self, owner: Owner, name: str) -> None:
        self.bench.run(owner, name).stop()

    def delete(self, owner: Owner, name: str) -> None:
        if self.bench.running(owner) == name:
            raise RequestError("This run is under way: open it and stop it first.")
        self.bench.service(owner).delete_run(name)

    def listed(self, owner: Owner) -> list[dict[str, Any]]:
        running = self.bench.running(owner)
        return [
            {
                "run": name,
                "kind": record.plan.kind,
                "name": record.plan.name,
                "question": "" if record.plan.kind == "suite" else record.plan.cases[0].asked[:200],
                "models": _models(record),
                "started": record.started,
                "running": name == running,
                "state": "running" if name == running else "not finished" if record.done < record.total else "",
            }
            for name, record in self.bench.service(owner).records().items()
            if self.bench.opens(owner, record)
        ]

    def order(self, owner: Owner, name: str) -> dict[str, Any]:
        plan = self.bench.run(owner, name).plan
        tray = self.bench.service(owner).tray_at(plan.folder)
        if plan.kind == "batch":
            files = self.files(owner, tray) if tray else []
        else:
            files = [case.file for case in plan.cases[:1] if case.file and tray]
        variants = [variant.flat for variant in plan.variants]
        if not self.bench.policy.own_machine:
            for variant in variants:
                variant.pop("model", None)
        return {
            "tray": tray,
            "folder": plan.folder if plan.kind == "batch" and not tray else "",
            "question": plan.cases[0].question,
            "columns": plan.cases[0].columns if plan.kind == "batch" else "",
            "variants": variants,
            "files": files,
            "cleared": bool(tray and (Path(plan.folder) / CLEARED).exists()),
        }

    def view(self, owner: Owner, name: str, page: Annotated[int, Query(ge=0)] = 0, against: str = "") -> dict[str, Any]:
        service = self.bench.service(owner)
        run = self.bench.run(owner, name)
        running = run.running  # read first: it may yet end
        earlier = service.earlier(run.record)
        service.note_use(name, run.plan.folder)
        remarks = []
        if run.kept:
            remarks.append(f"Kept {counted(run.kept, 'row')} that had been done already.")
        if run.set_aside:
            remarks.append(f"Set aside {counted(run.set_aside, 'row')} for other files or settings.")
        if not running and run.plan.repeats in service.records():
            remarks += departures(run, self.bench.run(owner, run.plan.repeats))

        def address(number: int, side: int) -> str:
            entry = run.journal.entries.get((0, run.tasks[number].id))
            return f"page/bench/runs/{name}/pictures/{number}?side={side}&of={entry.sha256[:8] if entry else ''}"

        cases_edited = not running and self._cases_edited(owner, run)
        stale = "" if running else self._other_model(run)
        if cases_edited:
            stale = "These results are from before the cases were edited."
        many = run.plan.kind in ("batch", "suite")
        is_table = run.plan.is_table  # the page fetches its grid apart
        return {
            "table": is_table,
            "html": "" if is_table else run_html(run, address, self._earlier(owner, run, against), page),
            "running": running,
            "resumes": many and not running and not run.whole and not cases_edited,
            "stale": stale,
            "stage": run.progress.stage if running or many else "",
            "fraction": run.progress.fraction,
            "problem": run.shown_record.problem or run.lost_folder,
            "remarks": remarks,
            "pages": 0 if is_table else math.ceil(len(run.tasks) / PAGE_ROWS),
            "earlier": [(other, record.started, _models(record)) for other, record in earlier.items()],
            "in_place": not service.tray_at(run.plan.folder),
        }

    def _cases_edited(self, owner: str, run: BenchRun) -> bool:
        service = self.bench.service(owner)
        if run.plan.kind != "suite" or not service.tray_at(run.plan.folder):
            return False
        try:
            return tuple(service.suite(run.plan.suite).checked()) != run.plan.cases
        except RequestError:
            return True

    def _other_model(self, run: BenchRun) -> str:
        """Say so if the run's form, which leaves the model to the one in use, would now get another."""
        status = self.bench.manager.status
        for number, used in run.record.used.items():
            chosen = self.bench.policy.own_machine and run.plan.variants[number].model
            if not chosen and status.model and (used.settings.model, used.name) != (status.source, status.model.name):
                return f"These results are from {used.name}, and the model in use is now {status.model.name}."
        return ""

    def _earlier(self, owner: str, run: BenchRun, against: str) -> Earlier | None:
        earlier = self.bench.service(owner).earlier(run.record)
        name = against if against in earlier else next(iter(earlier), None)
        return Earlier(self.bench.run(owner, name).journal, earlier[name]) if name else None

    def picture(self, owner: Owner, name: str, number: int, side: Annotated[int, Query(ge=1, le=LEGIBLE)]) -> Response:
        run = self.bench.run(owner, name)
        if 0 <= number < len(run.tasks) and (url := picture_of(run, number, side)):
            return Response(base64.b64decode(url.partition(",")[2]), media_type="image/jpeg", headers=_NOT_KEPT)
        return Response(_BLANK, media_type="image/svg+xml")

    def captions(self, owner: Owner, name: str) -> str:
        return exports.write_captions(self.bench.run(owner, name))

    def export(self, owner: Owner, name: str, form: str, against: str = "") -> Response:
        run = self.bench.run(owner, name)
        manager = self.bench.manager

        def write_report(run: BenchRun, target: Path) -> None:
            if not run.preview_path.exists() and _can_be_previewed(run, manager.status.source):
                preview = self.bench.asker(owner).preview(repeated(run.record), confined=self.bench.confined)
                run.preview_path.write_text(preview_html(preview, manager.engine.info.name), "utf-8")
            target.write_text(report(run, self._earlier(owner, run, against)), "utf-8")

        writers: dict[str, Callable[[BenchRun, Path], object]] = {
            "results.jsonl": exports.write_jsonl,
            "results.csv": exports.write_csv,
            "results.xlsx": lambda run, target: write_xlsx(Sheet(run), target),
            "coco.json": exports.write_coco,
            "captions.zip": exports.zip_captions,
            "report.html": write_report,
            "results.run.json": lambda run, target: target.write_text(
                run.shown_record.model_dump_json(indent=1), "utf-8"
            ),
        }
        if form not in writers:
            raise RequestError(f"There is no export {form}: use one of {', '.join(writers)}.")
        return download(form, lambda target: writers[form](run, target))


def _can_be_previewed(run: BenchRun, source: str) -> bool:
    """Whether what the model got can be made again for a run that did not keep it."""
    if run.plan.kind != "inspect" or not run.record.used or run.record.used[0].settings.model != source:
        return False
    failed = any(entry.failed for entry in run.journal.entries.values())
    return not failed and run.files_as_run(run.tasks[0]) is not None


def _models(record: RunRecord) -> str:
    return ", ".join(dict.fromkeys(used.name for used in record.used.values()))
