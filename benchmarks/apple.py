"""Race Mull's MLX backend, mlx-lm and llama-server on a Mac: python -m benchmarks.apple MLX_MODEL MODEL.gguf

mlx-lm cannot see, so mlx-vlm runs too if it is installed. A cell has seconds, or a dash for a refusal.
"""

import argparse
import statistics
import subprocess
import sys
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from importlib.util import find_spec

import httpx2

from benchmarks.process import APP, free_port, healthy
from benchmarks.servers import ROWS, SETTINGS, text, timed


@contextmanager
def serving(command: Sequence[str]) -> Iterator[str]:
    address = f"http://127.0.0.1:{(port := free_port())}"
    with subprocess.Popen([*command, "--port", str(port)], stderr=subprocess.DEVNULL) as server:
        try:
            while not healthy(address):
                if server.poll() is not None:
                    raise SystemExit(f"This did not start: {' '.join(command)}")
                time.sleep(0.5)
            yield address
        finally:
            server.terminate()


def median(row: str, url: str, rounds: int) -> str:
    try:
        timed(url, 4, text())
        return f"{statistics.median(ROWS[row](url) for _ in range(rounds)):.2f}"
    except (httpx2.HTTPError, SystemExit):
        return "-"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", help="an MLX checkpoint's folder")
    parser.add_argument("gguf", help="the same model in as many bits")
    parser.add_argument("--mmproj")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--rows", nargs="+", choices=ROWS, default=["decode", "prefill", "four", "follow_up"])
    options = parser.parse_args()
    SETTINGS["model"] = options.model  # the only name that MLX's servers take
    mull = [*APP, "--no-browser", "--device", "mlx", "--cache-disk", "0", "--model"]
    gguf = [options.gguf, *(["--mmproj", options.mmproj] if options.mmproj else [])]
    commands = {"Mull": [*mull, options.model], "Mull, GGUF": [*mull, *gguf]}
    for name in filter(find_spec, ("mlx_lm", "mlx_vlm")):
        commands[name] = [sys.executable, "-m", f"{name}.server", "--host", "127.0.0.1", "--model", options.model]
    commands["llama-server"] = ["llama-server", "--ctx-size", "16384", "--model", *gguf]
    with ExitStack() as servers:
        urls = [servers.enter_context(serving(command)) for command in commands.values()]
        print(f"{'':12}", *(f"{name:>13}" for name in commands))
        for row in options.rows:
            print(f"{row:12}", *(f"{median(row, url, options.rounds):>13}" for url in urls), flush=True)


if __name__ == "__main__":
    main()
