"""Screening the output head changes what is read, and never what is drawn."""

from contextlib import closing

import numpy as np
import pytest
from gguf import GGMLQuantizationType as Kind

import core
from core import Sampling, Stopping
from core.kernels import ops
from core.kernels.cpu.screening import ScreenedHead
from core.weights.stored import Stored
from tests.support.operations import CPU, computed, normal
from tests.support.toy import TOY, asking

ROWS, NONE = 20_003, np.empty(0, np.int64)


def capped(y):
    return ops.tanh(y * (1 / 30)) * 30


@pytest.mark.parametrize(("kind", "cap"), [(Kind.Q8_0, lambda y: y), (Kind.F16, capped)], ids=["plain", "capped"])
def test_the_best_logits_are_the_whole_heads_own(kind, cap):
    weights = normal(ROWS + 13, 64) * np.exp(normal(ROWS + 13, 1) / 2)
    weights[ROWS:] *= 50  # spare rows, which are no token
    weights[:, 3] *= 3
    head, x = Stored.of(weights).converted(kind), normal(7, 64) / 4
    matrix = CPU.matrix(head)
    whole = computed(CPU, lambda x: cap(ops.matmul(x, matrix, ROWS, fine=True)), x)
    named = np.array([5, ROWS - 1])
    for logits, found in zip(whole, CPU.screen(matrix, head, ROWS, cap)(x, [(40, named)] * len(x)), strict=True):
        assert np.array_equal(found.logits, logits[found.ids]) and {*named} <= {*found.ids} and len(found.ids) < 50
        assert np.delete(logits, found.ids).max() <= found.floor == np.sort(logits)[-40]


def test_where_all_logits_are_alike_the_whole_head_is_asked():
    head = Stored.of(1 + normal(ROWS, 64) / 100).converted(Kind.Q8_0)
    screen = CPU.screen(CPU.matrix(head), head, ROWS, lambda y: y)
    assert screen(normal(1, 64), [(8, NONE)]) == [None]
    screen.peaks = None  # and for a while, it does not try again
    assert screen(normal(1, 64), [(8, NONE)]) == [None]


def test_a_seed_gives_the_same_text_with_penalties_and_bias(monkeypatch):
    samplings = [
        Sampling(temperature=2, top_k=5, seed=1, presence_penalty=1.5),
        Sampling(temperature=1.5, top_k=20, seed=2, repeat_penalty=0.7, frequency_penalty=-0.5),
        Sampling(temperature=1, top_k=3, seed=3, logit_bias={77: 12, 90: -100}),
    ]

    def replies():
        with closing(core.load(str(TOY / "model"), cache_disk=0)) as engine:
            requests = [asking("Think hard.", sampling=own, stopping=Stopping(max_tokens=40)) for own in samplings]
            return [(reply.reasoning, reply.answer) for reply in (engine.stream(own).result() for own in requests)]

    whole, screened, screen = replies(), [], ScreenedHead.__call__
    monkeypatch.setattr("core.kernels.backend.MIN_SCREENED", 0)
    monkeypatch.setattr("core.kernels.cpu.screening.RECOVERY", 100)
    monkeypatch.setattr(ScreenedHead, "__call__", lambda *arguments: screened.append(1) or screen(*arguments))
    assert replies() == whole and len(screened) > 20
