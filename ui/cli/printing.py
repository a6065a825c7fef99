"""A run on standard output."""

import re
from collections.abc import Sequence
from pathlib import Path

from PIL import Image
from rich.console import Console
from rich.table import Table
from rich.text import Text

from core.prompt.segments import Preview, Shot
from core.trials.records import Row
from core.trials.run import Run
from core.trials.scores import Score, differing, scores
from ui.cli.terminal import console

LETTERS, DOUBTFUL = "ABCD", 0.5


def _out() -> Console:
    return Console(markup=False, emoji=False, highlight=False, soft_wrap=True)


def _safe(text: str) -> str:
    """A reply or a file's name must not steer the terminal."""
    return re.sub(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]", "\ufffd", text)


def _line(text: str) -> str:
    return _safe(" ".join(text.split()))[:300]


def preview(shown: Preview, save: Path | None) -> None:
    out, shots = _out(), [part for part in shown.parts if isinstance(part, Shot)]
    out.print(f"The prompt, {shown.tokens:,} tokens:", style="bold")
    out.print("".join(_safe(part) if isinstance(part, str) else f"[{part.tokens} tokens]" for part in shown.parts))
    for number, shot in enumerate(shots, 1):
        what = f"Frames at {' and '.join(f'{time:.2f}' for time in shot.times)} s" if shot.times else "Picture"
        out.print(f"{number}. {what}: " + ", ".join(filter(None, [shot.size, f"{shot.tokens:,} tokens"])))
        for count, frame in enumerate(shot.frames if save else (), 1):
            assert save
            save.mkdir(parents=True, exist_ok=True)
            Image.fromarray(frame).save(save / f"{number:03}-{count}.png")


def inspected(run: Run) -> None:
    out, row = _out(), next(run.journal.rows())
    out.print(f"\nThe reply, {row.reply_tokens:,} tokens:", style="bold")
    colours = ["red" if own.probability < DOUBTFUL else "yellow" if own.probability < 0.9 else "" for own in row.pieces]
    out.print(Text.assemble(*((_safe(own.text), colour) for own, colour in zip(row.pieces, colours, strict=True))))
    for own in sorted(row.pieces, key=lambda piece: piece.probability)[:5]:
        others = ", ".join(f"{text!r} {probability:.1%}" for text, probability in own.runners_up[:3])
        out.print(f"  {own.text!r} {own.probability:.1%}; runners-up {others}", style="dim")
    out.print(", ".join(f"{name} {seconds:.3f} s" for name, seconds in row.timings.items() if seconds is not None))
    _remarks(row)


def compared(run: Run) -> None:
    rows, table = list(run.journal.rows(run.slots)), Table(expand=True, show_lines=True)
    for row in rows:
        table.add_column(
            Text(f"{LETTERS[row.variant]}  {_line(run.plan.labels[row.variant])}"), ratio=1, overflow="fold"
        )
    answers = []
    for row in rows:
        other = next((own for own in rows if own is not row and not own.error), row)
        parts = [(_safe(text), "reverse" * differs) for text, differs in differing(row.answer, other.answer)]
        answers.append(Text(_safe(row.error), "red") if row.error else Text.assemble(*parts))
    if any(row.reasoning for row in rows):
        table.add_row(*(Text(_safe(row.reasoning), "dim") for row in rows))
    table.add_row(*answers)
    table.add_row(*(Text("\n".join([_figures(row), *map(_line, row.notes)])) for row in rows))
    Console(emoji=False, highlight=False).print(table)


def _figures(row: Row) -> str:
    tokens = f"{row.prompt_tokens:,} tokens in, {row.reply_tokens:,} out"
    return f"{tokens}\n{row.seconds:.2f} s, {row.tokens_per_second} tokens/s"


def batched(run: Run) -> None:
    failed = [slot for slot, entry in run.journal.entries.items() if entry.failed]
    for row in run.journal.rows(failed[:10]):
        console.print(f"{_line(row.file)}: {_line(row.error or '')}", style="red")
    counts = f"{run.kept:,} were done already, " * bool(run.kept) + f"{len(failed):,} have an error"
    console.print(f"{run.record.done:,} rows are in {run.journal.path}: {counts}.")
    if run.set_aside:
        console.print(
            f"{run.set_aside:,} rows for other files or settings were moved to {run.journal.old}.", style="yellow"
        )


def tested(run: Run, own: Sequence[Score], *, held_against: bool) -> None:
    out = _out()
    names = [f"{LETTERS[at]} ({_line(label)}): " * (len(own) > 1) for at, label in enumerate(run.plan.labels)]
    for passing in (False, True):
        for row in run.journal.rows(run.slots):
            score = own[row.variant]
            if bool(row.passed) == passing and (not passing or row.case in score.mended):
                word = "MENDED" if passing else "BROKE" if row.case in score.broke else "FAIL"
                case = " · ".join(filter(None, [_line(row.file), _line(row.question)]))
                out.print(Text.assemble((word, "green" if passing else "red"), f" {names[row.variant]}{case}"))
                if not passing:
                    out.print(f"  expected ({row.check}): {_line(row.expected or '')}")
                    out.print(
                        f"  error: {_line(row.error)}"
                        if row.error
                        else f"  answer: {_line(row.answer)}\n  {_line(row.why or '')}"
                    )
    for name, score in zip(names, own, strict=True):
        low, high = score.interval
        since = f" Since the earlier run, {len(score.broke)} broke and {len(score.mended)} mended." * held_against
        rate = f"{score.passed:,} of {score.judged:,} pass: {score.rate:.1%} (95% interval {low:.1%} to {high:.1%})"
        out.print(f"{name}{rate}, {score.seconds:.2f} s a case.{since}", style="bold")
    for note in dict.fromkeys(note for row in run.journal.rows() for note in row.notes):
        console.print(_line(note), style="yellow")


def any_run(run: Run) -> None:
    if run.plan.kind == "suite":
        tested(run, scores(run), held_against=False)
    else:
        {"inspect": inspected, "compare": compared, "batch": batched}[run.plan.kind](run)


def _remarks(row: Row) -> None:
    for note in filter(None, [*row.notes, row.error]):
        console.print(_line(note), style="yellow")
