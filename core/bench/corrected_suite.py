"""Make a suite of a table's corrections, so that the next model can be scored on them."""

import json
from collections.abc import Sequence
from typing import Any

from core.bench.extraction.asking import ITEMS
from core.bench.records import CaseDraft
from core.bench.service import BenchService, Suite
from core.bench.sheet import Sheet, SheetLine
from core.request.errors import RequestError


def suite_of_corrections(sheet: Sheet, bench_service: BenchService) -> str:
    """Returns the new suite's tray. A case expects only the cells that a person has corrected or confirmed."""
    run = sheet.run
    corrected = [(lines, expected) for lines in sheet.files() if (expected := _expected(sheet, lines))]
    if not sheet.is_table or not corrected:
        raise RequestError("No cell of a table has been corrected yet: select one, and press Enter.")
    files = {}
    for lines, _ in corrected:
        files[lines[0].task] = run.files_as_run(run.tasks[lines[0].task]) or []
        if not files[lines[0].task]:
            raise RequestError(f"{lines[0].row.file} has changed or gone since the run: put it back, or run again.")
    asked = run.plan.cases[0]
    tray = bench_service.new_tray()
    cases = []
    for lines, expected in corrected:
        cases.append(
            CaseDraft(
                file=" | ".join(bench_service.copy_in(tray, attachment) for attachment in files[lines[0].task]),
                question=asked.question,
                columns=asked.columns,
                expected=json.dumps(expected, ensure_ascii=False),
                check="json",
            )
        )
    bench_service.save_suite(tray, Suite(name=bench_service.free_name("Corrections"), cases=cases))
    return tray


def _expected(sheet: Sheet, lines: Sequence[SheetLine]) -> dict[str, Any]:
    expected = _corrected_values(sheet, lines[0], per_item=False)
    if any(_corrected_values(sheet, line, per_item=True) for line in lines):
        items = [line for line in lines if not sheet.is_emptied(line)]
        expected[ITEMS] = [_corrected_values(sheet, line, per_item=True) for line in items]
    return expected


def _corrected_values(sheet: Sheet, line: SheetLine, *, per_item: bool) -> dict[str, Any]:
    cells = zip(sheet.columns, line.cells, strict=True)
    return {column.name: cell.value for column, cell in cells if cell.corrected and column.per_item == per_item}
