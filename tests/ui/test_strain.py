"""One real process under a memory cap: input past each limit, too little memory, and many clients."""

import base64
import io
import sys

import pytest
from PIL import Image

from benchmarks.limits import SPARE_BYTES, refusals
from benchmarks.process import running
from benchmarks.soak import KINDS, metrics, soak
from tests.support.calling import GREETING, picture_at, post

pytestmark = [
    pytest.mark.process,
    pytest.mark.skipif(sys.platform != "linux", reason="needs Linux, to cap a process's memory"),
]


@pytest.fixture(scope="module")
def mull():
    with running() as mull:
        yield mull
        assert not [word for word in ("Traceback", "Hello", "Weather") if word in mull.log.read_text()]


def greeting(mull):
    return post(mull.address).json()["choices"][0]["message"]["content"]


def test_a_short_soak_crosses_no_reply(mull):
    kinds, faults = soak(mull.address, 160, 16)
    assert (len(kinds), faults) == (len(KINDS), [])
    numbers = metrics(mull.address)
    assert numbers['mull_http_responses_total{status="400"}'] >= kinds["bad"] and numbers["mull_model_ready"] == 1
    assert numbers['mull_replies_total{reason="tool_calls"}'] == kinds["tool"]


def test_input_past_each_limit_is_refused_under_a_memory_cap(mull):
    mull.cap_memory(SPARE_BYTES)
    assert [(own.what, own.said[:200]) for own in refusals(mull.address) if own.wanted not in own.said] == []
    assert greeting(mull) == GREETING


def test_memory_that_runs_out_fails_one_request(mull):
    Image.new("1", (16_000, 16_000)).save(file := io.BytesIO(), "PNG")
    mull.cap_memory(SPARE_BYTES // 5)
    response = post(mull.address, messages=picture_at(base64.b64encode(file.getvalue()).decode()))
    assert response.status_code == 503 and "Memory ran out" in response.text
    assert greeting(mull) == GREETING
