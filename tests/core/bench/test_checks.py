from typing import get_args

import pytest
from hypothesis import given
from hypothesis import strategies as st

from core.bench.checks import Check, judge, number_of
from core.bench.plans import labels
from core.bench.scores import MAX_COMPARED_WORDS, Score, marked_answers
from core.bench.variant import Variant
from core.bench.wording import percent, without_folders

pytestmark = pytest.mark.unit

BOXES = '[{"bbox_2d": [0, 0, 100, 100]}, {"bbox_2d": [500, 500, 600, 600]}]'


@pytest.mark.parametrize(
    ("check", "expected", "tolerance", "passing", "failing"),
    [
        ("exact", "It’s red", "", ["it's  **RED**."], ["It's red, I think"]),
        ("contains", "red", "", ["A Red one", "reds"], ["covered", ""]),
        ("contains", "5", "", ["It is 5.", "5, then"], ["15", "5.5", "0.5", "50"]),
        ("contains", "红", "", ["它是红色的"], ["蓝色"]),
        ("pattern", r"^\d{2}-\w+$", "", ["12-ab"], ["1-ab"]),
        ("pattern", r"^(a|aa)+$", "", ["aaa"], ["a" * 90 + "b"]),
        ("number", "5", "", ["2 + 3 = 5.", "Five"], ["5 or 6", "none", "-5"]),
        ("number", "0,3", "0,1", ["0.4", "约0.2米"], ["0.41"]),
        ("number", "18.4", "", ["18,40", "Total: 18,40 €.", "$18{,}40$", "18.40, I think"], ["40", "18, 40", "1,18,4"]),
        ("number", "0.125", "", ["0,125", "It is .125", "1,25e-1"], ["125", "-0,125"]),
        ("number", "1234", "", ["1,234", "1 234", "1.234,00", "In 2024 1234"], ["1.234", "1,2345"]),
        ("number", "3", "", ["1,2,3", "1, 2, 3", "2-3", "2，3"], ["2,3"]),
        ("number", "1 200", "±5%", ["$1,260", "1140.0"], ["1,261", "1.2"]),
        ("json", '{"a": {"b": [1, "X"]}}', "", ['```json\n{"a": {"b": [1.0, "x"], "c": 1}}\n```'], ["{}", "a"]),
        ("json", '{"a": true}', "", ['[see] {"a": true}'], ['{"a": 1}', '{"a": "true"}']),
        ("box", "0 0 100 200", "", [BOXES], ["[0, 0, 100, 99]", "no box"]),
        ("box", BOXES, "90%", [BOXES], ['[{"bbox_2d": [0, 0, 100, 100]}]']),
    ],
)
def test_a_check_tells_right_from_wrong(check, expected, tolerance, passing, failing):
    assert [judge(check, expected, tolerance, answer) for answer in passing] == [None] * len(passing)
    assert all(judge(check, expected, tolerance, answer) for answer in failing)


@given(st.integers(-(10**9), 10**9), st.sampled_from([",.", ".,", " ,", "'."]))
def test_a_number_is_read_in_any_locale(cents, marks):
    assert number_of(f"{cents / 100:,.2f}".translate(str.maketrans(",.", marks))) == cents / 100


@given(st.integers(-(10**12), 10**12), st.sampled_from([",.", ".,", " ,", "\u202f,", "'."]), st.sampled_from([",", ""]))
def test_an_answers_number_is_read_in_any_locale(cents, marks, grouping):
    written = f"{cents / 100:{grouping}.2f}".translate(str.maketrans(",.", marks))
    assert judge("number", f"{cents / 100:.2f}", "", f"Of 3 items, the total is {written}.") is None


@given(st.integers(2, 40_000))
def test_a_rate_is_never_rounded_to_all_or_none(cases):
    for decimals in (0, 1):
        assert 0 < float(percent(1 / cases, decimals)[:-1]) <= float(percent(1 - 1 / cases, decimals)[:-1]) < 100


def test_a_rate_has_only_the_decimals_that_it_needs():
    assert [percent(share) for share in (249 / 250, 1, 0, 2 / 3)] == ["99.6%", "100%", "0%", "67%"]
    assert percent(0.8996, 1, apart_from=0.9) == "89.96%"
    assert judge("box", "0 0 1000 1000", "", '{"bbox_2d": [0, 0, 1000, 498]}') == "Its best box overlaps by 49.8%."


@given(st.sampled_from(get_args(Check)), st.text(min_size=1), st.text("0.5%,", max_size=3), st.text())
def test_a_case_that_was_accepted_can_judge_any_answer(check, expected, tolerance, answer):
    try:
        judge(check, expected, tolerance, "")
    except ValueError:
        return
    assert (judge(check, expected, tolerance, answer) or ".").endswith(".")


@pytest.mark.parametrize(
    ("passed", "of", "bounds"), [(8, 10, (0.4902, 0.9433)), (0, 5, (0, 0.4345)), (7, 7, (0.6457, 1))]
)
def test_the_interval_is_wilsons(passed, of, bounds):
    assert Score(passed, of, 0).interval == pytest.approx(bounds, abs=1e-4)


_answers = st.lists(st.sampled_from(["is", "not", "red", "红", ".", " ", "\n"]), max_size=8).map(" ".join) | st.text()


@given(st.lists(_answers, min_size=2, max_size=4))
def test_every_answer_that_differs_from_the_first_is_marked_and_loses_no_text(answers):
    for answer, stretches in zip(answers, marked := marked_answers(answers), strict=True):
        assert "".join(text for text, kind in stretches if kind != "omitted") == answer
    for answer, stretches in zip(answers[1:], marked[1:], strict=True):
        if any(kind != "same" and text.strip() for text, kind in stretches):
            assert answer.split() != answers[0].split()
        else:
            assert "".join(answer.split()) == "".join(answers[0].split())


def test_an_omitted_word_is_marked_where_it_is_missing_and_in_the_first_answer():
    first, same, shorter = marked_answers(["It is not red.", "It is not red.", "It is red."])
    assert first == [("It is", "same"), (" not", "different"), (" red.", "same")]
    assert same == [("It is not red.", "same")]
    assert shorter == [("It is", "same"), (" not", "omitted"), (" red.", "same")]
    long = " ".join(map(str, range(MAX_COMPARED_WORDS)))
    assert marked_answers([f"{long} not", long])[1][-1] == (" not", "omitted")


LONG = "You are a careful assistant who reads receipts, and who answers "
_variants = st.builds(
    Variant,
    model=st.sampled_from([None, "default", "/q4/model.gguf", "/q8/model.gguf"]),
    system=st.sampled_from(["", " ", f"{LONG}briefly.", f"{LONG}at length."]),
)


@given(st.lists(_variants, min_size=2, max_size=4))
def test_no_two_variants_have_one_heading(variants):
    assert len(set(headings := labels(variants))) == len(variants) and all(headings)


@pytest.mark.parametrize(
    ("name", "values", "expected"),
    [
        (
            "system",
            [f"{LONG}briefly.", f"{LONG}at length."],
            ["system “…who answers briefly.”", "system “…who answers at length.”"],
        ),
        ("model", ["/q4/m.gguf", "/q8/m.gguf", "/q8/b.gguf"], ["model /q4/m.gguf", "model /q8/m.gguf", "model b.gguf"]),
        ("model", ["http://one/v1", "http://two/v1"], ["model one/v1", "model two/v1"]),
        ("prompt", ["", "Where, then?"], ["prompt default", "prompt “Where, then?”"]),
        ("think", ["Off", "Auto", "Off"], ["think Off", "think Auto", "the same as A"]),
    ],
)
def test_a_heading_says_what_differs(name, values, expected):
    assert labels([Variant(**{name: value}) for value in values]) == expected


def test_a_message_loses_its_folders_and_nothing_else():
    for path in ("/home/Ada Byron/mull/a.gguf", "C:\\Program Files (x86)\\a.gguf"):
        assert without_folders(f"{path} is damaged: try owner/name.") == "a.gguf is damaged: try owner/name."
    assert without_folders(plain := "pics/old/a.png is over 5 MB/s: see #/a/b.") == plain
