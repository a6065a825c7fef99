"""What a caller is told when the server is at fault or is stopping, and what only its operator is told."""

import re
import signal
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from dataclasses import replace

import pytest
from pydantic import TypeAdapter, ValidationError

from benchmarks.process import running
from benchmarks.soak import metrics
from core.engine.manager import ModelManager
from core.system.settings import ModelSettings
from tests.support.calling import CLIENT, HELLO, post, send
from tests.support.scripted import FOREVER
from tests.support.servers import eventually, manager_of, served
from tests.support.toy import Q8_0
from ui.api.bodies import _BiasMap

FOR_THE_OPERATOR = re.compile(r" --[a-z]|mmproj|(?<![\w/])/\w+/")  # a flag, or a path
ROUTES = {
    "/v1/chat/completions": {"messages": HELLO},
    "/v1/completions": {"prompt": "Once"},
    "/completion": {"prompt": "Once"},
    "/infill": {"input_prefix": "a", "input_suffix": "b"},
    "/generate": {"prompt": "Once"},
}
ENDLESS = {"max_tokens": 30_000, "ignore_eos": True, "loop_watch": False}


@pytest.mark.skipif(sys.platform == "win32", reason="needs SIGTERM")
@pytest.mark.process
def test_sigterm_ends_every_reply_in_an_error_that_says_so():
    cases = [(path, body | ENDLESS | {"stream": stream}) for path, body in ROUTES.items() for stream in (False, True)]
    with running() as mull, ThreadPoolExecutor(len(cases)) as callers:
        calls = [callers.submit(send, mull.address, path, **body) for path, body in cases]
        eventually(lambda: metrics(mull.address)["mull_replies_open"] == len(cases))
        mull.process.send_signal(signal.SIGTERM)
        for (path, body), call in zip(cases, calls, strict=True):
            response = call.result()
            assert response.status_code == (200 if body["stream"] else 503), path
            assert "The server is stopping" in response.text[-300:], path
            assert not re.search(r'"finish_reason": "|"stop": true|"finished": true', response.text), path
        assert mull.process.wait(30) == 0


def test_a_switch_of_models_ends_a_reply_in_an_error_that_says_so(loaded, script):
    script.say(FOREVER, pause=0.01)
    manager = manager_of(replace(loaded, model=script, identity="scripted"))
    with served(manager) as address, ThreadPoolExecutor() as callers:
        call = callers.submit(post, address)
        eventually(lambda: script.steps)
        manager.load(name="demo")
        assert call.result().status_code == 503 and "switching to another model" in call.result().text
        manager.close()
        assert "The server is stopping" in post(address).text


@pytest.mark.parametrize("shared", [False, True])
def test_only_the_operator_is_told_of_flags_and_paths(tmp_path, shared):
    (alone := tmp_path / Q8_0.name).symlink_to(Q8_0)  # with no mmproj beside it
    manager = ModelManager(ModelSettings(model=str(alone), context=64))
    with served(manager, no_sign_in=shared) as address:
        manager.load(name=str(tmp_path / "gone.gguf"))
        answers = [CLIENT.get(f"{address}/health"), post(address)]
        manager.load()
        answers += [
            post(address, messages=[{"role": "user", "content": "Hello " * 99}]),
            post(address, task_id="a"),
            post(address, adapter_name="a"),
            post(address, lora=[{"id": 0}]),
        ]
        assert [bool(FOR_THE_OPERATOR.search(answer.text)) for answer in answers] == [not shared] * len(answers)
        props = CLIENT.get(f"{address}/props")
    assert props.json()["model_path"] == "toy-Q8_0" and str(tmp_path) not in props.text


def test_a_visitors_status_has_no_flags_or_paths(tmp_path, hub, monkeypatch):
    monkeypatch.setenv("MULL_HOME", str(tmp_path))
    (tmp_path / "preferences.json").write_text(f'{{"model": "{tmp_path.as_posix()}/gone.gguf"}}')
    (alone := tmp_path / Q8_0.name).symlink_to(Q8_0)
    with closing(ModelManager(ModelSettings())) as manager:
        for name in (str(tmp_path / "nothing"), None, str(alone)):  # an error, a fallback, and a note
            manager.load(name=name)
            status = manager.status
            assert FOR_THE_OPERATOR.search(f"{status.error} {status.notices}")
            assert not FOR_THE_OPERATOR.search(f"{status.for_visitors().error} {status.for_visitors().notices}")
            assert str(tmp_path) not in repr(status.for_visitors())


def test_of_a_map_of_wrong_biases_only_the_first_is_reported():
    with pytest.raises(ValidationError) as raised:
        TypeAdapter(_BiasMap).validate_python({"1": 2} | {str(token): "x" for token in range(2, 1000)})
    assert {problem["loc"][0] for problem in raised.value.errors()} == {"2"}
