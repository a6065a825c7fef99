"""Figures and messages as the bench tells them."""

import math
import re

MAX_DECIMALS = 6
_FOLDERS = re.compile(r"(?<![\w:/#])(?:[A-Za-z]:\\|/)(?:[^\s/\\:][^\n/\\:]*[/\\])+")


def percent(share: float, decimals: int = 0, *, apart_from: float = 1) -> str:
    """Write a share with as many more decimals as keep it from reading as none, as all, or as `apart_from`."""
    limits = [limit for limit in (0, 1, apart_from) if not math.isclose(share, limit, abs_tol=1e-9)]
    while decimals < MAX_DECIMALS and any(f"{share:.{decimals}%}" == f"{limit:.{decimals}%}" for limit in limits):
        decimals += 1
    return f"{share:.{decimals}%}"


def without_folders(message: str) -> str:
    """Leave only the last name of each absolute path in a message."""
    return _FOLDERS.sub("", message)


def counted(count: int, noun: str) -> str:
    return f"1 {noun}" if count == 1 else f"{count:,} {noun}s"
