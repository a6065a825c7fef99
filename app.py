"""Mull's entry point: `python app.py`, the `mull` command, and a Space's app file."""

import gc
import importlib
import json
import os
import sys
from pathlib import Path


def _of_a_space() -> dict[str, str]:
    staged = Path(__file__).with_name("space.json")  # written by `mull space`
    return {
        "MULL_HOST": os.environ.get("GRADIO_SERVER_NAME", "0.0.0.0"),
        "MULL_PORT": os.environ.get("GRADIO_SERVER_PORT", "7860"),
        "MULL_PUBLIC": "1",
        "FORWARDED_ALLOW_IPS": "127.0.0.1,10.0.0.0/8,172.16.0.0/12,192.168.0.0/16",  # the hub's proxies
        **(json.loads(staged.read_bytes()) if staged.exists() else {}),
    }


def main() -> None:
    # The libraries read these as they are imported.
    os.environ["GRADIO_ANALYTICS_ENABLED"] = "False"
    os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")
    if "SPACE_ID" in os.environ:
        os.environ.update(_of_a_space() | dict(os.environ))

    sys.stdout.reconfigure(encoding="utf-8")  # type: ignore[union-attr]  # a redirect on Windows would refuse an emoji

    gc.set_threshold(50_000)  # at the usual 700, a tenth of the start goes on collecting what imports make

    from ui.cli.quick import NAMES, commands

    if sys.argv[1:2] not in ([name] for name in NAMES):
        importlib.import_module("ui.cli.commands")  # which adds the others

    commands(prog_name="mull")


if __name__ == "__main__":
    main()
