"""Checking an answer against what the model was shown."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from core.media.notation import label_of_source
from core.reply.citations import checked
from core.reply.matching import Wording
from core.request.sources import Source

pytestmark = pytest.mark.unit


def page(number, text, name="papers/lease.pdf", project="p"):
    return Source(name, name, text, "text", number, "page", project=project)


SHOWN = [
    page(1, "The rent is 1,150.00 euros, due within thirty days. Sub-\nletting is illegal."),
    page(2, "The tenant shall not keep animals. The deposit is 2.300 €."),
    page(1, "Nothing but 7 words.", "my notes (old).txt"),
    Source("talk.ogg", "t", "[1:05] The roof costs\n[1:09] 12,000 euros.", "heard", seconds=65, end=80, project="p"),
    Source("talk.ogg", "t", "[9:00] Goodbye.", "heard", seconds=540, end=545, project="p"),
    Source("cat.jpg", "c", "", "seen", project="p"),
]


def outcome(answer, shown=SHOWN):
    return [
        (answer[own.start : own.end], own.found, own.source and label_of_source(own.source, own.seconds))
        for own in checked(answer, shown)
    ]


@pytest.mark.parametrize(
    "written",
    [
        "[papers/lease.pdf, page 2]",
        "[lease.pdf, page 2]",
        "(Lease.PDF, p. 2)",
        "[Source: lease.pdf, page 2 of 3]",
        "page 2 of lease.pdf",
        "page 2 of **lease.pdf**",
        "**lease.pdf**, page 2",
        "lease.pdf (page 2)",
        "`lease.pdf`, page 2",
        "`[lease.pdf, page 2]`",
        "[lease.pdf, page 2](https://example.com/a)",
        "[lease.pdf, pages 2-3]",
        "[lease.pdf, pages 2, 3]",
        "[lease.pdf; p2]",
        "[lease.pdf, Seite 2]",
        "[from lease.pdf, page 2]",
    ],
)
def test_a_citation_is_read_as_models_write_it(written):
    assert outcome(f"So it says {written} there.") == [(written, True, "papers/lease.pdf, page 2")]


@pytest.mark.parametrize(
    "written",
    [
        "[lease.pdf, page 3]",
        "[will.pdf, page 1]",
        "[will.pdf]",
        "[talk.ogg, 4:00]",
        "[old/lease.pdf, page 1]",
        "[old lease.pdf, page 1]",
        "[lease (2).pdf, page 1]",
        "[budget.csv]",
        "[lease.pdf, Seite 9]",
    ],
)
def test_what_was_not_shown_has_no_source_and_proves_nothing(written):
    assert outcome(f"It is 1,150 {written}.") == [("1,150", False, None), (written, False, None)]


def test_a_claim_is_looked_for_only_in_what_its_sentence_cites():
    answer = "Rent is 1150 [lease.pdf, page 1]. The deposit is 1,150. [lease.pdf, page 2] Or 2,300.\nIn all 7."
    found = {(words, found) for words, found, _ in outcome(answer) if "[" not in words}
    assert found == {("1150", True), ("1,150", False), ("2,300", True), ("7", False)}


def test_signs_between_digits_count():
    wording = Wording("Within 3-5 days, pay 1/2.")
    assert [bool(wording.quotation(own)) for own in ("3–5 days", "35 days", "pay 12")] == [True, False, False]


@pytest.mark.parametrize(
    "answer",
    [
        'So: "Not keep animals." [lease.pdf, page 1] And: "The rent is." [lease.pdf, page 2]',
        "**It is 2,300.** [lease.pdf, page 1] **It is 1,150.** [lease.pdf, page 2]",
        "是2,300。[lease.pdf, page 1]是1,150。[lease.pdf, page 2]",
        "It is 7 [garage.pdf]. It is 1,150 [page 1].",
    ],
)
def test_a_neighbours_citation_proves_nothing(answer):
    assert [own.found for own in checked(answer, SHOWN) if own.kind != "citation"] == [False, False]


def test_a_whole_name_goes_before_a_namesake_and_each_cited_file_counts():
    shown = [page(1, "900", "old/a.pdf"), page(1, "5", "a.pdf"), page(1, "42", "b.pdf"), page(2, "43", "b.pdf")]
    assert outcome("900, 5 and 43 [a.pdf, page 1] [b.pdf].", shown)[:3] == [
        ("900", False, "a.pdf, page 1"),
        ("5", True, "a.pdf, page 1"),
        ("43", True, "b.pdf, page 2"),
    ]


def test_times_names_with_spaces_and_pictures():
    assert outcome('“The roof costs 12,000 euros” [talk.ogg, 1:09], at 1:05, not 9 or "goodbye".') == [
        ("“The roof costs 12,000 euros”", True, "talk.ogg, 1:05"),
        ("[talk.ogg, 1:09]", True, "talk.ogg, 1:09"),
        ("1:05", True, "talk.ogg, 1:05"),
        ("9", False, "talk.ogg, 1:05"),
        ('"goodbye"', False, "talk.ogg, 1:05"),
    ]
    assert [found for _, found, _ in outcome("7 [my notes (old).txt]. 2 cats [cat.jpg].")] == [True, True, None, True]


def test_a_quoted_block_is_one_quotation():
    for block in ("[1:05] The roof costs\n> [1:09] 12,000 euros.", '"The roof costs\n> 12,000 euros."'):
        assert [own[:2] for own in outcome(f"> {block}\n> [talk.ogg]")] == [(block, True), ("[talk.ogg]", True)]


def test_without_a_citation_only_a_project_is_looked_in_and_never_code_or_numbering():
    answer = (
        "1. It is 30 days, `x = 5`, on A4.\n```\n99\n```\n> The tenant may keep animals\n\nIt's 'not keep animals'."
    )
    assert [own[:2] for own in outcome(answer, SHOWN[:2])] == [
        ("30", True),
        ("The tenant may keep animals", False),
        ("'not keep animals'", True),
    ]
    assert not checked('You ask "how long is it?"', SHOWN, "How long is it")
    attached = [page(1, "It is 4.", "a.pdf", project="")]
    assert outcome("a.pdf has 5 parts.", attached) == []
    assert [own[:2] for own in outcome("It is 5 (page 1).", attached)] == [("5", False), ("(page 1)", True)]


@pytest.mark.parametrize(
    ("quoted", "is_there"),
    [
        ("subletting is ILLEGAL", True),
        ("The rent … due within", True),
        ("[t]he rent […] due", True),
        ("Subletting is [not] illegal", False),
        ("due within … The rent", False),
        ("legal", False),
        ("The rent is 1,15", False),
        ("The rent is 1", False),
        ("The rent is 115000 euros", False),
        ("150.00 euros", False),
        ("Subletting is not illegal", False),
    ],
)
def test_a_quotation_must_have_the_same_words(quoted, is_there):
    assert bool(Wording(SHOWN[0].text).quotation(quoted)) == is_there


@pytest.mark.parametrize(
    ("figure", "text", "is_there"),
    [
        ("1,200.50", "1.200,5 €", True),
        ("1200", "1 200 kr", True),
        ("5", "five years", True),
        ("9:40", "at 9.40", True),
        ("2026", "on 2026-03-05", True),
        ("3-5", "3 to 5 days", True),
        ("12", "١٢", True),
        ("1,150", "EUR1,150", True),
        ("0.5", "take .5 mg", True),
        ("120,000", "1,20,000", True),
        ("150", "EUR1,150", False),
        ("150", "x1,150", False),
        ("150", "1\u00a0150 kr", False),
        ("150", "1\u202f150 €", False),
        ("150", "Chairs 4 150 600", True),
        ("5", "take .5 mg", False),
        ("12", "120", False),
        ("12", "3.12", False),
        ("1.5", "15", False),
        ("0.125", "125", False),
        ("5", "twenty-five years", False),
        ("2", "two hundred euros", False),
    ],
)
def test_a_figure_must_have_the_same_value(figure, text, is_there):
    assert bool(Wording(text).figure(figure)) == is_there


PIECES = [*"[]()`*\"“”'> \n.,:-1²٣é字", "lease.pdf", "talk.ogg", "page 2", " of ", "1:05", "```", "rent", "9" * 40]


@given(st.lists(st.sampled_from(PIECES), max_size=25).map("".join))
def test_any_answer_gives_checks_in_order_and_only_of_what_was_shown(answer):
    checks = checked(answer, SHOWN)
    edges = [edge for own in checks for edge in (own.start, own.end)]
    assert edges == sorted(edges) and all(0 <= edge <= len(answer) for edge in edges)
    assert all(own.source in SHOWN if own.found else own.source in (None, *SHOWN) for own in checks)


@given(st.lists(st.text("abcéß字19", min_size=1, max_size=5), min_size=1, max_size=12), st.data())
def test_any_run_of_a_texts_words_is_found(words, data):
    first = data.draw(st.integers(0, len(words) - 1))
    assert Wording(" \n".join(words)).quotation(" ".join(words[first : first + 4]))
