"""Find the tables among a page's rows, and write the page with each cell under its heading."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise

from core.media.pdf.letters import Run
from core.media.sections import table_row

MOST_ROWS_BETWEEN = 3  # with one run each: the further lines of a long cell
PROSE_CHARACTERS = 22  # in a line of a column of prose
Row = Sequence[Run]


@dataclass
class _Column:
    left: float
    right: float

    def overlap(self, run: Run) -> float:
        return min(self.right, run.right) - max(self.left, run.left)


def tables_in(rows: Sequence[Row]) -> list[Sequence[Row]]:
    """A table has two or more rows with several runs, close together."""
    groups: list[list[int]] = []
    for number, row in enumerate(rows):
        if len(row) > 1:
            if not groups or number - groups[-1][-1] > MOST_ROWS_BETWEEN + 1:
                groups.append([])
            groups[-1].append(number)
    blocks = [rows[group[0] : group[-1] + 1] for group in groups if len(group) > 1]
    return [block for block in blocks if not _is_prose_in_columns(block)]


def _is_prose_in_columns(block: Sequence[Row]) -> bool:
    """Its lines are long, and the file has each column whole before the next. That order reads well as it is."""
    runs = [run for row in block for run in row]
    long_lines = sum(len(run.text) >= PROSE_CHARACTERS for run in runs)
    split_rows = [row for row in block if len(row) > 1]
    read_downwards = sum(below[0].order < above[-1].order for above, below in pairwise(split_rows))
    return long_lines > 0.6 * len(runs) and read_downwards > 0.7 * (len(split_rows) - 1)


def written(rows: Sequence[Row], tables: Sequence[Sequence[Row]]) -> str:
    """Returns the page's text in the order of the file, with each table where it begins."""
    in_tables = {run for table in tables for row in table for run in row}
    blocks = [(run.order, run.text) for row in rows for run in row if run not in in_tables]
    for table in tables:
        first = min(run.order for row in table for run in row)
        blocks.append((first, "\n".join(_table_lines(table))))
    return "\n".join(text for _, text in sorted(blocks))


def _table_lines(table: Sequence[Row]) -> Iterator[str]:
    columns = _columns(table)
    grid = []
    for row in table:
        cells = [""] * len(columns)
        for run in row:
            place = next(place for place, column in enumerate(columns) if column.overlap(run) >= 0)
            cells[place] += f" {run.text}"
        grid.append(cells)
    _join_headings_to_figures(grid, columns)
    return map(table_row, grid)


def _columns(table: Sequence[Row]) -> list[_Column]:
    """The fullest rows come first, so that a cell that spans two columns does not make one of them."""
    columns: list[_Column] = []
    for row in sorted(table, key=len, reverse=True):
        for run in row:
            met = [column for column in columns if column.overlap(run) >= 0]
            if not met:
                columns.append(_Column(run.left, run.right))
            elif len(met) == 1 and len(row) > 1:
                met[0].left = min(met[0].left, run.left)
                met[0].right = max(met[0].right, run.right)
    return sorted(columns, key=lambda column: column.left)


def _join_headings_to_figures(grid: list[list[str]], columns: list[_Column]) -> None:
    """A heading on the left of its column may not reach over figures on the right, and so look like a column itself."""
    heading, *body = grid
    for place in reversed(range(len(columns) - 1)):
        has_only_a_heading = heading[place] and not any(row[place] for row in body)
        if has_only_a_heading and place + 1 < len(heading) and not heading[place + 1]:
            for row in grid:
                row[place : place + 2] = [row[place] + row[place + 1]]
