"""Mull in the test's own process."""

import time
from contextlib import contextmanager

import pytest

from benchmarks.process import free_port
from core.engine.manager import ModelManager
from core.system.settings import ModelSettings, ServerSettings


def eventually(condition, seconds=30):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, "it never came true"
        time.sleep(0.02)
    return result


@contextmanager
def served(manager, **settings):
    from ui.server import serving

    with serving(manager, ServerSettings(no_browser=True, **{"port": free_port()} | settings)) as (address, _):
        yield address.rstrip("/")


def manager_of(loaded):
    manager = ModelManager(ModelSettings(model=loaded.name))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("core.models.loading.load_model", lambda *_: loaded)
        manager.load()
    return manager
