"""The one model that stays loaded between calls."""

import atexit
import threading

from core.engine.manager import ModelManager
from core.models.devices import release_memory
from core.request.errors import LoadError
from core.system.logs import log
from core.system.settings import ModelSettings

_lock = threading.Lock()
_managers: list[ModelManager] = []  # none, or one


def manager_for(model: str | None) -> ModelManager:
    """Without a name, it is the model that is loaded, or else the one that `mull` would start with."""
    with _lock:
        if not _managers or model not in (None, _managers[0].status.source):
            manager = ModelManager(ModelSettings(model=model) if model else ModelSettings())
            _close()  # first, since both may not fit in memory
            manager.load()
            if manager.status.error:
                raise LoadError(manager.status.error)
            for notice in manager.status.notices:
                log.warning(notice)
            _managers.append(manager)
        return _managers[0]


def unload() -> None:
    """Frees the model's memory. The next question loads it again."""
    with _lock:
        _close()


def _close() -> None:
    if _managers:
        _managers.pop().close()
        release_memory()


atexit.register(unload)
