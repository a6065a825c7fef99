"""What lies in a project's folders, and word of when that changes. They are only ever read."""

import os
import stat
import threading
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

import watchfiles

from core.projects.following import Entry
from core.projects.store import Project
from core.system.logs import log
from core.system.paths import home

_CLUTTER = {"node_modules", "__pycache__", "__MACOSX", "Thumbs.db", "desktop.ini", "$RECYCLE.BIN", "Icon\r"}
_UNFINISHED = ("~", ".tmp", ".part", ".crdownload")


def is_skipped(name: str) -> bool:
    """Hidden files, where secrets often lie, and those that programs leave about."""
    return name.startswith((".", "~$")) or name.endswith(_UNFINISHED) or name in _CLUTTER


def absent_folders(project: Project) -> list[str]:
    """Such as those on a drive that is not plugged in. Their index is kept."""

    def is_there(folder: str) -> bool:
        is_readable = os.access(folder, os.R_OK) and Path(folder).is_dir()
        return is_readable and (folder not in project.mounts or os.path.ismount(folder))

    return [folder for folder in project.folders if not is_there(folder)]


def entries_of(project: Project, absent: Sequence[str]) -> Iterator[Entry]:
    own = os.fspath(home().resolve())
    for root in (os.fspath(project.uploads), *(folder for folder in project.folders if folder not in absent)):
        is_one_of_several = len(project.folders) > 1 and root in project.folders
        waiting = [(root, f"{Path(root).name}/" * is_one_of_several)]
        while waiting:
            folder, lead = waiting.pop()
            try:
                with os.scandir(folder) as inside:
                    for entry in inside:
                        name = lead + " ".join(entry.name.encode(errors="replace").decode().split())
                        if is_skipped(entry.name) or entry.path == own:
                            continue
                        if entry.is_dir(follow_symlinks=False):
                            waiting.append((entry.path, f"{name}/"))
                        else:
                            namesakes = (Path(own, name) for own in project.folders if root not in project.folders)
                            yield _entry(entry, root, "added/" * any(map(os.path.lexists, namesakes)) + name)
            except OSError as error:
                problem = f"This folder cannot be opened ({error.strerror}): check its permissions."
                yield Entry(os.fsencode(folder), os.fsencode(root), lead or "/", problem=problem)


def _entry(found: os.DirEntry[str], root: str, name: str) -> Entry:
    entry = Entry(os.fsencode(found.path), os.fsencode(root), name)
    try:
        status = found.stat(follow_symlinks=False)
    except OSError as error:
        return entry._replace(problem=f"It cannot be opened ({error.strerror}): check its permissions.")
    if stat.S_ISREG(status.st_mode):
        return entry._replace(size=status.st_size, changed=status.st_mtime_ns)
    is_link = found.is_symlink()
    return entry._replace(problem="Links are not followed: add what it leads to." if is_link else "It is no file.")


class Watcher:
    """Says which of the folders have changed, until it is stopped."""

    def __init__(self, folders: Sequence[str], on_change: Callable[[set[str]], None]) -> None:
        self.folders = folders
        self._stop = threading.Event()
        self._thread = threading.Thread(target=self._watch, args=(on_change,), name="watcher", daemon=True)
        self._thread.start()

    def stop(self) -> None:
        self._stop.set()
        self._thread.join()

    def _watch(self, on_change: Callable[[set[str]], None]) -> None:
        if not self.folders:
            return
        own = home().resolve()
        watching = watchfiles.watch(
            *self.folders,
            watch_filter=lambda _, path: not Path(path).is_relative_to(own),
            stop_event=self._stop,
            rust_timeout=500,
            yield_on_timeout=True,
            ignore_permission_denied=True,
        )
        try:
            next(watching, None)
            on_change(set(self.folders))  # for whatever happened before the watch was in place
            for changes in watching:
                paths = [Path(path) for _, path in changes]
                if changed := {folder for folder in self.folders for path in paths if _counts(path, folder)}:
                    on_change(changed)
        except (OSError, RuntimeError, ValueError) as error:
            log.warning(f"The projects' folders cannot be watched ({error}), so changes show only after some minutes.")


def _counts(path: Path, folder: str) -> bool:
    return path.is_relative_to(folder) and not any(map(is_skipped, path.relative_to(folder).parts))
