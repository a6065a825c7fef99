"""A batch as a table: a line for each file or item, with the model's values under a person's corrections."""

import json
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

from core.bench.checks import json_in
from core.bench.corrections import Affixes, Corrected, ItemCorrections, folded
from core.bench.extraction.columns import ITEMS, Column, parse_columns
from core.bench.extraction.values import Reading, TableAnswer, Value, as_text, retyped, typed_value
from core.bench.records import LabelledBox, Row
from core.bench.run import BenchRun
from core.bench.wording import counted
from core.reply.marks import find_marks
from core.request.errors import RequestError

UNSURE_BELOW = 0.6  # docs/tables.md has what this catches
CAPTION = Column("answer")  # the one column of a batch that names none
_GONE = "That row is no longer in the table: reload the page."


@dataclass(frozen=True)
class Cell:
    value: Value = None
    model: Reading = field(default_factory=Reading)
    corrected: bool = False  # or confirmed, if the value is still the model's

    @property
    def certainty(self) -> float:
        """The model's, whatever a person has done since."""
        if self.model.problem:
            return 0
        return 1 if self.model.probability is None else self.model.probability

    @property
    def changed(self) -> bool:
        return self.value != self.model.value

    @property
    def unsure(self) -> bool:
        return not self.corrected and self.certainty < UNSURE_BELOW


@dataclass(frozen=True)
class SheetLine:
    task: int  # the file's place among the run's tasks
    item: int  # the line's place among its file's
    row: Row
    cells: tuple[Cell, ...]


class Sheet:
    """The one place that says what a cell's value is. The grid and every export ask it."""

    def __init__(self, run: BenchRun) -> None:
        if run.plan.kind != "batch":
            raise RequestError("Only a batch makes a table: export this run in another form.")
        self.run = run
        self.is_table = run.plan.is_table
        self.columns = parse_columns(run.plan.cases[0].columns) if self.is_table else (CAPTION,)
        self.has_items = any(column.per_item for column in self.columns)
        self.corrections = run.corrections.read()

    @property
    def affixes(self) -> Affixes:
        return self.corrections.affixes.get(self.run.plan.folder, Affixes())

    def files(self) -> Iterator[list[SheetLine]]:
        """Gives the lines of each file that has been answered, in the folder's order."""
        for number in range(len(self.run.tasks)):
            if lines := self.lines_of(number):
                yield lines

    def task_of(self, case: str) -> int:
        for number, task in enumerate(self.run.tasks):
            if task.id == case:
                return number
        raise RequestError(_GONE)

    def lines_of(self, task: int) -> list[SheetLine]:
        """A file without items has one line. One that has not been answered yet has none."""
        row = self.run.journal.row((0, self.run.tasks[task].id))
        if row is None:
            return []
        answer = _answer_of(row)
        corrected = self.corrections.of(self.run.plan, row)
        items = corrected.placed(answer.items) if self.has_items else {}
        if self.has_items and (lost := len(corrected.items) - len(items)):
            row.notes.append(f"The model no longer lists {counted(lost, 'item')} that you corrected: check the items.")
        lines = []
        for number in range(max(len(answer.items) * self.has_items, max(items, default=0) + 1)):
            of_item = items[number].values if number in items else {}
            cells = []
            for column in self.columns:
                reading = answer.reading(column, number) if self.is_table else Reading(row.answer.strip() or None)
                cells.append(_cell(column, reading, of_item if column.per_item else corrected.values))
            lines.append(SheetLine(task, number, row, tuple(cells)))
        return lines

    def row(self, task: int) -> Row | None:
        """Returns the file's row with the answer as its cells have it. If that differs, the model's own is kept too."""
        lines = self.lines_of(task)
        if not any(cell.changed for line in lines for cell in line.cells):
            return lines[0].row if lines else None
        row = lines[0].row
        changes: dict[str, Any]
        if self.is_table:
            parsed = self._values(lines[0], per_item=False)
            if self.has_items:
                parsed[ITEMS] = [self._values(line, per_item=True) for line in lines if not self.is_emptied(line)]
            changes = {"answer": json.dumps(parsed, ensure_ascii=False), "parsed": parsed, "probabilities": {}}
        else:
            text = as_text(lines[0].cells[0].value)
            boxes = (
                [LabelledBox(label=mark.label, pixels=mark.pixels(*row.size)) for mark in find_marks(text)]
                if row.size
                else []
            )
            changes = {"answer": text, "parsed": None if row.parsed is None else json_in(text), "boxes": boxes}
        return row.model_copy(update={**changes, "model_answer": row.answer})

    def _values(self, line: SheetLine, *, per_item: bool) -> dict[str, Any]:
        cells = zip(self.columns, line.cells, strict=True)
        return {column.name: cell.value for column, cell in cells if column.per_item == per_item}

    def distinct_cells(self) -> Iterator[tuple[SheetLine, Column, Cell]]:
        """Gives all cells, without those that a file's later lines only repeat."""
        for lines in self.files():
            for line in lines:
                for column, cell in zip(self.columns, line.cells, strict=True):
                    if column.per_item or line.item == 0:
                        yield line, column, cell

    def is_emptied(self, line: SheetLine) -> bool:
        """Whether it stands for an item that has no value. That is how a person takes a wrong item out."""
        cells = [cell for column, cell in zip(self.columns, line.cells, strict=True) if column.per_item]
        return self.has_items and all(cell.value is None and not cell.unsure for cell in cells)

    def correct(self, task: int, item: int, name: str, typed: str | None) -> None:
        """Without `typed`, the cell goes back to the model's value."""
        column = next((column for column in self.columns if column.name == name), None)
        if column is None:
            raise RequestError(f"There is no column {name}: reload the page.")
        with self._changing(task, item) as (line, corrected):
            values = _item_at(item, line.row, corrected).values if column.per_item else corrected.values
            if typed is None:
                values.pop(folded(name), None)
                corrected.items = [item for item in corrected.items if item.values or not item.read]
                return
            shown = line.cells[self.columns.index(column)].value
            try:
                values[folded(name)] = shown if typed == as_text(shown) else typed_value(column, typed)
            except ValueError as error:
                raise RequestError(f"{error}.") from error

    def add_item(self, task: int) -> None:
        """Adds an empty line, for an item that the model missed."""
        with self._changing(task, 0) as (line, corrected):
            count = len(self.lines_of(task))
            if not _answer_of(line.row).items:  # the one line that the file had becomes an item too
                _item_at(0, line.row, corrected)
            _item_at(count, line.row, corrected)

    def with_same_content(self, task: int) -> list[int]:
        """Returns the tasks that share this one's corrections, itself among them."""
        entries = [self.run.journal.entries.get((0, other.id)) for other in self.run.tasks]
        own = entries[task]
        return [
            at for at, entry in enumerate(entries) if at == task or (own and entry and entry.sha256 == own.sha256 != "")
        ]

    @contextmanager
    def _changing(self, task: int, item: int) -> Iterator[tuple[SheetLine, Corrected]]:
        with self.run.corrections.changing() as self.corrections:
            lines = self.lines_of(task)
            if item >= len(lines):
                raise RequestError(_GONE)
            yield lines[item], self.corrections.of(self.run.plan, lines[item].row)


def rows_as_corrected(run: BenchRun) -> Iterator[Row]:
    """Only a batch can be corrected."""
    if run.plan.kind != "batch":
        return run.journal.rows(run.slots)
    return filter(None, map(Sheet(run).row, range(len(run.tasks))))


def _cell(column: Column, reading: Reading, corrections: Mapping[str, Value]) -> Cell:
    if (name := folded(column.name)) not in corrections:
        return Cell(reading.value, reading)
    try:
        return Cell(retyped(column, corrections[name]), reading, corrected=True)
    except ValueError as error:
        problem = f"Your correction was made while this column had another type, and {error}."
        return Cell(reading.value, Reading(reading.value, reading.probability, problem))


def _item_at(number: int, row: Row, corrected: Corrected) -> ItemCorrections:
    answered = _answer_of(row).items
    if item := corrected.placed(answered).get(number):
        return item
    corrected.items.append(ItemCorrections.of(answered, number))
    return corrected.items[-1]


def _answer_of(row: Row) -> TableAnswer:
    return TableAnswer(row.parsed, row.probabilities)
