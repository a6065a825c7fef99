"""Peak memory and time for each file, as a batch grows: python -m benchmarks.batch"""

import argparse
import json
import os
import subprocess
import tempfile
from pathlib import Path

from PIL import Image, ImageDraw

from benchmarks.process import APP


def measure(count: int, model: str) -> tuple[float, float]:
    """Megabytes, and milliseconds for each file once the model is loaded. No two files are alike."""
    with tempfile.TemporaryDirectory() as scratch:
        (folder := Path(scratch) / "pictures").mkdir()
        for number in range(count):
            picture = Image.new("RGB", (640, 480), (240, 240, 240))
            ImageDraw.Draw(picture).circle((270 + number % 100, 70 + number // 100), 60, "red")
            picture.save(folder / f"{number}.png")
        out = Path(scratch) / "results.jsonl"
        asking = ["--prompt", "Describe the picture.", "--model", model, "--out", str(out)]
        _, status, usage = os.wait4(subprocess.Popen([*APP, "batch", folder, *asking]).pid, 0)
        rows = [json.loads(line) for line in out.read_bytes().splitlines()]
    assert status == 0 and len(rows) == count and not any(row["error"] for row in rows)
    return usage.ru_maxrss / 1024, 1000 * sum(row.get("seconds", 0) for row in rows) / count


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="demo")
    parser.add_argument("counts", type=int, nargs="*", default=[200, 2000])
    arguments = parser.parse_args()
    for count in arguments.counts:
        print("{:6} files  {:5.0f} MB  {:5.1f} ms each".format(count, *measure(count, arguments.model)))


if __name__ == "__main__":
    main()
