"""A damaged file in `MULL_HOME` is set aside whole, so that saving goes on and nothing is destroyed."""

import time
import uuid
from pathlib import Path

from core.system.logs import log
from core.system.paths import home

_MARK = ".damaged-"


def aside_path(path: Path) -> Path:
    """Returns a free name beside a damaged file or folder, and logs that it goes there."""
    aside = path.with_name(f"{path.name}{_MARK}{time.strftime('%Y-%m-%d')}-{uuid.uuid4().hex[:6]}")
    log.warning("%s That folder is %s", _notice(aside), aside.parent)
    return aside


def damage_notices() -> list[str]:
    return [_notice(aside) for aside in sorted(home().glob(f"*{_MARK}*"))]


def _notice(aside: Path) -> str:
    name = aside.name.partition(_MARK)[0]
    if name == "chats":
        what = "The database of chats"
        outcome = "The chats that could be read were carried over."
    else:
        what = name
        outcome = "Settings and named prompts start afresh."
    return (
        f"{what} was empty or damaged. {outcome} The damaged copy is {aside.name} in Mull's folder (MULL_HOME):"
        " move or delete it to end this notice."
    )
