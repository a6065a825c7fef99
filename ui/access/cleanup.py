"""Erase what belongs to nobody any more."""

import shutil
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import closing, contextmanager

from core.bench.service import bench_service_of
from core.chats.drafts import Drafts
from core.chats.store import ChatStore
from core.engine.cache.disk import erase_files
from core.projects import store as projects
from core.request.request import Owner
from core.sharing.accounts import folded, forget_removed, read_accounts, removed_before
from core.system.logs import log
from core.system.paths import home
from core.system.preferences import changing_preferences, read_preferences


@contextmanager
def expiring(seconds: float, erasers: Iterable[Callable[[float], object]]) -> Iterator[None]:
    """Each eraser is told, again and again, the time before which a thing is too old."""
    ended = threading.Event()

    def work() -> None:
        while True:
            for erase in erasers:
                try:
                    erase(time.time() - seconds)
                except Exception as error:
                    log.warning("What has expired could not be erased", exc_info=error)
            if ended.wait(min(seconds / 10, 30)):
                return

    (thread := threading.Thread(target=work, name="expiry", daemon=True)).start()
    try:
        yield
    finally:
        ended.set()
        thread.join()


# Erases all that a removed user had: chats, files and cached prompts, drafts, projects, runs, and preferences.


def accounts_named(name: str) -> list[str]:
    """Returns the ids of the removed accounts of this name that are not yet erased."""
    name = folded(name)
    accounts = read_accounts()
    found = {known for known in (*accounts.removed.values(), *accounts.removed_at) if known.partition("#")[0] == name}
    # Format 1 kept no record of whom it removed, and had the name for an id.
    if all(account.id != name for account in accounts.users.values()) and _has_anything(Owner.of_user(name)):
        found.add(name)
    return sorted(found)


def _has_anything(owner: Owner) -> bool:
    with closing(ChatStore(home() / "chats")) as store:
        return (
            bool(store.listed(owner)) or owner in read_preferences().people or bench_service_of(owner).folder.exists()
        )


def erase(account_id: str) -> None:
    owner = Owner.of_user(account_id)
    with closing(ChatStore(home() / "chats")) as store:
        for chat in store.erase_of_owner(owner):
            erase_files(chat)
    Drafts(home() / "drafts").erase_of_owner(owner)
    for project in projects.projects_of(owner):
        projects.erase(project)
        erase_files(project.id)
    if (runs := bench_service_of(owner).folder).exists():
        shutil.rmtree(runs)
    with changing_preferences() as preferences:
        preferences.people.pop(owner, None)
    forget_removed(account_id)  # last, so that a failure is tried again


def expire(before: float) -> None:
    for account_id in removed_before(before):
        erase(account_id)
