"""A suite's run, held against an earlier one."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from core.bench.changes import Earlier, changes
from core.bench.checks import judge
from core.bench.plans import plan_for
from core.bench.records import Case, Row
from core.bench.report import run_html
from core.bench.run import BenchRun
from core.bench.variant import Variant

pytestmark = pytest.mark.unit

CASES = [Case(file=f"{number}.png", question="Is it red?", expected="yes", check="contains") for number in range(6)]
GOOD, BAD, OTHER = Variant(), Variant(think="Off"), Variant(think="Long")


@pytest.fixture(scope="module")
def ran(tmp_path_factory):
    def ran(cases, answers):
        """Each variant gives one answer to every case."""
        folder = tmp_path_factory.mktemp("run")
        run = BenchRun(plan_for("suite", "suite", folder, cases, list(answers)), folder / "results.jsonl")
        run.journal.add(
            Row(
                file=task.file,
                case=task.id,
                variant=number,
                answer=answer,
                passed=not judge("contains", task.case.expected, "", answer),
            )
            for number, answer in enumerate(answers.values())
            for task in run.tasks
        )
        return run

    return ran


def told(run, earlier):
    return {number: str(since) for number, since in changes(run, Earlier(earlier.journal, earlier.record)).items()}


@pytest.mark.parametrize(
    "edit",
    [{"question": "Is it green?"}, {"expected": "maybe"}, {"file": "9.png"}, {"question": "A?", "expected": "a"}],
)
def test_an_edited_case_is_neither_lost_nor_counted_as_broken(ran, edit):
    before = ran(CASES, {GOOD: "yes"})
    run = ran(
        [CASES[0].model_copy(update=edit), *CASES[1:], Case(question="New?", expected="no", check="contains")],
        {GOOD: "no"},
    )
    assert told(run, before) == {0: "Since the earlier run: 5 broke, 0 mended, 1 edited, 1 new"}
    html = run_html(run, lambda *_: "", Earlier(before.journal, before.record))
    assert [html.count(f">{word}<") for word in ("Broke", "Edited", "New")] == [5, 1, 1]


ALIKE = [Case(question="Is it red?", expected=expected, check="contains") for expected in ("yes", "no", "no")]


@settings(max_examples=40)
@given(st.permutations(CASES[:2] + ALIKE), st.integers(1, 5), st.permutations([GOOD, BAD, OTHER]), st.integers(1, 3))
def test_moving_or_removing_cases_and_variants_changes_nothing(ran, cases, kept_cases, variants, kept_variants):
    answers = {GOOD: "yes", BAD: "no", OTHER: "perhaps"}
    run = ran(cases[:kept_cases], {variant: answers[variant] for variant in variants[:kept_variants]})
    expected = ["Since the earlier run: 0 broke, 0 mended"] * kept_variants
    assert list(told(run, ran(CASES[:2] + ALIKE, answers)).values()) == expected


def test_an_edited_variant_says_what_it_was_and_an_added_one_is_held_against_nothing(ran):
    before = ran(CASES, {GOOD: "yes"})
    assert told(ran(CASES, {BAD: "no"}), before) == {0: "Since the earlier run (with think Auto): 6 broke, 0 mended"}
    assert told(ran(CASES, {BAD: "no", GOOD: "yes"}), before) == {1: "Since the earlier run: 0 broke, 0 mended"}


def test_one_failure_among_many_is_not_shown_as_all_passing(ran):
    run = ran([*[CASES[0]] * 249, ALIKE[1]], {GOOD: "yes"})
    assert "99.6% <span>249 of 250 pass" in (html := run_html(run, lambda *_: "")) and "100%" not in html
