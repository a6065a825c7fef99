import pytest
from hypothesis import given
from hypothesis import strategies as st

from core.media.sections import rough_tokens
from core.projects.passages import PASSAGE_TOKENS, cut, of_speech
from core.projects.search import words_in
from core.request.speech import Line

pytestmark = pytest.mark.unit
RUNS = st.tuples(st.sampled_from(["word ", "Ends. ", "line\n", "a\n\n", "字", "x", "1", "句。"]), st.integers(1, 400))


@given(st.lists(RUNS, max_size=8).map(lambda runs: "".join(piece * count for piece, count in runs)))
def test_passages_lose_no_word_and_none_is_long(text):
    passages = cut(text)
    assert [own for own in "".join(passages) if own.isalnum()] == [own for own in text if own.isalnum()]
    assert all(rough_tokens(passage) <= 1.75 * PASSAGE_TOKENS + 1 for passage in passages)


def test_each_passage_of_a_table_has_its_headings():
    passages = cut("| Shop | Total |\n" + "".join(f"| Shop {n} | {n}.50 |\n" for n in range(200)))
    assert len(passages) > 3 and all(passage.startswith("| Shop | Total |\n| Shop ") for passage in passages)


def test_speech_is_cut_at_pauses_and_by_length():
    lines = [Line(start, start + 6, "Words.") for start in (0, 6, 15, 21, 27, 33, 39, 45)]
    assert [(own.seconds, own.until) for own in of_speech(lines)] == [(0, 12), (15, 45), (45, 51)]


def test_a_querys_words():
    assert words_in('Rent "NEAR(a, b)" - 租金多少 字') == ["rent", "near(a,", "b)", "租金", "金多", "多少", "字"]
