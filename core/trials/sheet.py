"""A batch as a table: a line for each file or item, with the model's values under a person's corrections."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace

from core.request.errors import RequestError
from core.trials.corrections import Corrected, changing_corrections, read_corrections
from core.trials.extraction.answers import Reading, TableAnswer
from core.trials.extraction.columns import Column, parse_columns
from core.trials.extraction.values import Value, as_text, retyped, typed_value
from core.trials.records import Row
from core.trials.run import Run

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
class Line:
    task: int  # the file's place among the run's tasks
    item: int  # the line's place among its file's
    row: Row
    cells: tuple[Cell, ...]


class Sheet:
    def __init__(self, run: Run) -> None:
        if run.plan.kind != "batch":
            raise RequestError("Only a batch makes a table: export this run in another form.")
        self.run = run
        self.is_table = run.plan.is_table
        self.columns = parse_columns(run.plan.cases[0].columns) if self.is_table else (CAPTION,)
        self.has_items = any(column.per_item for column in self.columns)
        self.corrections = read_corrections(run.journal.path)

    def files(self) -> Iterator[list[Line]]:
        """Gives the lines of each file that has been answered, in the folder's order."""
        for number in range(len(self.run.tasks)):
            if lines := self.lines_of(number):
                yield lines

    def task_of(self, case: str) -> int:
        for number, task in enumerate(self.run.tasks):
            if task.id == case:
                return number
        raise RequestError(_GONE)

    def lines_of(self, task: int) -> list[Line]:
        """A file without items has one line. One that has not been answered yet has none."""
        row = self.run.journal.row((0, self.run.tasks[task].id))
        if row is None:
            return []
        corrected = self.corrections.of(row)
        added = max(corrected.of_items(row), default=0) + 1
        count = max(len(_answer_of(row).items), added) if self.has_items else 1
        return [
            Line(task, item, row, tuple(self._cell(row, corrected, column, item) for column in self.columns))
            for item in range(count)
        ]

    def distinct_cells(self) -> Iterator[tuple[Line, Column, Cell]]:
        """Gives all cells, without those that a file's later lines only repeat."""
        for lines in self.files():
            for line in lines:
                for column, cell in zip(self.columns, line.cells, strict=True):
                    if column.per_item or line.item == 0:
                        yield line, column, cell

    def is_emptied(self, line: Line) -> bool:
        """Whether it stands for an item that has no value. That is how a person takes a wrong item out."""
        cells = [cell for column, cell in zip(self.columns, line.cells, strict=True) if column.per_item]
        return self.has_items and all(cell.value is None and not cell.unsure for cell in cells)

    def _cell(self, row: Row, corrected: Corrected, column: Column, item: int) -> Cell:
        reading = _answer_of(row).reading(column, item) if self.is_table else Reading(row.answer.strip() or None)
        cell = Cell(reading.value, reading)
        values = corrected.of_items(row).get(item, {}) if column.per_item else corrected.values
        if column.name not in values:
            return cell
        try:
            return replace(cell, value=retyped(column, values[column.name]), corrected=True)
        except ValueError:  # it was typed while the column had another type
            return cell

    def correct(self, task: int, item: int, name: str, typed: str | None) -> None:
        """Without `typed`, the cell goes back to the model's value."""
        column = next((column for column in self.columns if column.name == name), None)
        if column is None:
            raise RequestError(f"There is no column {name}: reload the page.")
        with self._changing(task, item) as (row, corrected):
            values = corrected.of_items(row).setdefault(item, {}) if column.per_item else corrected.values
            if typed is None:
                values.pop(name, None)
                return
            shown = self._cell(row, corrected, column, item).value
            try:
                values[name] = shown if typed == as_text(shown) else typed_value(column, typed)
            except ValueError as error:
                raise RequestError(f"{error}.") from error

    def add_item(self, task: int) -> None:
        """Adds an empty line, for an item that the model missed."""
        with self._changing(task, 0) as (row, corrected):
            corrected.of_items(row)[len(self.lines_of(task))] = {}

    @contextmanager
    def _changing(self, task: int, item: int) -> Iterator[tuple[Row, Corrected]]:
        with changing_corrections(self.run.journal.path) as self.corrections:
            lines = self.lines_of(task)
            if item >= len(lines):
                raise RequestError(_GONE)
            yield lines[item].row, self.corrections.of(lines[item].row)


def _answer_of(row: Row) -> TableAnswer:
    return TableAnswer(row.parsed, row.probabilities)
