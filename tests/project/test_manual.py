"""The docs' examples run, and their table of settings is the code's."""

import re

import pytest

from core.prompt.files import read_template
from scripts.settings_table import table
from tests.support.calling import CLIENT
from tests.support.commands import ROOT, run_example

DOCS = ROOT / "docs"
API = (DOCS / "api.md").read_text(encoding="utf-8")
EXAMPLES = re.findall(r"```(python|sh)\n(.*?)```", API, re.DOTALL)


def test_the_table_of_settings_is_current():
    assert table() in API, "paste in the output of: python -m scripts.settings_table"


@pytest.mark.parametrize(("language", "code"), EXAMPLES, ids=[language for language, _ in EXAMPLES])
def test_an_example_runs(server, language, code, capfd):
    run_example(language, code, server)
    assert capfd.readouterr().out.strip()


def test_every_route_is_named(server):
    paths = CLIENT.get(f"{server}/v1/openapi.json").json()["paths"]
    assert [path for path in paths if not re.search(rf"[ `0]{path.partition('/{')[0]}\b", API)] == []


def test_the_tests_and_pictures_that_the_docs_name_exist():
    tests = "".join(path.read_text("utf-8") for path in (DOCS.parent / "tests").rglob("*.py"))
    for page in (*DOCS.glob("*.md"), DOCS.parent / "README.md"):
        text = page.read_text("utf-8")
        assert [name for name in re.findall(r"`(test_\w+)`", text) if f"def {name}(" not in tests] == []
        assert [link for link in re.findall(r"\]\(([\w/.]+)[#)]", text) if not (page.parent / link).exists()] == []


def test_the_example_template_loads(tmp_path):
    (example,) = re.findall(r"```json\n(.*?)```", (DOCS / "templates.md").read_text(encoding="utf-8"), re.DOTALL)
    (tmp_path / "own.json").write_text(example)
    assert read_template(str(tmp_path / "own.json")).shows_tools
