"""How much of a disk Mull may take. Chats come first, then downloads, and caches last."""

import shutil
from pathlib import Path

DOWNLOAD_RESERVE = 250_000_000  # bytes that a download leaves free, for chats
CACHE_RESERVE = 2_000_000_000  # bytes that a cache leaves free, for chats and downloads


def spare_bytes(folder: Path, reserve: int) -> int:
    """What is free beyond the reserve, or below zero what is missing from it. The folder need not exist yet."""
    existing = next(path for path in (folder, *folder.parents) if path.exists())
    return shutil.disk_usage(existing).free - reserve
