"""A run as HTML: what the Bench tab shows, and the report that stands alone."""

import contextlib
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import islice
from typing import Any

from markupsafe import Markup

from core.bench.changes import NO_COUNTERPART, Change, Earlier, Since, changes
from core.bench.inputs import Task
from core.bench.records import Row
from core.bench.run import BenchRun
from core.bench.scores import Score, marked_rows, scores
from core.bench.sheet import Sheet
from core.bench.templates import TEMPLATES
from core.media.documents import contents_of
from core.media.thumbnails import thumbnail
from core.reply.marks import Mark, marked_picture
from core.request.errors import MediaError
from core.system.paths import ASSETS

PAGE_ROWS = 50
SMALL = 96
LARGE = 640
LEGIBLE = 1280  # for reading a receipt beside its row
Address = Callable[[int, int], str]
"""Of a task's picture: from the task's number, and the longest side."""


@dataclass(frozen=True)
class ReportCell:
    """One case under one variant."""

    row: Row | None
    state: str  # done, writing or waiting
    change: Change | None = None


def picture_of(run: BenchRun, number: int, side: int) -> str:
    """A data URL; empty if there is nothing to show. Of several files, it is the one that boxes refer to."""
    if attachments := run.files_as_run(run.tasks[number]):
        with contextlib.suppress(MediaError):
            pictures = [attachment for attachment in attachments if contents_of(attachment).is_one_picture]
            return thumbnail((pictures or attachments)[-1], side) or ""
    return ""


def run_html(run: BenchRun, address: Address, earlier: Earlier | None = None, page: int | None = None) -> str:
    """Without a page, it has every row."""
    if run.plan.is_table:
        return TEMPLATES.get_template("table.html").render(
            sheet=Sheet(run), record=run.shown_record, thumbnail=lambda number: address(number, SMALL)
        )
    rates = scores(run) if run.plan.kind == "suite" else []
    since = changes(run, earlier) if earlier else {}
    numbered = list(enumerate(run.tasks))
    if rates:
        numbered.sort(key=lambda item: _urgency(run, item[1], since))
    shown = numbered if page is None else islice(numbered, page * PAGE_ROWS, (page + 1) * PAGE_ROWS)
    variants = range(len(run.plan.variants))
    sheet = Sheet(run) if run.plan.kind == "batch" else None

    def cell(variant: int, number: int) -> ReportCell:
        slot = variant, run.tasks[number].id
        if pending := run.pending.get(slot):
            reply = pending.loop.reply
            return ReportCell(
                pending.row.model_copy(update={"reasoning": reply.reasoning, "answer": reply.answer}), "writing"
            )
        row = sheet.row(number) if sheet else run.journal.row(slot)
        return ReportCell(
            row, "done" if row else "waiting", since[variant].cases.get(slot[1]) if variant in since else None
        )

    return TEMPLATES.get_template(f"{run.plan.kind}.html").render(
        run=run,
        record=run.shown_record,
        lines=((number, task, [cell(at, number) for at in variants]) for number, task in shown),
        errors=sum(entry.failed for entry in list(run.journal.entries.values())),
        scores=rates,
        held_against=earlier is not None,
        since=since,
        no_counterpart=NO_COUNTERPART,
        plot=_plot(rates),
        thumbnail=lambda number: address(number, SMALL),
        picture=lambda number: address(number, LARGE),
        marked=lambda number, row: _marked(address(number, LARGE), row),
        marked_rows=marked_rows,
    )


def report(run: BenchRun, earlier: Earlier | None = None) -> str:
    """One file, which fetches nothing and runs no script."""
    colours, *styles = (
        (ASSETS / "page" / f"{name}.css").read_text("utf-8") for name in ("colours", "marks", "results")
    )
    dark = f"@media (prefers-color-scheme: dark) {{ {colours.replace('body.dark', 'body')} }}"
    body = run_html(run, partial(picture_of, run), earlier)
    if run.preview_path.exists():
        body += run.preview_path.read_text("utf-8")
    return TEMPLATES.get_template("report.html").render(
        run=run, style=Markup("\n".join([colours, dark, *styles])), body=Markup(body)
    )


def _urgency(run: BenchRun, task: Task, since: Mapping[int, Since]) -> tuple[bool, ...]:
    """What broke comes first, then other failures, then whatever else has changed."""
    entries = (run.journal.entries.get((number, task.id)) for number in range(len(run.plan.variants)))
    failed = any(entry and not entry.passed for entry in entries)
    changed = {variant.cases[task.id] for variant in since.values() if task.id in variant.cases}
    return "broke" not in changed, not failed, not changed


def _marked(address: str, row: Row) -> Markup:
    if not (row.size and row.boxes and address):
        return Markup()
    sides = row.size * 2
    marks = [Mark(box.label, *(at / side for at, side in zip(box.pixels, sides, strict=True))) for box in row.boxes]
    return Markup(marked_picture(address, row.file, row.size, marks))


def _plot(rates: Sequence[Score]) -> dict[str, Any] | None:
    """The time axis: round steps, the last of them past the slowest variant."""
    if len(rates) < 2 or not (slowest := max(score.seconds for score in rates)):
        return None
    power = 10 ** math.floor(math.log10(slowest / 4))
    step = next(times * power for times in (1, 2, 5, 10, 20) if times * power * 5 > slowest * 1.1)
    ticks = [step * number for number in range(math.floor(slowest * 1.1 / step) + 2)]
    return {"ticks": ticks, "end": ticks[-1]}
