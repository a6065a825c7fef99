"""Lists of columns as people type them, values as models and people write them, and how sure a model was."""

import datetime
import json
from contextlib import suppress

import jsonschema
import pytest
from hypothesis import given
from hypothesis import strategies as st

from core.bench.extraction.columns import EXAMPLE, ITEMS, Column, parse_columns, table_schema
from core.bench.extraction.proposal import columns_for
from core.bench.extraction.values import TableAnswer, retyped, typed_value, value_probabilities, written_value
from core.bench.records import Piece
from core.request.errors import RequestError

pytestmark = pytest.mark.unit

RECEIPT = (
    Column("shop"),
    Column("date", "date"),
    Column("total", "number"),
    Column("paid", "yes/no"),
    Column("kind", "choice", ("food", "travel")),
)
SHOP, DATE, TOTAL, PAID, KIND = RECEIPT


@pytest.mark.parametrize(
    "typed",
    [
        EXAMPLE,
        "shop,date,total,paid:bool, and kind:food/travel,",
        "shop; date : Date; total: AMOUNT; paid: yes or no; kind: food | travel.",
        "\ufeff- shop\r\n- date (date)\r\n- total = number\r\n- paid: Y/N\r\n- kind (food|travel)\r\n",
        "1) shop\n2) date\n3) total\n4) paid: boolean\n5) kind: food|travel",
        "shop\tdate\ttotal\tpaid: true|false\tkind: food|travel",
        '"shop"，date：date、total:\xa0number, “paid”: yes/no, kind: "food"|"travel"',
    ],
)
def test_columns_are_understood_however_they_are_typed(typed):
    assert parse_columns(typed) == RECEIPT


def test_a_name_suggests_a_type_only_by_its_last_word():
    columns = parse_columns("Due date, price (EUR, net), invoice number, tax office, total: text")
    assert [column.kind for column in columns] == ["date", "number", "text", "text", "text"]
    assert columns[1].name == "price (EUR, net)"
    assert parse_columns("area m²: number")[0].name == "area m²"


@pytest.mark.parametrize("typed", ["shop, [item, price], total", "shop, items: [item, price], total"])
def test_square_brackets_hold_the_columns_of_items(typed):
    assert [(column.name, column.per_item) for column in parse_columns(typed)] == [
        ("shop", False),
        ("item", True),
        ("price", True),
        ("total", False),
    ]


@pytest.mark.parametrize(
    ("typed", "cause"),
    [
        (" , ", "there are none"),
        ("total: numbr", "total cannot be 'numbr'"),
        ("kind: food|", "kind cannot be"),
        ("a: date b: x/y", "a cannot be"),
        (": number", "has no name"),
        ("shop, Shop", "two are named Shop"),
        ("file, total", "Mull adds a column file"),
        ("shop, [item", "square brackets"),
        ("[a], [b]", "square brackets"),
        ("shop, total [item, price]", "cannot follow total"),
        ("kind: [food, travel]", "cannot follow kind"),
        ("due: DD/MM/YYYY", "write due: date"),
        ("shop, date and total", "may be several"),
        ("shop date total", "may be several"),
        ("shop, []", "hold no column"),
        (",".join(f"c{number}" for number in range(51)), "over 50"),
        pytest.param("a" * 10**6, "4,000 characters", id="long"),
    ],
)
def test_a_list_that_cannot_be_understood_is_refused_with_an_example(typed, cause):
    with pytest.raises(RequestError) as raised:
        parse_columns(typed)
    assert cause in str(raised.value) and EXAMPLE in str(raised.value)


@given(st.lists(st.sampled_from([*'ab ,;:|/[]()="\n\0é\ud800', "date", "number", "yes/no"]), max_size=12).map("".join))
def test_any_list_is_refused_or_makes_a_schema_that_allows_every_value_to_be_absent(typed):
    with suppress(RequestError):
        columns = parse_columns(typed)
        absent = {column.name: None for column in columns if not column.per_item}
        if item := {column.name: None for column in columns if column.per_item}:
            absent[ITEMS] = [item]
        schema = json.loads(json.dumps(table_schema(columns), ensure_ascii=False).encode())
        jsonschema.Draft202012Validator(schema).validate(absent)


@pytest.mark.parametrize(
    ("column", "typed", "value"),
    [
        (TOTAL, " 1.234,50 € ", 1234.5),
        (TOTAL, "1 250", 1250),
        (TOTAL, "USD 12.5", 12.5),
        (TOTAL, "(3.20)", -3.2),
        (DATE, "2026-03-04", "2026-03-04"),
        (DATE, "25.03.2026", "2026-03-25"),
        (DATE, "3/25/26", "2026-03-25"),
        (DATE, "March 4th, 2026 14:30", "2026-03-04"),
        (DATE, "2026年3月4日", "2026-03-04"),
        (PAID, "No", False),
        (KIND, "FOOD", "food"),
        (SHOP, "007", "007"),
        (SHOP, "Unknown", "Unknown"),
        (TOTAL, " ", None),
    ],
)
def test_a_typed_value_gets_its_columns_type(column, typed, value):
    assert typed_value(column, typed) == value


@pytest.mark.parametrize(
    ("column", "typed", "cause"),
    [
        (TOTAL, "1,234", "may mean 1234 or 1.234"),
        (TOTAL, "1.234 €", "may mean 1234 or 1.234"),
        (TOTAL, "12 50", "not one number"),
        (TOTAL, "5 MIO", "not a number"),
        (DATE, "26-03-15", "more than one date"),
        (TOTAL, "1234567890123456", "15 digits"),
        (DATE, "03/04/2026", "more than one date"),
        (DATE, "March 2026", "more than one date"),
        (DATE, "2026-02-30", "not a date"),
        (DATE, "2026-13-01", "not a date"),
        (DATE, "0225-01-22", "in the year 225"),
        (PAID, "perhaps", "not yes or no"),
        (KIND, "books", "food or travel"),
    ],
)
def test_a_value_that_is_wrong_or_ambiguous_is_refused(column, typed, cause):
    with pytest.raises(ValueError, match=cause):
        typed_value(column, typed)


@given(st.sampled_from(RECEIPT), st.text("0123456789-.,/ ey€:", max_size=12) | st.dates().map(datetime.date.isoformat))
def test_any_text_is_refused_or_gives_a_value_that_its_column_keeps(column, typed):
    try:
        value = typed_value(column, typed)
    except ValueError:
        return
    assert retyped(column, value) == value


def test_a_models_words_for_nothing_leave_a_cell_empty():
    assert [written_value(column, "N/A") for column in RECEIPT] == [None] * 5
    assert written_value(Column("tip", "choice", ("none", "some")), "none") == "none"


def test_a_values_probability_is_that_of_its_own_tokens():
    tokens = {
        '{"shop":': 0.1,
        ' "': 0.2,
        "A ": 0.5,
        '\\"total\\": 1': 0.8,
        '",': 0.3,
        ' "total": ': 1,
        "12": 0.9,
        "}": 0.1,
    }
    pieces = [Piece(text=text, probability=chance, runners_up=[]) for text, chance in tokens.items()]
    assert value_probabilities(pieces) == {"shop": [0.4], "total": [0.9]}


@pytest.mark.parametrize(("value", "probability"), [("18", 0.5), ("18.40", 0.99)])
def test_a_number_that_the_schema_may_have_ended_at_a_decimal_comma_is_unsure(value, probability):
    tokens = {'{"total": ': 1, value: 0.99, ",": 0.99, ' "': 0.0001, 'shop": null}': 1}
    pieces = [Piece(text=text, probability=chance, runners_up=[]) for text, chance in tokens.items()]
    assert value_probabilities(pieces)["total"] == [probability]


def test_a_wild_guess_is_left_out_but_a_long_text_is_not():
    story = "A long description, of which any one wording is unlikely."
    answer = TableAnswer({"date": "2023-01-01", "shop": story}, {"date": [0.02], "shop": [0.001]})
    assert answer.typed([SHOP, DATE]) == {"shop": story, "date": None}
    assert answer.reading(DATE).guess == "2023-01-01"


def test_proposed_columns_are_those_that_the_files_share_with_the_types_of_their_values():
    def facts(**values):
        return [{"field": name, "value": value} for name, value in values.items()]

    answers = [
        facts(Waiter="Jo", Shop="A", Paid="$3.50", file="x"),
        facts(shop="B", paid="12", Issued="4 May 2026"),
        None,
    ]
    assert columns_for(answers) == "shop, paid: number"
    assert columns_for(answers[1:]) == "shop, paid: number, issued: date"
