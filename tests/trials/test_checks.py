from typing import get_args

import pytest
from hypothesis import given
from hypothesis import strategies as st

from core.trials.checks import Check, judge, number_of
from core.trials.scores import Score, differing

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
    assert Score(passed, of, 0, frozenset(), frozenset()).interval == pytest.approx(bounds, abs=1e-4)


@given(st.text(), st.text())
def test_marking_differences_loses_no_text(text, other):
    assert "".join(part for part, _ in differing(text, other)) == text
    assert not any(differs for _, differs in differing(text, text))
