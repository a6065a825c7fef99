"""How smoothly a long table scrolls in Chromium, and how long a correction takes: python -m benchmarks.grid"""

import argparse
import shutil
import statistics
import tempfile
import time
from pathlib import Path

from PIL import Image
from playwright.sync_api import sync_playwright

from benchmarks.process import running
from core.bench.inputs import digests
from core.bench.plans import plan_for
from core.bench.records import Case, Row, record_path
from core.bench.run import BenchRun
from core.bench.service import bench_service_of
from core.bench.variant import Variant

_SCROLL = """async (grid) => {
    const frame = () => new Promise(requestAnimationFrame);
    const gaps = [];
    for (let before = await frame(); grid.scrollTop + grid.clientHeight < grid.scrollHeight - 1; ) {
        grid.scrollTop += 200;
        const now = await frame();
        gaps.push(now - before);
        before = now;
    }
    return gaps;
}"""


def write_table(home: Path, count: int) -> None:
    """Stores a finished run of made-up rows, each with a picture of its own."""
    bench_service = bench_service_of("", home)
    folder = bench_service.tray(bench_service.new_tray())
    for number in range(count):
        Image.new("RGB", (320, 480), (number % 256, number // 256, 200)).save(folder / f"{number}.png")
    plan = plan_for("batch", "Long table", folder, [Case(columns="shop, date, total, paid: yes/no")], [Variant()])
    run = BenchRun(plan, bench_service.rows(bench_service.new_run()))
    run.journal.add(
        Row(
            file=task.file,
            case=task.id,
            sha256=digests(run.inputs.attachments(task)),
            parsed={"shop": f"Shop {number}", "date": "4 May 2026", "total": number / 4, "paid": True},
            probabilities={"total": [0.1 + number % 90 / 100]},
        )
        for number, task in enumerate(run.tasks)
    )
    record_path(run.journal.path).write_text(run.record.model_copy(update={"done": count}).model_dump_json())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=2000)
    rows = parser.parse_args().rows
    with tempfile.TemporaryDirectory() as home, sync_playwright() as playwright:
        write_table(Path(home), rows)
        with running(MULL_HOME=home) as server:
            program = shutil.which("chromium-headless-shell") or shutil.which("chromium")
            page = playwright.chromium.launch(executable_path=program, args=["--disable-gpu"]).new_page()
            page.goto(server.address)
            page.get_by_role("tab", name="Bench").click()
            page.get_by_role("tab", name="Runs").click()
            started = time.perf_counter()
            page.get_by_role("button", name="Long table").first.click()
            page.get_by_role("gridcell").first.wait_for()
            print(f"{rows:,} rows open in {time.perf_counter() - started:.2f} s")
            page.wait_for_timeout(1500)  # the view scrolls to the grid, and the first pictures come
            gaps = page.get_by_role("grid").evaluate(_SCROLL)
            late = sum(gap > 25 for gap in gaps)
            print(f"{len(gaps)} frames: median {statistics.median(gaps):.1f} ms, most {max(gaps):.0f}, {late} late")
            page.get_by_role("grid").focus()
            page.keyboard.type("5")
            with page.expect_response("**/correct"):
                started = time.perf_counter()
                page.keyboard.press("Enter")
            print(f"A correction is saved in {time.perf_counter() - started:.2f} s")


if __name__ == "__main__":
    main()
