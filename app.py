"""Mull's entry point: `python app.py`, the `mull` command, and a Space's app file."""

import os
import sys


def main() -> None:
    # The libraries read these as they are imported.
    os.environ["GRADIO_ANALYTICS_ENABLED"] = "False"
    os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")
    if "SPACE_ID" in os.environ:
        os.environ.setdefault("MULL_HOST", os.environ.get("GRADIO_SERVER_NAME", "0.0.0.0"))
        os.environ.setdefault("MULL_PORT", os.environ.get("GRADIO_SERVER_PORT", "7860"))
        os.environ.setdefault("MULL_NO_BROWSER", "1")

    sys.stdout.reconfigure(encoding="utf-8")  # type: ignore[union-attr]  # a redirect on Windows would refuse an emoji

    from ui.cli.commands import commands

    commands(prog_name="mull")


if __name__ == "__main__":
    main()
