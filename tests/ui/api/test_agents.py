"""What a coding agent needs with no flags."""

import errno
import json
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from dataclasses import replace

import httpx2
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import core
from core.engine.local import LocalEngine
from core.models.families.qwen3_5 import SMALL
from core.prompt.files import read_tasks
from core.reply.format import COMMON_FORMAT
from core.reply.tools import functions_of
from core.request.events import Progress
from core.request.groups import Sampling, Thinking
from core.sampling.defaults import QWEN
from core.system.settings import ModelSettings
from tests.support.calling import WEATHER, answer, post
from tests.support.servers import manager_of, served
from tests.support.toy import MEDIA, MEETING, asking


@pytest.mark.parametrize("store", [False, None])
def test_a_completion_that_is_not_to_be_stored_stays_off_the_disk(loaded, tmp_path, monkeypatch, store):
    monkeypatch.setenv("MULL_HOME", str(tmp_path))
    with served(manager_of(loaded)) as address:
        assert not post(address, store=store).json().get("notes")
    assert bool(list(tmp_path.glob("cache/*"))) == (store is None)


@pytest.mark.parametrize("words", [9000, 60_000])
def test_a_prompt_past_the_context_has_its_true_count(server, loaded, words):
    text = "Describe the picture, 7 times.\n" * words
    true = len(loaded.prompts.build(asking(text), 10**7))
    messages = [{"role": "user", "content": text}]
    assert true > loaded.context
    assert answer(server, "/v1/responses/input_tokens", input=text)["input_tokens"] == true
    assert answer(server, "/v1/chat/completions/input_tokens", messages=messages)["input_tokens"] == true


def test_pictures_past_the_context_are_counted_too(loaded):
    request = asking(MEDIA / "red-top.png", "and", MEDIA / "blue-up.mp4", MEDIA / "red-top.png", detail=loaded.detail)
    with closing(LocalEngine(replace(loaded, context=50), ModelSettings())) as engine:
        assert engine.count(request, past_context=True) == len(loaded.prompts.build(request, 10**5))


@settings(max_examples=40)
@given(st.lists(st.sampled_from(["picture", " ", "\n\n", "红色", "12", "<|im_end|>", "é", ", "]), max_size=400))
def test_a_count_in_slices_is_exact(loaded, pieces):
    tokenizer, text = loaded.prompts.tokenizer, "".join(pieces * 3)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("core.prompt.tokenizer.SLICE_CHARACTERS", 37)
        assert tokenizer.count(text, most=10**6) == len(tokenizer.encode(text))


@pytest.mark.parametrize("card", [QWEN, SMALL])
@pytest.mark.parametrize(("thinking", "temperature"), [(True, 0.6), (False, 0.7)])
def test_tools_get_no_presence_penalty(loaded, card, thinking, temperature):
    request = asking("Hello", sampling=Sampling(), thinking=Thinking(enable_thinking=thinking))
    with closing(LocalEngine(replace(loaded, sampling=card.under(Sampling(top_k=5))), ModelSettings())) as engine:
        plain, with_tools = (
            engine._intake._sampling(own, engine._intake.prompt(own))
            for own in (request, replace(request, tools=[WEATHER]))
        )
    assert plain.presence_penalty >= 1.5
    assert (with_tools.presence_penalty, with_tools.temperature, with_tools.top_k) == (0, temperature, 5)


def test_many_tools_share_the_grammars_of_their_like_parameters():
    def tool(number):
        properties = {f"{name}{number}": {"type": "integer", "description": f"Of {number}"} for name in "abc"}
        return {"name": f"tool{number}", "strict": True, "parameters": {"properties": properties}}

    parts = COMMON_FORMAT.grammar(None, functions_of([tool(number) for number in range(300)]), "auto")
    assert len(parts) == 1 + 300 + 1


def test_a_task_numbered_by_a_spreadsheet_is_that_task(tmp_path):
    (file := tmp_path / "tasks.json").write_text(json.dumps([{"task_id": 1.0, "prompt": "Be brief."}]))
    assert read_tasks(file) == {str(core.Setup(task_id=1.0).task_id): "Be brief."} == {"1": "Be brief."}


@pytest.mark.parametrize("place", ["shutil.copyfileobj", "starlette.datastructures.UploadFile.write"])
def test_a_full_disk_during_a_transcription_is_named(server, monkeypatch, place):
    def full(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(place, full)
    response = httpx2.post(f"{server}/v1/audio/transcriptions", files={"file": MEETING.read_bytes()})
    assert response.status_code == 503 and "disk is full" in response.text


def test_a_stop_during_a_transcription_is_named(loaded, monkeypatch):
    begun = threading.Event()

    def endless(listener, hearing, attachment, hints, report):
        begun.set()
        while True:
            report(Progress("Listening"))
            time.sleep(0.01)

    monkeypatch.setattr("core.speech.listener.Listener._write_down", endless)
    with ThreadPoolExecutor() as caller:
        with served(manager_of(loaded)) as address:
            files = {"file": MEETING.read_bytes()}
            call = caller.submit(httpx2.post, f"{address}/v1/audio/transcriptions", files=files, timeout=30)
            assert begun.wait(30)
        assert call.result().status_code == 503 and "The server is stopping" in call.result().text
