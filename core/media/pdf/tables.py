"""Find the tables among a page's rows, and write the page with each cell under its heading."""

from bisect import bisect_right
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import pairwise

from core.media.pdf.letters import MIN_COLUMN_ROWS, RIGHT_TO_LEFT, LetterRun
from core.media.sections import table_row

MAX_ROWS_BETWEEN = 3  # with one run each: the further lines of a long cell
PROSE_CHARACTERS = 22  # in a line of a column of prose
WIDEST_SPACE = 3.5  # in letters' heights, of a justified line
ALIGNED = 0.6  # points
Row = Sequence[LetterRun]


@dataclass
class _Column:
    left: float
    right: float

    def overlap(self, run: LetterRun) -> float:
        return min(self.right, run.right) - max(self.left, run.left)


def arranged(rows: Sequence[Row]) -> tuple[list[Row], list[Sequence[Row]]]:
    """Returns the rows, with prose made whole and put in reading order, and the tables among them."""
    rows = [_without_stretched_spaces(rows, number) for number in range(len(rows))]
    tables: list[Sequence[Row]] = []
    for block in _blocks(rows):
        if not _is_prose_in_columns(rows[block]):
            tables.append(rows[block])
        elif not _is_read_downwards(rows[block]):
            rows[block] = _column_by_column(rows[block])
    return rows, tables


def _without_stretched_spaces(rows: Sequence[Row], number: int) -> Row:
    """A gap between cells goes on in the rows around it. One in a justified line has words above or below it."""
    row = rows[number]
    if len(row) == 1 or any(run.after == "rule" or RIGHT_TO_LEFT.search(run.text) for run in row):
        return row
    around = [other for other in rows[max(number - 3, 0) : number + 4] if other is not row]
    adjacent = [other for other in rows[max(number - 1, 0) : number + 2] if other is not row]
    prose = [run for other in adjacent for run in other if len(run.text) >= PROSE_CHARACTERS]
    if not prose or (len(row) > 2 and any(_has_the_gaps_of(other, row) for other in around)):
        return row
    later_runs = [run for other in around for run in other[1:]]
    lefts = {round(run.left / ALIGNED) for run in later_runs}
    rights = {round(run.right / ALIGNED) for run in later_runs if run.text[-1:].isdigit()}
    middles = {round((run.left + run.right) / 2 / ALIGNED) for run in later_runs}

    def is_aligned(run: LetterRun) -> bool:
        edges = ((run.left, lefts), (run.right, rights), ((run.left + run.right) / 2, middles))
        return any({int(edge / ALIGNED), int(edge / ALIGNED) + 1} & others for edge, others in edges)

    aligned = [is_aligned(run) for run in row[1:]]
    gaps = [run.left - before.right for before, run in pairwise(row)]
    is_loose = len(row) > 4 and sum(aligned) < len(aligned) / 2 and max(gaps) < 2 * min(gaps)  # all are stretched
    whole = [row[0]]
    for run, gap, stays in zip(row[1:], gaps, aligned, strict=True):
        last = whole[-1]
        is_covered = any(other.left < run.left - gap / 2 < other.right for other in prose)
        if run.after == "space" and gap < WIDEST_SPACE * run.height and (is_loose or (is_covered and not stays)):
            text = f"{last.text} {run.text}"
            whole[-1] = replace(last, text=text, right=run.right, is_mended=last.is_mended or run.is_mended)
        else:
            whole.append(run)
    return whole


def _has_the_gaps_of(other: Row, row: Row) -> bool:
    """Whether most of the row's gaps go on through it."""
    starts = [run.left for run in other]

    def goes_on(left: float, right: float) -> bool:
        place = bisect_right(starts, left)
        return 0 < place < len(other) and other[place - 1].right < right

    return sum(goes_on(before.right, run.left) for before, run in pairwise(row)) > 0.7 * (len(row) - 1)


def _blocks(rows: Sequence[Row]) -> list[slice]:
    """A block has two or more rows with several runs, close together."""
    groups: list[list[int]] = []
    for number, row in enumerate(rows):
        if len(row) > 1:
            if not groups or number - groups[-1][-1] > MAX_ROWS_BETWEEN + 1:
                groups.append([])
            groups[-1].append(number)
    return [slice(group[0], group[-1] + 1) for group in groups if len(group) > 1]


def _is_prose_in_columns(block: Sequence[Row]) -> bool:
    """Its lines are long. Either the file has each column whole before the next, or its sentences run on downwards."""
    runs = [run for row in block for run in row]
    if sum(len(run.text) >= PROSE_CHARACTERS for run in runs) <= 0.6 * len(runs):
        return False
    is_wrapped = sum(run.text[:1].islower() for run in runs) > 0.5 * len(runs) and len(block) >= MIN_COLUMN_ROWS
    return _is_read_downwards(block) or (is_wrapped and all(run.after != "rule" for run in runs))


def _is_read_downwards(block: Sequence[Row]) -> bool:
    split_rows = [row for row in block if len(row) > 1]
    read_downwards = sum(below[0].order < above[-1].order for above, below in pairwise(split_rows))
    return read_downwards > 0.7 * (len(split_rows) - 1)


def _column_by_column(block: Sequence[Row]) -> list[Row]:
    columns = _columns(block)
    runs = sorted((run for row in block for run in row), key=lambda run: _place(run, columns))
    orders = dict(zip(runs, sorted(run.order for run in runs), strict=True))
    return [[replace(run, order=orders[run], is_mended=True) for run in row] for row in block]


def _place(run: LetterRun, columns: Sequence[_Column]) -> int:
    return next(place for place, column in enumerate(columns) if column.overlap(run) >= 0)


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
            cells[_place(run, columns)] += f" {run.text}"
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
