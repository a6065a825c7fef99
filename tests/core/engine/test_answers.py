"""The toy's known answers, from every file format."""

from contextlib import closing

import pytest

import core
from tests.support.toy import ANSWERS, MMPROJ, Q8_0, TOY, request_for

MODELS = {
    "safetensors": (TOY / "model", {}),
    "safetensors in float32": (TOY / "model", {"dtype": "float32"}),
    "safetensors quantized to 8 bits": (TOY / "model", {"pack": 8}),
    "safetensors quantized to 4 bits": (TOY / "model", {"pack": 4}),
    "Q8_0": (Q8_0, {}),
    "Q4_K_M": (TOY / "gguf/toy-Q4_K_M.gguf", {"mmproj": MMPROJ}),
    "Q4_K_M in float16": (TOY / "gguf/toy-Q4_K_M.gguf", {"mmproj": MMPROJ, "dtype": "float16"}),
    "mixed": (TOY / "gguf/toy-mixed.gguf", {"mmproj": MMPROJ}),
    "split BF16": (TOY / "gguf/toy-BF16-00001-of-00002.gguf", {"mmproj": MMPROJ}),
}


@pytest.fixture(scope="module", params=MODELS)
def toy(request):
    path, settings = MODELS[request.param]
    with closing(core.load(str(path), **settings)) as engine:
        yield engine


@pytest.mark.parametrize("thinking", [True, False])
def test_every_row_comes_out_right(toy, thinking):
    replies = [toy.stream(request_for(row, thinking=thinking)).result() for row in ANSWERS]
    assert [(r.reasoning, r.answer) for r in replies] == [
        (row["reasoning"] * thinking, row["answer"]) for row in ANSWERS
    ]
    assert {reply.finished.reason for reply in replies} == {"stop"}


def test_rows_asked_at_once_do_not_meet(toy):
    streams = [toy.stream(request_for(row)) for row in ANSWERS]
    assert [stream.result().answer for stream in streams] == [row["answer"] for row in ANSWERS]
