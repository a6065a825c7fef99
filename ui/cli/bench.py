"""The test bench's commands: `mull inspect`, `compare`, `batch`, `test` and `repeat`."""

import contextlib
import re
import shutil
import signal
import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Annotated, Any

import typer

from core.bench import exports
from core.bench.changes import Earlier, changes
from core.bench.corrections import Affixes
from core.bench.extraction.columns import EXAMPLE as EXAMPLE_COLUMNS
from core.bench.extraction.columns import parse_columns
from core.bench.extraction.proposal import propose_columns
from core.bench.inputs import printable
from core.bench.plans import Asker, plan_for, repeated, with_model
from core.bench.records import Case, Journal, Kind, RunPlan, RunRecord, record_path
from core.bench.report import report as report_of
from core.bench.run import BenchRun
from core.bench.scores import departures, scores
from core.bench.service import EXAMPLE, bench_service_of
from core.bench.sheet import Sheet
from core.bench.spreadsheets import write_xlsx
from core.bench.suites import read_suite
from core.bench.variant import Variant
from core.bench.wording import percent
from core.engine.manager import ModelManager
from core.media.documents import contents_of
from core.request.errors import MullError, RequestError
from core.request.request import Attachment
from core.system.paths import scratch
from core.system.settings import ModelSettings, ToolSettings
from core.tools.servers import Servers
from ui.cli import printing
from ui.cli.ask import check_order
from ui.cli.flags import with_flags
from ui.cli.terminal import console, fail, load, progress_bar
from ui.cli.variants import AskingSettings

LOG_SECONDS = 30  # between lines of progress, where there is no terminal for a bar
bench = typer.Typer()
Question = Annotated[str, typer.Argument(help="What to ask.")]
Files = Annotated[list[Path] | None, typer.Argument(help="Pictures, videos and documents.", show_default=False)]
Variants = Annotated[
    list[str] | None, typer.Option(help="Settings that differ, such as think=off or model=demo,seed=2. Up to four.")
]
Report = Annotated[Path | None, typer.Option(help="Write one self-contained HTML file.")]
Table = Annotated[Path | None, typer.Option(help="Write the rows as CSV too.")]
Copy = Annotated[Path | None, typer.Option(help="Write the rows as JSON Lines, and the run's record beside them.")]


@bench.command()
@with_flags
def inspect(
    model: ModelSettings,
    asking: AskingSettings,
    question: Question,
    files: Files = None,
    save: Annotated[Path | None, typer.Option(help="A folder for each picture or frame, as it is fed.")] = None,
    run: Annotated[bool, typer.Option(help="Also answer, with times and each token's probability.")] = True,
    report: Report = None,
    out: Copy = None,
) -> None:
    """Show exactly what the model gets, and how its reply goes."""
    plan = _one_case("inspect", question, files or [], asking.variants())
    if not run and (report or out):
        raise RequestError("--report and --out need a reply: leave out --no-run.")
    with _working(model, asking, report, out, read=files or []) as asker:
        load(asker.manager)
        printing.preview(asker.preview(plan), save)
        if run:
            printing.inspected(done := _run(plan, asker, out))
            if report:
                report.write_text(report_of(done), "utf-8")


@bench.command()
@with_flags
def compare(
    model: ModelSettings,
    asking: AskingSettings,
    question: Question,
    files: Files = None,
    variant: Variants = None,
    report: Report = None,
    out: Copy = None,
) -> None:
    """Ask one question under up to four variants: by default with thinking and without, or at two temperatures."""
    differences = variant or ["think=auto", "think=off"]
    if len(differences) == 1:  # it is held against the settings as they are given
        differences = ["", *differences]
    plan = _one_case("compare", question, files or [], asking.variants(differences))
    with _working(model, asking, report, out, read=files or []) as asker:
        if not variant:
            load(asker.manager)
            first = plan.variants[0]
            plan = _one_case("compare", question, files or [], [first, first.contrasted(asker.manager.engine.info)])
        printing.compared(done := _run(plan, asker, out))
        _export(done, report)


@bench.command()
@with_flags
def batch(
    model: ModelSettings,
    asking: AskingSettings,
    folder: Annotated[Path, typer.Argument(help="Each file in it and below it is asked about.")],
    prompt: Annotated[str, typer.Option(help="What to ask about each file.")] = "",
    columns: Annotated[str | None, typer.Option(help=f"Fill a table with these, such as: {EXAMPLE_COLUMNS}")] = None,
    propose: Annotated[bool, typer.Option("--propose-columns", help="Print columns for the first files.")] = False,
    out: Annotated[Path, typer.Option(help="A row for each file; run again to resume.")] = Path("results.jsonl"),
    csv: Table = None,
    xlsx: Annotated[Path | None, typer.Option(help="Write the rows as an Excel workbook too.")] = None,
    coco: Annotated[Path | None, typer.Option(help="Write the answers' boxes in COCO's form.")] = None,
    captions: Annotated[bool, typer.Option("--captions", help="Write each answer in a .txt beside its file.")] = False,
    overwrite: Annotated[bool, typer.Option("--overwrite", help="Replace captions that others wrote.")] = False,
    prefix: Annotated[str, typer.Option(help="Text to put before each caption.")] = "",
    suffix: Annotated[str, typer.Option(help="Text to put after each caption.")] = "",
    report: Report = None,
) -> None:
    """Ask one question about every file in a folder, or fill a table from them."""
    if not folder.is_dir():
        raise RequestError(f"There is no folder {folder}: name one that holds the files.")
    if out.suffix.lower() in (".csv", ".xlsx", ".html"):
        raise RequestError(f"--out is JSON Lines: name it .jsonl, and give {out} as --csv, --xlsx or --report.")
    for flag, given in {"--overwrite": overwrite, "--prefix": prefix, "--suffix": suffix}.items():
        if given and not captions:
            raise RequestError(f"{flag} is about captions: add --captions, or leave it out.")
    if propose:
        if prompt or columns or captions or csv or xlsx or coco or report:
            raise RequestError("--propose-columns only prints columns: run it alone, and give them as --columns.")
        _propose_columns(model, asking, folder)
        return
    if columns is not None:
        parse_columns(columns)
        if captions or coco:
            raise RequestError("A table has no captions or boxes: leave out --columns, or --captions and --coco.")
    elif not prompt:
        raise RequestError(f'There is nothing to ask: give --prompt TEXT, or --columns "{EXAMPLE_COLUMNS}".')
    case = Case(question=prompt, columns=columns or "")
    plan = plan_for("batch", printable(str(folder)), folder, [case], asking.variants())
    if asking.seed == -1:
        plan = _with_unfinished_seed(plan, out)
    with _working(model, asking, out, csv, xlsx, coco, report) as asker:
        outputs = tuple(str(path.resolve()) for path in (out, csv, xlsx, coco, report) if path)
        done = _carried_out(BenchRun(plan.model_copy(update={"outputs": outputs}), out), asker)
        printing.batched(done)
        _export(done, report, csv)
        if xlsx:
            write_xlsx(Sheet(done), xlsx)
        if coco:
            exports.write_coco(done, coco)
        if captions:
            told = exports.write_captions(done, overwrite=overwrite, affixes=Affixes(prefix=prefix, suffix=suffix))
            console.print(told.replace("text.", "text: see --overwrite."))


def _propose_columns(model: ModelSettings, asking: AskingSettings, folder: Path) -> None:
    with _working(model, asking) as asker:
        load(asker.manager)
        print(propose_columns(asker, folder, asking.variants()[0]))


@bench.command("test")
@with_flags
def run_suite(
    model: ModelSettings,
    asking: AskingSettings,
    suite: Annotated[Path, typer.Argument(help="A CSV, Excel or JSON Lines file of cases, or example.")],
    threshold: Annotated[str, typer.Option(help="Fail under this pass rate: 0.9 or 90%.")] = "100%",
    variant: Variants = None,
    against: Annotated[Path | None, typer.Option(help="An earlier --out; by default, the suite's last run.")] = None,
    report: Report = None,
    csv: Table = None,
    out: Copy = None,
) -> None:
    """Run a suite of cases. The exit status is 1 if a variant passes too few."""
    least = _share(threshold)
    suite = EXAMPLE if str(suite) == "example" and not suite.is_file() else suite
    cases = read_suite(suite)
    place = printable(str(suite.resolve()))
    plan = plan_for("suite", printable(suite.stem), suite.parent, cases, asking.variants(variant or []), place)
    if against and not against.is_file():
        raise RequestError(f"There is no file {against}: name the --out of an earlier run.")
    with _working(model, asking, report, csv, out, read=[suite]) as asker:
        service = bench_service_of("")
        earlier = _named_earlier(against) if against else None
        done = _run(plan, asker, out)
        kept = (Earlier(Journal(service.rows(name)), record) for name, record in service.earlier(done.record).items())
        earlier = earlier or next(kept, None)
        printing.tested(done, changes(done, earlier) if earlier else None)
        _export(done, report, csv, earlier)
    if (worst := min(score.rate for score in scores(done))) < least - 1e-9:
        fail(f"A pass rate of {percent(worst, 1, apart_from=least)} is under the threshold of {least * 100:g}%.")


@bench.command()
@with_flags
def repeat(
    model: ModelSettings,
    tools: ToolSettings,
    record: Annotated[Path, typer.Argument(help="A .run.json file.")],
    folder: Annotated[Path | None, typer.Option(help="Where the run's files are now.")] = None,
    report: Report = None,
    out: Copy = None,
) -> None:
    """Run again from a record: the same model, settings and seed."""
    old = RunRecord.read(record := record_path(record) if record.suffix == ".jsonl" else record)
    plan = repeated(old)
    rows = record.with_name(record.name.removesuffix(".run.json") + ".jsonl")
    if not (folder := folder or Path(plan.folder)).is_dir() and plan.has_files:
        raise RequestError(f"There is no folder {folder}: say where the files are with --folder.")
    if model.model:
        plan = with_model(plan, model.model)
    elif used := old.used.get(0):
        given = {name: getattr(model, name) for name in model.model_fields_set}
        recorded: dict[str, Any] = used.loading | {"model": used.settings.model}
        model = ModelSettings(**recorded | given)
    with _working(model, tools, report, out, read=[record]) as asker:
        original = BenchRun(
            old.plan, shutil.copyfile(rows, scratch() / "old.jsonl") if rows.is_file() else scratch() / "none"
        )
        original.record = old
        done = _run(plan.model_copy(update={"folder": str(folder.resolve())}), asker, out)
        printing.any_run(done)
        _export(done, report)
        for note in departures(done, original):
            console.print(note, style="yellow")


def _with_unfinished_seed(plan: RunPlan, out: Path) -> RunPlan:
    """Take the seed that was drawn when this batch began, if it was cut off and is the same in all else."""
    with contextlib.suppress(RequestError):  # there is no such record
        old = RunRecord.read(record_path(out))
        variant = plan.variants[0].changed({"seed": old.plan.variants[0].sampling.seed})
        if old.done < old.total and (old.plan.cases, old.plan.variants) == (plan.cases, (variant,)):
            return plan.model_copy(update={"variants": (variant,)})
    return plan


def _named_earlier(rows: Path) -> Earlier:
    journal = Journal(shutil.copyfile(rows, scratch() / "earlier.jsonl"))  # --out may be the same file
    if record_path(rows).is_file():
        return Earlier(journal, RunRecord.read(record_path(rows)))
    if len({variant for variant, _ in journal.entries}) > 1:
        console.print(
            f"Only its record tells the variants of {rows} apart: put {record_path(rows)} back.", style="yellow"
        )
    return Earlier(journal, None)


def _one_case(kind: Kind, question: str, files: Sequence[Path], variants: Sequence[Variant]) -> RunPlan:
    check_order(question, files)
    for file in files:
        contents_of(Attachment.from_path(file))  # a wrong file is reported before the wait for a model
    case = Case(file=" | ".join(printable(str(file.resolve())) for file in files), question=question)
    return plan_for(kind, printable(", ".join(file.name for file in files) or question[:100]), Path(), [case], variants)


def _share(text: str) -> float:
    number = re.fullmatch(r"(\d+\.?\d*|\.\d+) ?(%?)", text.strip().replace(",", "."))
    if not number or float(number[1]) > 100:
        raise RequestError(f"--threshold cannot be {text}: write it as 0.9 or 90%.")
    return float(number[1]) / (100 if number[2] or float(number[1]) > 1 else 1)


@contextlib.contextmanager
def _working(
    model: ModelSettings, tools: ToolSettings, *outputs: Path | None, read: Sequence[Path] = ()
) -> Iterator[Asker]:
    taken = [path.resolve() for path in read]
    try:
        for path in filter(None, outputs):  # so that a slip shows before the work
            path.parent.mkdir(parents=True, exist_ok=True)
            if path.is_dir():
                raise RequestError(f"{path} is a folder: name a file.")
            if path.resolve() in taken:
                raise RequestError(f"{path} is named twice, and would be overwritten: give each output its own name.")
            taken.append(path.resolve())
        with contextlib.closing(ModelManager(model)) as manager, contextlib.closing(Servers(tools)) as servers:
            yield Asker(manager, servers=servers)
    except OSError as error:
        raise MullError(f"{error.filename or 'A file'} cannot be written ({error.strerror}): name another.") from error


def _run(plan: RunPlan, asker: Asker, out: Path | None) -> BenchRun:
    """It is kept with the page's runs."""
    held = out and out.is_file() and out.stat().st_size
    if out and held and not (record_path(out).is_file() and RunRecord.read(record_path(out)).plan.kind == plan.kind):
        raise RequestError(f"{out} holds something else than an earlier run of this kind: name another, or delete it.")
    service = bench_service_of("")
    done = _carried_out(BenchRun(plan, service.rows(service.new_run())), asker)
    if out:
        exports.write_jsonl(done, out)
        shutil.copyfile(record_path(done.journal.path), record_path(out))
    return done


def _carried_out(run: BenchRun, asker: Asker) -> BenchRun:
    manager = asker.manager
    if run.tasks and not manager.status.model and not all(variant.model for variant in run.plan.variants):
        load(manager)
    thread = run.start(asker)
    told = time.monotonic()
    before = signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        with progress_bar() as show:
            while run.running:
                show(run.progress)
                if not console.is_terminal and time.monotonic() > told + LOG_SECONDS:
                    console.print(run.progress.stage)
                    told = time.monotonic()
                time.sleep(0.05)
    except KeyboardInterrupt:
        run.stop()
        thread.join(10)
        hint = " The same command resumes." if run.plan.kind == "batch" else ""
        console.print(f"Stopped at {run.progress.stage}.{hint}")
        raise typer.Exit(130) from None
    finally:
        signal.signal(signal.SIGTERM, before)
    if run.record.problem:
        raise MullError(run.record.problem)
    return run


def _export(run: BenchRun, report: Path | None, table: Path | None = None, earlier: Earlier | None = None) -> None:
    if report:
        report.write_text(report_of(run, earlier), "utf-8")
    if table:
        exports.write_csv(run, table)
