"""A run on standard output."""

import re
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path

from PIL import Image
from rich.console import Console
from rich.table import Table
from rich.text import Text

from core.bench.changes import NO_COUNTERPART, Since
from core.bench.plans import LETTERS
from core.bench.records import Row
from core.bench.run import BenchRun
from core.bench.scores import Stretch, marked_rows, scores
from core.bench.sheet import Sheet
from core.bench.wording import counted, percent
from core.prompt.segments import Preview, Shot
from ui.cli.terminal import console

DOUBTFUL = 0.5


def _out() -> Console:
    return Console(markup=False, emoji=False, highlight=False, soft_wrap=True)


def _safe(text: str) -> str:
    """A reply or a file's name must not steer the terminal."""
    return re.sub(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]", "\ufffd", text)


def _line(text: str) -> str:
    return _safe(" ".join(text.split()))[:300]


def preview(shown: Preview, save: Path | None) -> None:
    out = _out()
    shots = [part for part in shown.parts if isinstance(part, Shot)]
    out.print(f"The prompt, {shown.tokens:,} tokens:", style="bold")
    out.print("".join(_safe(part) if isinstance(part, str) else f"[{part.tokens} tokens]" for part in shown.parts))
    for number, shot in enumerate(shots, 1):
        what = f"Frames at {' and '.join(f'{time:.2f}' for time in shot.times)} s" if shot.times else "Picture"
        out.print(f"{number}. {what}: " + ", ".join(filter(None, [shot.size, f"{shot.tokens:,} tokens"])))
        for count, frame in enumerate(shot.frames if save else (), 1):
            assert save
            save.mkdir(parents=True, exist_ok=True)
            Image.fromarray(frame).save(save / f"{number:03}-{count}.png")


def inspected(run: BenchRun) -> None:
    out = _out()
    row = next(run.journal.rows())
    out.print(f"\nThe reply, {row.reply_tokens:,} tokens:", style="bold")
    colours = [
        "red" if piece.probability < DOUBTFUL else "yellow" if piece.probability < 0.9 else "" for piece in row.pieces
    ]
    out.print(Text.assemble(*((_safe(piece.text), colour) for piece, colour in zip(row.pieces, colours, strict=True))))
    for doubtful in sorted(row.pieces, key=lambda piece: piece.probability)[:5]:
        others = ", ".join(f"{text!r} {probability:.1%}" for text, probability in doubtful.runners_up[:3])
        out.print(f"  {doubtful.text!r} {doubtful.probability:.1%}; runners-up {others}", style="dim")
    out.print(", ".join(f"{name} {seconds:.3f} s" for name, seconds in row.timings.items() if seconds is not None))
    _notes([*row.notes, row.error])


def compared(run: BenchRun) -> None:
    rows = list(run.journal.rows(run.slots))
    table = Table(expand=True, show_lines=True)
    for row in rows:
        table.add_column(
            Text(f"{LETTERS[row.variant]}  {_line(run.plan.labels[row.variant])}"), ratio=1, overflow="fold"
        )
    marked = marked_rows(rows)
    answers = [Text(_safe(row.error), "red") if row.error else _marked(marked[row.variant]) for row in rows]
    if any(row.reasoning for row in rows):
        table.add_row(*(Text(_safe(row.reasoning), "dim") for row in rows))
    table.add_row(*answers)
    table.add_row(*(Text("\n".join([_figures(row), *map(_line, row.notes)])) for row in rows))
    Console(emoji=False, highlight=False).print(table)


def _marked(stretches: Sequence[Stretch]) -> Text:
    """What is left out stands between [- and -], as in a word diff, so that it shows without colour too."""
    text = Text()
    for words, kind in stretches:
        if kind == "omitted":
            text.append(f" [-{_line(words)}-]", "red")
        else:
            text.append(_safe(words), "reverse" if kind == "different" else None)
    return text


def _figures(row: Row) -> str:
    tokens = f"{row.prompt_tokens:,} tokens in, {row.reply_tokens:,} out"
    return f"{tokens}\n{row.seconds:.2f} s, {row.tokens_per_second} tokens/s"


def batched(run: BenchRun) -> None:
    failed = [slot for slot, entry in run.journal.entries.items() if entry.failed]
    for row in run.journal.rows(failed[:10]):
        console.print(f"{_line(row.file)}: {_line(row.error or '')}", style="red")
    counts = f"{len(failed):,} with an error"
    if run.kept:
        counts = f"{run.kept:,} were done already, {counts}"
    console.print(f"{run.record.done:,} rows are in {run.journal.path}: {counts}.")
    if run.plan.is_table:
        _table_remarks(Sheet(run))
    if run.set_aside:
        console.print(
            f"{run.set_aside:,} rows for other files or settings were moved to {run.journal.old}.", style="yellow"
        )


def _table_remarks(sheet: Sheet) -> None:
    unsure = sum(cell.unsure for _, _, cell in sheet.distinct_cells())
    if unsure:
        console.print(f"The model was unsure of {counted(unsure, 'cell')}: the column unsure names them.")
    _notes(note for row in sheet.run.journal.rows() for note in row.notes)


def tested(run: BenchRun, since: Mapping[int, Since] | None) -> None:
    """`since` has the changes for each variant, if there is an earlier run."""
    out = _out()
    several = len(run.plan.variants) > 1
    names = [f"{LETTERS[at]} ({_line(label)}): " if several else "" for at, label in enumerate(run.plan.labels)]
    for row in sorted(run.journal.rows(run.slots), key=lambda row: bool(row.passed)):
        change = since[row.variant].cases.get(row.case) if since and row.variant in since else None
        if row.passed and change not in ("mended", "edited"):
            continue
        word = "PASS" if row.passed else "FAIL"
        if change:
            word = change.upper() if change in ("broke", "mended") else f"{word} ({change})"
        case = " · ".join(filter(None, [_line(row.file), _line(row.question)]))
        out.print(Text.assemble((word, "green" if row.passed else "red"), f" {names[row.variant]}{case}"))
        if not row.passed:
            out.print(f"  expected ({row.check}): {_line(row.expected or '')}")
            if row.error:
                out.print(f"  error: {_line(row.error)}")
            else:
                out.print(f"  answer: {_line(row.answer)}\n  {_line(row.why or '')}")
    for number, score in enumerate(scores(run)):
        rate, low, high = (percent(share, 1) for share in (score.rate, *score.interval))
        told = f"{score.passed:,} of {score.judged:,} pass: {rate} (95% interval {low} to {high})"
        told += f", {score.seconds:.2f} s a case."
        if since is not None:
            told += f" {_safe(str(since.get(number, NO_COUNTERPART)))}."
        out.print(names[number] + told, style="bold")
    _notes(note for row in run.journal.rows() for note in row.notes)


def any_run(run: BenchRun) -> None:
    if run.plan.kind == "suite":
        tested(run, None)
    else:
        {"inspect": inspected, "compare": compared, "batch": batched}[run.plan.kind](run)


def _notes(notes: Iterable[str | None]) -> None:
    for note in filter(None, dict.fromkeys(notes)):
        console.print(_line(note), style="yellow")
