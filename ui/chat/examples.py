"""The questions that an empty chat offers."""

import json
from typing import Any

from core.engine.base import ModelInfo
from core.system.paths import ASSETS

FOLDER = ASSETS / "examples"
_SETS: dict[str, list[dict[str, Any]]] = json.loads((FOLDER / "examples.json").read_bytes())


def examples_for(model: ModelInfo | None) -> list[dict[str, Any]]:
    """Each has a `text`, and perhaps a `file` in `FOLDER`."""
    if model is None:
        return _SETS["default"]
    return _SETS.get(model.name, _SETS["default"] if model.sees else _SETS["text"])
