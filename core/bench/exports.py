"""A run's rows in the forms that other programs read."""

import hashlib
import json
import os
import zipfile
from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import chain
from pathlib import Path, PurePosixPath
from typing import Any, NamedTuple

from core.bench.corrections import Affixes
from core.bench.extraction.columns import ITEMS
from core.bench.extraction.values import as_text
from core.bench.inputs import Task, files_in, printable
from core.bench.records import CaseDraft, line_of
from core.bench.run import BenchRun
from core.bench.service import BenchService, Suite
from core.bench.sheet import Sheet, SheetLine, rows_as_corrected
from core.bench.spreadsheets import write_lines, write_table_csv
from core.bench.wording import counted
from core.request.errors import RequestError
from core.system.paths import tag_of

_COLUMNS = ("file", "question", "answer", "reasoning", "error", "notes", "prompt_tokens", "reply_tokens", "seconds")
_SUITE_COLUMNS = ("variant", "model", "check", "expected", "passed", "why")


def write_jsonl(run: BenchRun, target: Path) -> None:
    with target.open("wb") as file:
        file.writelines(map(line_of, rows_as_corrected(run)))


def write_csv(run: BenchRun, target: Path) -> None:
    """With a column for each field of a schema's answers. A table has only its own columns."""
    if run.plan.is_table:
        write_table_csv(Sheet(run), target)
        return
    fields = {key: None for row in rows_as_corrected(run) if isinstance(row.parsed, dict) for key in row.parsed}
    columns = [*_COLUMNS, *(_SUITE_COLUMNS if run.plan.kind in ("suite", "compare") else ())]

    def lines() -> Iterator[Sequence[Any]]:
        yield [*columns, *(f"json.{key}" for key in fields)]
        for row in rows_as_corrected(run):
            cells = row.model_dump() | {"notes": " ".join(row.notes), "variant": run.plan.labels[row.variant]}
            parsed = row.parsed if isinstance(row.parsed, dict) else {}
            yield [*(cells[name] for name in columns), *map(parsed.get, fields)]

    write_lines(lines(), target)


def write_cases(cases: Sequence[CaseDraft], target: Path) -> None:
    """A case's earlier turns go in one cell, as JSON. That column is there only if a case has some."""
    rows = [case.model_dump(mode="json") for case in cases]
    columns = list(dict.fromkeys(chain(CaseDraft().model_dump(), *rows)))
    heading = ["table_columns" if name == "columns" else name for name in columns]
    write_lines([heading, *([row.get(name) for name in columns] for row in rows)], target)


def write_coco(run: BenchRun, target: Path) -> None:
    """Boxes on the upright pictures. Points, which COCO's boxes cannot hold, are left out."""
    images = list[Any]()
    annotations = list[Any]()
    categories = dict[str, int]()
    for row in (row for row in rows_as_corrected(run) if row.variant == 0):
        if row.size:
            images.append({"id": len(images) + 1, "file_name": row.file, "width": row.size[0], "height": row.size[1]})
        for box in row.boxes:
            left, top, right, bottom = box.pixels
            if area := (right - left) * (bottom - top):
                category = categories.setdefault(box.label or "object", len(categories) + 1)
                shape = {"bbox": [left, top, right - left, bottom - top], "area": area, "iscrowd": 0}
                annotations.append(
                    {"id": len(annotations) + 1, "image_id": len(images), "category_id": category, **shape}
                )
    models = ", ".join(used.name for used in run.record.used.values())
    coco = {
        "info": {"description": f"Model-labelled by {models}"},
        "images": images,
        "annotations": annotations,
        "categories": [{"id": number, "name": name} for name, number in categories.items()],
    }
    target.write_text(json.dumps(coco, indent=1), encoding="utf-8")


class _Caption(NamedTuple):
    task: Task
    name: str  # of its file
    text: bytes
    unedited: bytes  # as the model wrote it


def _captions(run: BenchRun, affixes: Affixes | None = None) -> Iterator[_Caption]:
    """`a.jpg` has `a.txt`, or `a.jpg.txt` if there is an `a.png` too."""
    if run.plan.kind != "batch" or run.plan.has_columns:
        raise RequestError("Only a batch without columns has captions: export this run in another form.")
    if run.lost_folder:
        raise RequestError(run.lost_folder)
    stems = Counter(str(PurePosixPath(task.path or "").with_suffix("")).casefold() for task in run.tasks)
    sheet = Sheet(run)
    affixes = affixes or sheet.affixes
    for (line,) in sheet.files():
        task = run.tasks[line.task]
        has_caption = not line.row.error or line.cells[0].corrected
        if has_caption and task.path and not task.path.endswith(".txt"):
            stem = str(PurePosixPath(task.path).with_suffix(""))
            name = f"{stem if stems[stem.casefold()] == 1 else task.path}.txt"
            values = line.cells[0].value, line.cells[0].model.value
            yield _Caption(
                task, name, *(f"{affixes.prefix}{as_text(one)}{affixes.suffix}\n".encode() for one in values)
            )


def write_captions(run: BenchRun, *, overwrite: bool = False, affixes: Affixes | None = None) -> str:
    """Beside the files. Gives what was done, in words. Without `affixes`, they are those that were set in the grid.

    A caption that is there is replaced only if it still is as Mull wrote it.
    """
    written = spared = changed = 0
    ledger = run.corrections.path.with_name(f"captions-{tag_of(run.plan.folder)}.txt")  # hashes of names with texts
    ledger.parent.mkdir(parents=True, exist_ok=True, mode=0o700)
    with ledger.open("a+", encoding="ascii") as hashes:
        hashes.seek(0)
        ours = set(hashes.read().split())
        for caption in _captions(run, affixes):
            path = run.inputs.folder / caption.name
            there = path.read_bytes() if path.exists() else caption.text
            is_ours = there in (caption.text, caption.unedited) or _hash_of(caption.name, there) in ours
            if not run.files_as_run(caption.task):
                changed += 1
            elif not overwrite and not is_ours:
                spared += 1
            else:
                if (mark := _hash_of(caption.name, caption.text)) not in ours:
                    print(mark, file=hashes, flush=True)
                path.write_bytes(caption.text)
                written += 1
    told = [f"Wrote {counted(written, 'caption')}."]
    if spared:
        told.append(f"Left {spared:,} that {'was' if spared == 1 else 'were'} there with another text.")
    if changed:
        told.append(f"Skipped {counted(changed, 'file')} changed or removed since the run.")
    return " ".join(told)


def _hash_of(name: str, text: bytes) -> str:
    return hashlib.sha256(os.fsencode(name) + b"\0" + text).hexdigest()[:24]


def zip_captions(run: BenchRun, target: Path) -> None:
    """With the files beside them, where those are still the ones that the captions are about."""
    with zipfile.ZipFile(target, "w", strict_timestamps=False) as archive:
        for task, name, text, _ in _captions(run):
            if task.path and run.files_as_run(task):
                archive.write(run.inputs.folder / task.path, task.file)
            archive.writestr(printable(name), text)


def zip_suite(cases: Sequence[CaseDraft], folder: Path, target: Path) -> None:
    """Unpacked, it runs with `mull test cases.csv`."""
    write_cases(cases, table := target.with_suffix(".csv"))
    with zipfile.ZipFile(target, "w", strict_timestamps=False) as archive:
        archive.write(table, "cases.csv")
        for path in files_in(folder):
            if path != "cases.csv":
                archive.write(folder / path, printable(path))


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
