"""Where LM Studio and Ollama keep the models that they have downloaded. Mull only reads there."""

import contextlib
import json
import os
from collections.abc import Iterable
from pathlib import Path

LM_STUDIO_POINTER = "~/.lmstudio-home-pointer"  # it holds the path of a home that lies elsewhere
LM_STUDIO_HOMES = ["~/.lmstudio", "~/.cache/lm-studio"]
OLLAMA_STORES = ["~/.ollama/models", "/usr/share/ollama/.ollama/models", "/var/lib/ollama/models"]


def lm_studio_folders() -> list[Path]:
    homes = list(LM_STUDIO_HOMES)
    with contextlib.suppress(OSError, ValueError):
        homes.append(Path(LM_STUDIO_POINTER).expanduser().read_text("utf-8-sig").strip())
    folders = []
    for home in _existing(homes):
        folders.append(str(home / "models"))
        with contextlib.suppress(OSError, ValueError, KeyError, TypeError):
            folders.append(str(json.loads((home / "settings.json").read_bytes())["downloadsFolder"]))
    return _existing(folders)


def ollama_stores() -> list[Path]:
    return _existing([os.environ.get("OLLAMA_MODELS", ""), *OLLAMA_STORES])


def _existing(folders: Iterable[str]) -> list[Path]:
    """Returns each once. One that this user may not enter, such as a system service's, counts as missing."""
    paths = (Path(folder).expanduser() for folder in folders if folder)
    return list(dict.fromkeys(path.resolve() for path in paths if os.path.isdir(path)))  # noqa: PTH112 (Path raises)
