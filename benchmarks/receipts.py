"""How well the marks on unsure cells find the wrong ones: python -m benchmarks.receipts FOLDER --model MODEL

It draws receipts with known values into the folder, has `mull batch` read them, and counts. Other flags go to Mull.
"""

import argparse
import datetime
import random
import subprocess
from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw, ImageFilter, ImageFont

from benchmarks.process import APP
from core.bench.extraction.values import Value
from core.bench.run import BenchRun
from core.bench.sheet import UNSURE_BELOW, Cell, Sheet

COLUMNS = "shop, date, total"
_FIRST_WORDS = ["Amber", "Birch", "Copper", "Harbour", "Juniper", "Lantern", "Maple", "Quarry", "Saffron", "Willow"]
_SECOND_WORDS = ["Bakery", "Books", "Cafe", "Deli", "Garage", "Hardware", "Market", "Pharmacy"]
_GOODS = ["Bread", "Batteries", "Coffee", "Notebook", "Soap", "Tea", "Apples", "Tape", "Cheese", "Candles"]
_DATE_FORMS = ["%Y-%m-%d", "%d %b %Y", "%B %d, %Y"]
UNDATED_SHARE = 0.15


def draw_receipt(path: Path, seed: int) -> dict[str, Value]:
    """Returns its values. Some have no date, and all are more or less tilted, blurred and grainy."""
    chance = random.Random(seed)
    shop = f"{chance.choice(_FIRST_WORDS)} {chance.choice(_SECOND_WORDS)}"
    date = datetime.date(2025, 1, 1) + datetime.timedelta(chance.randrange(700))
    is_dated = chance.random() > UNDATED_SHARE
    cents = {good: chance.randrange(80, 2500) for good in chance.sample(_GOODS, chance.randint(2, 5))}
    lines = [(f"Date: {date.strftime(chance.choice(_DATE_FORMS))}", ""), ("", "")] if is_dated else []
    lines += [(good, f"{price / 100:.2f}") for good, price in cents.items()]
    lines += [("", ""), ("TOTAL", f"{sum(cents.values()) / 100:.2f}"), ("", ""), ("Thank you", "")]

    size = chance.randint(15, 24)
    paper = Image.new("L", (420, 560), 250)
    pen = ImageDraw.Draw(paper)
    pen.text((210, 50), shop, font=ImageFont.load_default(size + 8), fill=20, anchor="mm")
    for number, (left, right) in enumerate(lines):
        pen.text((40, 110 + number * 36), left, font=ImageFont.load_default(size), fill=30)
        pen.text((380, 110 + number * 36), right, font=ImageFont.load_default(size), fill=30, anchor="ra")
    tilted = paper.rotate(chance.uniform(-4, 4), Image.Resampling.BICUBIC, expand=True, fillcolor=150)
    blurred = tilted.filter(ImageFilter.GaussianBlur(chance.uniform(0, 2.2)))
    grainy = np.random.default_rng(seed).normal(np.asarray(blurred), 6)
    Image.fromarray(grainy.clip(0, 255).astype(np.uint8)).save(path, quality=70)
    return {"shop": shop, "date": date.isoformat() if is_dated else None, "total": sum(cents.values()) / 100}


def _is_right(value: Value, truth: Value) -> bool:
    return str(value).casefold() == str(truth).casefold()


def _share(cells: list[Cell], below: float) -> str:
    marked = sum(cell.certainty < below for cell in cells)
    return f"{marked} of {len(cells)} ({marked / max(len(cells), 1):.0%})"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--count", type=int, default=60)
    parser.add_argument("--first-seed", type=int, default=0)
    arguments, flags = parser.parse_known_args()
    pictures = arguments.folder / "receipts"
    pictures.mkdir(parents=True, exist_ok=True)
    seeds = range(arguments.first_seed, arguments.first_seed + arguments.count)
    truths = {f"{seed}.jpg": draw_receipt(pictures / f"{seed}.jpg", seed) for seed in seeds}
    rows = arguments.folder / "results.jsonl"
    subprocess.run([*APP, "batch", str(pictures), "--columns", COLUMNS, "--out", str(rows), *flags], check=True)

    sheet = Sheet(BenchRun.read(rows))
    right: list[Cell] = []
    wrong: list[Cell] = []
    absent: list[Cell] = []
    lost = 0
    for (line,) in sheet.files():
        for column, cell in zip(sheet.columns, line.cells, strict=True):
            truth = truths[line.row.file][column.name]
            (right if _is_right(cell.value, truth) else wrong).append(cell)
            lost += truth is not None and _is_right(cell.model.guess, truth)
            if truth is None:
                absent.append(cell)
    for below in (0.5, 0.6, 0.7, 0.8, 0.9):
        in_use = ", as in Mull" if below == UNSURE_BELOW else ""
        print(f"Under {below}{in_use}: marks {_share(wrong, below)} wrong cells, and {_share(right, below)} right ones")
    invented = [cell for cell in absent if cell.value is not None]
    guessed = [cell for cell in absent if cell.model.guess is not None]
    print(f"Of {len(absent)} absent values, {len(invented)} were filled in, and {len(guessed)} guesses left out")
    print(f"Right values that were left out as guesses: {lost}")


if __name__ == "__main__":
    main()
