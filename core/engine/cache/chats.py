"""The key of what is cached for a chat ends in its name, so that it can be erased even while no model is loaded."""

import contextlib
import hashlib
from pathlib import Path

from core.system.paths import home


def cache_folder() -> Path:
    return home() / "cache"


def ending(chat: str) -> str:
    return f"-{hashlib.sha256(chat.encode()).hexdigest()[:32]}" if chat else ""


def erase_files(chat: str) -> None:
    for path in cache_folder().glob(f"*{ending(chat)}.state") if chat else ():
        with contextlib.suppress(OSError):
            path.unlink()
