"""Suite files as people save them, and the files that they name."""

import contextlib
import json
import re

import openpyxl
import pytest
from hypothesis import given
from hypothesis import strategies as st

from core.bench.exports import write_cases
from core.bench.inputs import Inputs
from core.bench.records import Case, EarlierTurn
from core.bench.suites import read_suite
from core.request.errors import MediaError, RequestError

pytestmark = pytest.mark.unit

CASES = [
    Case(file="café.png", question="Où est la forme, ici ?", expected="à gauche", check="contains"),
    Case(question="How many?", expected="5", check="number", tolerance="10%"),
]
CLEAN = 'file,question,expected,check,tolerance\ncafé.png,"Où est la forme, ici ?",à gauche,,\n,How many?,5,,10%\n'
EXCEL = (
    "My suite;;\r\n;;\r\n Expected Answer ;QUESTION;Image;Tolerance;Notes;\r\n"
    "à gauche;Où est la forme, ici ?;café.png\r\n;;;;;\r\n\r\n5;How many?;;10%;ask Ben;\r\n"
)


@pytest.fixture
def read(tmp_path):
    def read(data):
        (tmp_path / "cases").write_bytes(data.encode() if isinstance(data, str) else data)
        return read_suite(tmp_path / "cases")

    return read


@pytest.mark.parametrize(
    "data",
    [
        CLEAN,
        CLEAN.encode("utf-8-sig"),
        CLEAN.replace("\n", "\r"),
        EXCEL.encode("cp1252"),
        f"```csv\n{CLEAN}```\n",
        f"sep=;\r\n{EXCEL}",
        EXCEL.replace(";", "\t").encode("utf-16"),
        "\n\n".join(json.dumps({key.upper(): value for key, value in case if value}) for case in CASES),
        json.dumps([dict(CASES[0]), dict(CASES[1]) | {"expected": 5.0, "file": None}], indent=2),
    ],
    ids=range(9),
)
def test_a_suite_is_the_same_however_it_was_saved(read, data):
    assert read(data) == CASES


def test_a_workbook_is_read_as_it_is_shown(tmp_path):
    book = openpyxl.Workbook()
    book.active.append(["About this suite"])
    sheet = book.create_sheet()
    for row in (["Title"], [], ["File", "Question", "Expected", "Tolerance"], list(dict(CASES[0]).values())[:3]):
        sheet.append(row)
    sheet.append([None, "How many?", 5, 0.1])
    sheet["D5"].number_format = "0%"
    book.save(tmp_path / "a.xlsx")
    assert read_suite(tmp_path / "a.xlsx") == CASES


@pytest.mark.parametrize(
    ("data", "message"),
    [
        ("a.png,What?,red", "no row names the columns"),
        ("file,question,expected\n", "it has no cases"),
        ("file,question,expected\na.png,Red, or blue?,red", "line 2: it has more cells"),
        ('file,question,expected\na.png,"Red?,red\nb.png,Blue?,blue', "line 2: a quote is never closed"),
        ("file,question,expected\n\na.png,Red?,", "line 3: it has no expected value"),
        ("shot,question,expected\na.png,Red?,yes", "no column is named file"),
        ("question,expected,check\nA?,b,fuzzy", "there is no check fuzzy"),
        ("question,expected,check\nA?,5,>=", "there is no check >="),
        ("question,expected,check\nA?,b,(exact)", "there is no check"),
        ("question,expected,check\nA?,(,pattern", "not a regular expression"),
        ("question,expected,check\nA?,(a{999}){999},pattern", "repeats too much"),
        ('question,expected,check\nA?,"1,234",number', "may mean 1234 or 1.234"),
        ("question;expected;check\nA?;1.234;number", "may mean 1234 or 1.234"),
        ("question,expected,check,tolerance\nA?,b,exact,1", "a tolerance has no effect"),
        ('{"question": "A?", "expected": "b"}\n{"file": "C:\\pics"}', "line 2: it is not JSON"),
        (b"\xd0\xcf\x11\xe0\0\0\0\0", "not text"),
    ],
)
def test_a_slip_is_named_with_its_line(read, data, message):
    with pytest.raises(RequestError, match=message):
        read(data)


@pytest.mark.parametrize(
    "data",
    [
        'question,expected\nA?,\nB?,b\nC, or D?,c\n,d\n"E?,e',
        '\n{"question": "A?"}\n{"question": "B?", "expected": "b"}\n{"question": \\}\n{"expected": 1}\n7',
    ],
)
def test_every_bad_row_is_named(read, data):
    with pytest.raises(RequestError) as refusal:
        read(data)
    assert re.findall(r"line (\d)", str(refusal.value)) == ["2", "4", "5", "6"]


_cell = st.text('=+-@,;"\n\taé世|', min_size=1, max_size=8).map(str.strip).filter(bool)
_turns = st.lists(st.builds(EarlierTurn, file=_cell, question=_cell, answer=_cell), max_size=2)


@given(
    st.lists(
        st.builds(Case, file=_cell, question=_cell, expected=_cell, check=st.just("exact"), earlier_turns=_turns),
        min_size=1,
        max_size=4,
    )
)
def test_exported_cases_come_back_whole(tmp_path_factory, cases):
    write_cases(cases, path := tmp_path_factory.getbasetemp() / "exported.csv")
    assert read_suite(path) == cases


@given(st.sampled_from([CLEAN, EXCEL, '{"question": "a", "expected": [1]}']), st.integers(0, 120), st.text(max_size=6))
def test_any_damage_gives_cases_or_a_message(tmp_path_factory, text, at, damage):
    (path := tmp_path_factory.getbasetemp() / "damaged").write_text(text[:at] + damage + text[at + 1 :])
    with contextlib.suppress(RequestError):
        assert all(case.question and case.check for case in read_suite(path))


def test_a_path_from_another_machine_finds_its_file(tmp_path):
    for path in ("suite/pics/Café.png", "suite/a/x.png", "suite/b/x.png", "outside.png"):
        (tmp_path / path).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / path).touch()
    inputs = Inputs(tmp_path / "suite", confined=True)
    spellings = (
        r"pics\Café.png",
        r".\PICS\café.PNG",
        r'"C:\Users\Me\Café.png"',
        "file:///C:/Caf%C3%A9.png",
        "Cafe\u0301.png",
    )
    assert {inputs.named(name)[0].source for name in spellings} == {tmp_path / "suite/pics/Café.png"}
    found = [(own.source.parent.name, own.span) for own in inputs.named(r"D:\old\b\x.png | a/x.png#t=1,2.5")]
    assert found == [("b", None), ("a", (1, 2.5))]
    for name, message in (("x.png", "could be a/x.png or b/x.png"), ("../outside.png", "There is no file")):
        with pytest.raises(MediaError, match=message):
            inputs.named(name)


def test_backticks_are_a_fence_only_if_one_was_opened(read):
    assert read("question,expected,check\nWhich mark?,a ```,contains")[0].expected == "a ```"
    assert read("question,check,expected\nWhich mark?,-,a ```")[0].expected == "a ```"
    assert read("```csv\nquestion,expected\nWhich mark?,a\n```\n")[0].expected == "a"
