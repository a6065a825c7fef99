"""The first run's fallbacks, and switching one model for another."""

import shutil
import threading
from contextlib import closing
from dataclasses import replace

import numpy as np
import pytest

from benchmarks.process import free_port
from core.engine.choice import CPU_MODEL, FALLBACKS, STAND_IN, THINKER, settings_for
from core.engine.manager import ModelManager
from core.request.errors import UnavailableError
from core.system.settings import ModelSettings
from tests.support.ggufs import rewrite
from tests.support.hub import GGUFS, Q4_K_M, Handler, folder_files, http_server
from tests.support.models import cut
from tests.support.scripted import FOREVER
from tests.support.servers import eventually, manager_of
from tests.support.toy import Q8_0, TOY, asking


@pytest.fixture
def manager():
    with closing(ModelManager(ModelSettings(device="cpu"))) as manager:
        yield manager


def test_with_no_hub_the_demo_runs_and_says_so(manager, point_hub_at):
    point_hub_at(f"http://127.0.0.1:{free_port()}")
    manager.load()
    assert "Running demo in place of Qwen3.5. The hub cannot be reached" in manager.status.notices[0]
    assert "toy that knows only its examples" in manager.status.notices[1]
    assert (manager.engine.info.sampling.thinking.temperature, manager.engine.info.detail.picture_tokens) == (0, 100)


def test_a_fallback_gives_way_once_qwen_can_be_had(manager, hub):
    hub.add(FALLBACKS[0], folder_files(TOY / "model"))
    manager.load()
    stand_in = manager.engine
    assert stand_in.info.name == "SmolVLM2-500M-Video-Instruct"
    manager.load()
    assert manager.engine is stand_in
    assert "no model unsloth/Qwen3.5-2B-GGUF" in manager.status.fallback.reason
    hub.add(CPU_MODEL.partition(":")[0], GGUFS)
    manager.load()
    assert (manager.engine.info.name, manager.status.notices) == ("Toy-Q4_K_M", [])
    assert manager.engine.stream(asking("Hello")).result().answer == "Hello! How can I help?"


def test_a_named_model_never_falls_back(hub):
    manager = ModelManager(ModelSettings(model=CPU_MODEL))
    manager.load()
    with pytest.raises(UnavailableError, match="The hub has no model"):
        _ = manager.engine


def test_a_proxys_own_page_counts_as_no_hub(manager, point_hub_at):
    class Portal(Handler):
        def do_GET(self):
            self.respond(200, b"<html>Sign in</html>")

    with http_server(Portal) as address:
        point_hub_at(address)
        manager.load()
    assert manager.engine.info.name == "demo"


def test_the_stand_in_and_the_thinker_are_quantized_unless_the_user_says_how(manager):
    assert [settings_for(name, manager.settings).pack for name in (STAND_IN, THINKER)] == [8, 4]
    for own in ({"model": THINKER}, {"dtype": "bfloat16"}):
        assert settings_for(THINKER, ModelSettings(**own)).pack is None
    assert settings_for(THINKER, ModelSettings(pack=8)).pack == 8


@pytest.fixture
def scripted_manager(loaded, script):
    with closing(manager_of(replace(loaded, model=script, identity="scripted"))) as manager:
        yield manager


def test_a_model_that_is_refused_does_not_stop_the_reply_under_way(scripted_manager, script, tmp_path, monkeypatch):
    cut(shutil.copy(Q8_0, tmp_path / "cut.gguf"))
    unknown = rewrite(Q8_0, tmp_path / "unknown.gguf", extra=[("blk.0.ffn_up.scale", np.ones(1, np.float32))])
    wombat = rewrite(Q8_0, tmp_path / "wombat.gguf", {"general.architecture": "wombat"})
    script.say(f"{FOREVER}Done.", pause=0.01)
    engine = scripted_manager.engine
    stream = engine.stream(asking("Hello"))
    for path, cause in ((tmp_path / "cut.gguf", "cut off"), (unknown, "holds the tensor"), (wombat, "wombat")):
        scripted_manager.load(name=str(path))
        assert cause in scripted_manager.status.error
    monkeypatch.setattr("core.models.placement._free_after_release", lambda _: 10**8)
    scripted_manager.load(name=str(Q8_0))
    assert "100 MB is free" in scripted_manager.status.error and scripted_manager.engine is engine
    stream.answer_now()
    assert stream.result().answer == "Done."


@pytest.fixture
def noise(tmp_path):
    """A model that passes every check, and fails only once it computes."""
    norm = [("output_norm.weight", np.full(256, np.nan, np.float32))]
    return str(rewrite(Q4_K_M, tmp_path / "a.gguf", keep=lambda name: name != "output_norm.weight", extra=norm))


def test_a_model_that_fails_only_once_loaded_does_not_stop_the_reply_under_way(scripted_manager, script, noise):
    script.say(f"{FOREVER}Done.", pause=0.01)
    stream = scripted_manager.engine.stream(asking("Hello"))
    scripted_manager.load(name=noise)
    assert "its weights are damaged" in scripted_manager.status.error and not stream.done
    stream.answer_now()
    assert stream.result().answer == "Done."


@pytest.mark.parametrize("stage", ["Loading", "Warming up"])
def test_closing_the_manager_ends_a_load(stage):
    manager = ModelManager(ModelSettings(model="demo"))
    engines_before = sum(thread.name == "engine" for thread in threading.enumerate())
    manager.load(lambda progress: manager.close() if progress.stage.startswith(stage) else None)
    with pytest.raises(UnavailableError):
        manager.engine.stream(asking("Hello"))
    assert sum(thread.name == "engine" for thread in threading.enumerate()) <= engines_before


def test_a_load_that_is_superseded_while_it_warms_up_is_dropped(scripted_manager):
    running, later_loads = scripted_manager.engine, []

    def choose_another(progress):
        if progress.stage == "Warming up":
            later_loads.append(scripted_manager.load_in_background(name="models/nothing.gguf"))

    scripted_manager.load(choose_another, name="demo")
    later_loads[0].join()
    assert "There is no file" in scripted_manager.status.error
    assert scripted_manager.engine is running


def test_without_room_for_both_a_switch_waits_for_the_reply_and_the_last_model_returns(
    scripted_manager, script, noise, monkeypatch
):
    monkeypatch.setattr("core.models.loading.fits_now", lambda *_: False)
    script.say(f"{FOREVER}Done.", pause=0.01)
    stream = scripted_manager.engine.stream(asking("Hello"))
    loader = scripted_manager.load_in_background(name=noise)
    eventually(lambda: "Waiting for the replies" in scripted_manager.status.progress.stage)
    stream.answer_now()
    assert stream.result().answer == "Done."
    loader.join()
    assert "its weights are damaged" in scripted_manager.status.error
    assert scripted_manager.engine.stream(asking("Hello")).result().answer == "Hello! How can I help?"


def test_a_stand_in_that_is_restored_keeps_its_notice(manager, hub):
    hub.add(FALLBACKS[0], folder_files(TOY / "model"))
    manager.load()
    before = manager.status
    manager.load(name="demo")
    manager.restore(before)
    assert manager.status.notices[0].startswith("Running SmolVLM2-500M-Video-Instruct in place of Qwen3.5")
