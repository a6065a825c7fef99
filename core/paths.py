"""Where Mull reads its own files, and where it may write."""

import os
from pathlib import Path

import platformdirs

ASSETS = Path(__file__).resolve().parent.parent / "assets"


def home() -> Path:
    """The folder for everything that Mull keeps: `MULL_HOME`, or the system's place for application data."""
    return Path(os.environ.get("MULL_HOME") or platformdirs.user_data_path("mull", appauthor=False)).expanduser()
