"""The one model that stays loaded between calls."""

import atexit
import threading

from core.engine.host import Host
from core.models.devices import release_memory
from core.request.errors import LoadError
from core.system.logs import log
from core.system.settings import ModelSettings

_lock = threading.Lock()
_hosts: list[Host] = []  # none, or one


def host_for(model: str | None) -> Host:
    """Without a name, it is the model that is loaded, or else the one that `mull` would start with."""
    with _lock:
        if not _hosts or model not in (None, _hosts[0].status.source):
            host = Host(ModelSettings(model=model) if model else ModelSettings())
            _close()  # first, since both may not fit in memory
            host.load()
            if host.status.error:
                raise LoadError(host.status.error)
            for notice in host.status.notices:
                log.warning(notice)
            _hosts.append(host)
        return _hosts[0]


def unload() -> None:
    """Frees the model's memory. The next question loads it again."""
    with _lock:
        _close()


def _close() -> None:
    if _hosts:
        _hosts.pop().close()
        release_memory()


atexit.register(unload)
