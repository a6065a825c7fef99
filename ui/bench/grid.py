"""The Bench tab's routes for a batch's grid: its cells, and what a person does to them."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from fastapi import APIRouter
from pydantic import BaseModel, Field

from core.bench.corrected_suite import suite_of_corrections
from core.bench.corrections import Affixes
from core.bench.extraction.proposal import propose_columns
from core.bench.extraction.values import as_text
from core.bench.sheet import Cell, Sheet, SheetLine
from core.request.errors import RequestError
from ui.bench.bench import Bench, Order
from ui.common.service import Owner


class OfFile(BaseModel):
    case: str


class Correction(OfFile):
    item: int = Field(ge=0)
    column: str
    text: str | None  # None takes the correction back


@dataclass(frozen=True)
class GridRoutes:
    bench: Bench

    def router(self) -> APIRouter:
        router = APIRouter()
        router.add_api_route("/runs/{name}/grid", self.grid)
        router.add_api_route("/runs/{name}/correct", self.correct, methods=["POST"])
        router.add_api_route("/runs/{name}/add-item", self.add_item, methods=["POST"])
        router.add_api_route("/runs/{name}/affixes", self.set_affixes, methods=["POST"])
        router.add_api_route("/runs/{name}/suite", self.make_suite, methods=["POST"])
        router.add_api_route("/columns", self.propose, methods=["POST"])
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
