"""A damaged file in `MULL_HOME` is set aside whole, so that saving goes on and nothing is destroyed."""

import time
import uuid
from pathlib import Path

from core.logs import log
from core.paths import home

_MARK = ".damaged-"


def aside_path(path: Path) -> Path:
    """Returns a free name beside a damaged file or folder, and logs that it goes there."""
    aside = path.with_name(f"{path.name}{_MARK}{time.strftime('%Y-%m-%d')}-{uuid.uuid4().hex[:6]}")
    log.warning(_notice(aside))
    return aside


def damage_notices() -> list[str]:
    return [_notice(aside) for aside in sorted(home().glob(f"*{_MARK}*"))]


def _notice(aside: Path) -> str:
    name = aside.name.partition(_MARK)[0]
    what = "The database of chats" if name == "chats" else name
    outcome = "carried over the chats that it could read" if name == "chats" else "began a new one"
    return (
        f"{what} was empty or damaged, so Mull set it aside as {aside.name} in its folder (MULL_HOME), and {outcome}."
        " Move that out of the folder to end this notice."
    )
