"""The Bench tab's routes."""

from collections.abc import AsyncIterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Annotated, Any

from fastapi import APIRouter, Body, Depends, Response
from pydantic import BaseModel, Field
from starlette.routing import BaseRoute, Mount

from core.bench.corrections import Affixes
from core.bench.exports import suite_of_corrections, zip_suite
from core.bench.extraction.proposal import propose_columns
from core.bench.extraction.values import as_text
from core.bench.inputs import Inputs, files_in
from core.bench.records import CaseDraft
from core.bench.service import Suite
from core.bench.sheet import Cell, Sheet, SheetLine
from core.bench.suite_files import MAX_CASES
from core.bench.suites import abridged
from core.bench.wording import without_folders
from core.request.errors import MediaError, MullError, RequestError
from ui.bench.bench import Bench, Order
from ui.bench.runs import RunRoutes
from ui.common.service import Owner, download, service


class OfFile(BaseModel):
    case: str


class Correction(OfFile):
    item: int = Field(ge=0)
    column: str
    text: str | None  # None takes the correction back


@dataclass(frozen=True)
class GridRoutes:
    """The Bench tab's routes for a batch's grid: its cells, and what a person does to them."""

    bench: Bench

    def router(self) -> APIRouter:
        router = APIRouter()
        router.get("/runs/{name}/grid")(self.grid)
        router.post("/runs/{name}/correct")(self.correct)
        router.post("/runs/{name}/add-item")(self.add_item)
        router.post("/runs/{name}/affixes")(self.set_affixes)
        router.post("/runs/{name}/suite")(self.make_suite)
        router.post("/columns")(self.propose)
        return router

    def grid(self, owner: Owner, name: str) -> dict[str, Any]:
        sheet = Sheet(self.bench.run(owner, name))
        return {
            "is_table": sheet.is_table,
            "columns": sheet.columns,
            "files": [_file(lines) for lines in sheet.files()],
            "affixes": sheet.affixes,
        }

    def correct(self, owner: Owner, name: str, correction: Correction) -> dict[str, Any]:
        sheet = Sheet(self.bench.run(owner, name))
        task = sheet.task_of(correction.case)
        sheet.correct(task, correction.item, correction.column, correction.text)
        return _with_copies(sheet, task)

    def add_item(self, owner: Owner, name: str, file: OfFile) -> dict[str, Any]:
        sheet = Sheet(self.bench.run(owner, name))
        task = sheet.task_of(file.case)
        sheet.add_item(task)
        return _with_copies(sheet, task)

    def set_affixes(self, owner: Owner, name: str, affixes: Affixes) -> None:
        run = self.bench.run(owner, name)
        with run.corrections.changing() as corrections:
            corrections.affixes[run.plan.folder] = affixes

    def make_suite(self, owner: Owner, name: str) -> str:
        if not self.bench.policy.uploads_may_grow:
            raise RequestError("This server makes no copies of files, which a suite needs: export the table instead.")
        return suite_of_corrections(Sheet(self.bench.run(owner, name)), self.bench.service(owner))

    def propose(self, owner: Owner, order: Order) -> str:
        manager = self.bench.manager
        variant = self.bench.variant(order.variants[0] if order.variants else {})
        if not manager.status.model:
            raise RequestError("No model is ready yet: propose columns when one is.")
        if variant.model not in (None, manager.status.source):
            raise RequestError("Only the model in use can propose columns: empty the field Model, or switch to it.")
        return propose_columns(self.bench.asker(owner), self.bench.batch_folder(owner, order), variant)


def _with_copies(sheet: Sheet, task: int) -> dict[str, Any]:
    """A correction shows in every file of the same content."""
    copies = [_file(sheet.lines_of(other)) for other in sheet.with_same_content(task) if other != task]
    return _file(sheet.lines_of(task)) | {"copies": copies}


def _file(lines: Sequence[SheetLine]) -> dict[str, Any]:
    row = lines[0].row
    return {
        "task": lines[0].task,
        "case": row.case,
        "name": row.file,
        "version": row.sha256[:8],
        "error": row.error,
        "notes": row.notes,
        "lines": [[_cell(cell) for cell in line.cells] for line in lines],
    }


def _cell(cell: Cell) -> dict[str, Any]:
    return {
        "text": as_text(cell.value),
        "corrected": cell.corrected,
        "model": as_text(cell.model.value),
        "probability": cell.model.probability,
        "problem": cell.model.problem,
        "certainty": cell.certainty,
        "unsure": cell.unsure,
    }


class Edited(BaseModel):
    name: str = Field(max_length=200)
    cases: list[CaseDraft] = Field(max_length=MAX_CASES)
    revision: str


@dataclass(frozen=True)
class SuiteRoutes:
    bench: Bench

    def router(self) -> APIRouter:
        router = APIRouter(prefix="/suites")
        router.get("")(self.listed)
        router.get("/{tray}")(self.read)
        router.get("/{tray}/export")(self.export)
        router.post("")(self.add)
        router.post("/{tray}")(self.save)
        router.post("/{tray}/import")(self.take_in)
        router.post("/{tray}/delete")(self.delete)
        return router

    def listed(self, owner: Owner) -> list[dict[str, str]]:
        return [{"tray": tray, "name": suite.name} for tray, suite in self.bench.service(owner).suites().items()]

    def add(self, owner: Owner, example: Annotated[bool, Body(embed=True)] = False) -> str:
        service = self.bench.service(owner)
        if example:
            return service.add_example()
        service.save_suite(tray := service.new_tray(), Suite(name=service.free_name("Suite"), cases=[]))
        return tray

    def take_in(self, owner: Owner, tray: str) -> None:
        self.bench.service(owner).import_suite(tray)

    def read(self, owner: Owner, tray: str) -> dict[str, Any]:
        suite = self.bench.service(owner).suite(tray)
        return {"name": suite.name, "cases": suite.cases} | self._state(owner, tray, suite)

    def save(self, owner: Owner, tray: str, edited: Edited) -> dict[str, Any]:
        """Cases that are not whole yet are saved too, and the reply says what they lack."""
        suite = Suite(name=edited.name.strip() or "Untitled", cases=edited.cases)
        self.bench.service(owner).edit_suite(tray, suite, edited.revision)
        return self._state(owner, tray, suite)

    def _state(self, owner: str, tray: str, suite: Suite) -> dict[str, Any]:
        folder = self.bench.service(owner).tray(tray)
        inputs = Inputs(folder, confined=not self.bench.policy.own_machine)
        problems = []
        missing = []
        used = set()
        try:
            suite.checked()
        except RequestError as error:
            problems.append(str(error))
        for number, case in enumerate(suite.cases, 1):
            try:
                used |= {attachment.source for file in case.files for attachment in inputs.named(file)}
            except MediaError as error:
                missing.append(f"Case {number}: {error}")
        files = files_in(folder)
        return {
            "files": files,
            "unused": [path for path in files if folder / path not in used],
            "problem": "\n".join([*problems, *abridged(missing)]),
            "revision": suite.revision,
        }

    def delete(self, owner: Owner, tray: str) -> None:
        if (name := self.bench.running(owner)) and self.bench.run(owner, name).plan.suite == tray:
            raise RequestError("This suite is running: stop it first.")
        self.bench.service(owner).delete_suite(tray)

    def export(self, owner: Owner, tray: str) -> Response:
        suite = self.bench.service(owner).suite(tray)
        folder = self.bench.service(owner).tray(tray)
        return download(f"{suite.name}.zip", partial(zip_suite, suite.cases, folder))


def bench_routes(bench: Bench) -> list[BaseRoute]:
    app = service()
    dependencies = [] if bench.policy.own_machine else [Depends(_refusals_without_folders)]
    app.include_router(RunRoutes(bench).router(), dependencies=dependencies)
    app.include_router(SuiteRoutes(bench).router(), dependencies=dependencies)
    app.include_router(GridRoutes(bench).router(), dependencies=dependencies)
    return [Mount("/page/bench", app)]


async def _refusals_without_folders() -> AsyncIterator[None]:
    try:
        yield
    except MullError as error:
        raise MullError(without_folders(str(error))) from error
