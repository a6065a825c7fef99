from collections import Counter

import numpy as np
import pytest
import torch
import transformers
from hypothesis import given
from hypothesis import strategies as st

from core import MullError, Sampling
from core.sampling.defaults import NEUTRAL, hints
from core.sampling.sampler import Sampler, candidates, likeliest, ngram_endings

pytestmark = pytest.mark.unit


def pick(logits, written=(), banned=(), prompt=(), **settings):
    sampler, scores = Sampler(Sampling(**{"temperature": 0} | settings).over(NEUTRAL), prompt), np.float32(logits)
    for token in written:
        sampler.record(token)
    sampler.adjust(scores, banned)
    return sampler.draw(scores)


@pytest.mark.parametrize("count", [1, 20, 500, 40000])
def test_likeliest_equals_a_full_sort(count):
    scores = np.random.default_rng(count).permutation(30001).astype(np.float32)
    assert np.array_equal(likeliest(scores, count), np.argsort(-scores)[:count])


@pytest.mark.parametrize(
    ("top_k", "top_p", "min_p"), [(20, 0.95, 0), (0, 0.9, 0), (0, 1, 0.05), (40, 0.5, 0.2), (0, 1, 0), (0, 0, 0)]
)
def test_truncation_equals_transformers(top_k, top_p, min_p):
    scores = np.random.default_rng(1).normal(0, 2, 5000).astype(np.float32)
    warped = torch.from_numpy(scores)[None] / 0.7
    warped = transformers.TopKLogitsWarper(top_k or len(scores))(None, warped)
    warped = transformers.MinPLogitsWarper(min_p)(None, transformers.TopPLogitsWarper(top_p)(None, warped))
    ids, weights = candidates(scores, 0.7, top_k, top_p, min_p)
    ours = np.zeros(len(scores))
    ours[ids] = weights / weights.sum()
    np.testing.assert_allclose(ours, warped.softmax(-1)[0], atol=1e-5)


def test_draws_follow_the_distribution():
    sampler = Sampler(Sampling(temperature=1, seed=3))
    counts = Counter(sampler.draw(np.log(np.float32([0.6, 0.3, 0.1]))) for _ in range(4000))
    assert [counts[token] / 4000 for token in range(3)] == pytest.approx([0.6, 0.3, 0.1], abs=0.025)


def test_the_repeat_penalty_touches_each_recent_id_once():
    assert pick([2, 1.5], [0], repeat_penalty=1.5) == 1
    assert pick([-1, -1.2], [0], repeat_penalty=1.5) == 1
    assert pick([2, 1.2], [0, 0, 0], repeat_penalty=1.5) == 0
    assert pick([2, 1.5, 0], [0, 2], repeat_penalty=1.5, repeat_last_n=1) == 0
    assert pick([2, 1.5, 0], [0] + [2] * 99, repeat_penalty=1.5, repeat_last_n=-1) == 1
    assert pick([2, 1.5], [0], repeat_penalty=1.5, repeat_last_n=0) == 0


def test_presence_counts_once_and_frequency_each_time():
    assert pick([2, 1.5], [0], presence_penalty=0.6) == 1
    assert pick([2, 1.5], [0, 0], presence_penalty=0.4) == 0
    assert pick([2, 1.5], [0, 0], frequency_penalty=0.4) == 1


def test_bias_and_bans():
    assert pick([2, 1.5], logit_bias={1: 1}) == 1
    assert pick([2, 1.5], banned=[0], logit_bias={0: 100}) == 1


def test_broken_logits_are_an_error():
    with pytest.raises(MullError, match="--dtype float32"):
        pick([1, float("nan")])


def test_hints_are_read_under_either_name():
    found = hints(
        {"temp": 0.6000000238, "top_k": 7, "repetition_penalty": 1.1, "top_p": 5, "eos_token_id": [1], "min_p": None}
    )
    assert found == Sampling(temperature=0.6, top_k=7, repeat_penalty=1.1)


@pytest.mark.parametrize("size", [1, 2, 3, 5])
@given(st.lists(st.integers(0, 2), max_size=12))
def test_banned_ngrams_equal_transformers(size, history):
    theirs = transformers.NoRepeatNGramLogitsProcessor(size)(
        torch.tensor([history], dtype=torch.long), torch.zeros(1, 3)
    )
    assert set(ngram_endings(np.int32(history), size)) == set(theirs[0].isinf().nonzero().flatten().tolist())


def test_a_bad_word_is_banned_only_where_it_would_be_completed():
    assert pick([3, 2, 1], bad_words_list=[[0]]) == 1
    assert pick([3, 2, 1], [2], prompt=[1], bad_words_list=[[1, 2, 0]]) == 1
    assert pick([3, 2, 1], [2, 2], bad_words_list=[[1, 2, 0], [2, 2, 2, 0]]) == 0


def test_only_the_repetition_penalty_counts_the_prompt():
    assert pick([2, 1.5], prompt=[0], repeat_penalty=1.5, repeat_last_n=-1) == 0
    assert pick([2, 1.5], prompt=[0], repetition_penalty=1.5) == 1


def test_top_p_decays_to_its_floor_and_is_reset():
    sampler = Sampler(Sampling(top_p=0.9, top_p_decay=0.6, top_p_min=0.3, top_p_reset_ids=[7], seed=1))
    kept = []
    for token in (0, 0, 0, 7, 0):
        kept.append(len({sampler.draw(np.log(np.float32([0.28, 0.27, 0.25, 0.2]))) for _ in range(100)}))
        sampler.record(token)
    assert kept == [4, 2, 2, 2, 4]
