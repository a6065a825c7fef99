"""A program that follows a release's manual keeps working. `tests/data/manual-*.md` has each release's examples."""

import re
import shlex
import shutil

import pytest
import typer

from core.prompt.files import read_template
from core.tools.config import parse_config
from tests.support.calling import CLIENT
from tests.support.commands import ROOT, mull, run_example
from tests.support.toy import MEDIA, TOY
from ui.cli.commands import commands

MANUALS = "".join(path.read_text("utf-8") for path in sorted(TOY.glob("manual-*.md")))
MULL = typer.main.get_command(commands)


def blocks(language):
    return list(dict.fromkeys(re.findall(rf"```{language}\n(.*?)```", MANUALS, re.DOTALL)))


def words(language):
    return set(" ".join(blocks(language)).split())


LINES = list(dict.fromkeys("".join(blocks("commands")).splitlines()))
SERVING = [line for line in LINES if re.match(r"mull (--(?!help)|space (?!.*--dry-run))|mull doctor --bench", line)]


@pytest.fixture
def files(tmp_path, monkeypatch):
    """Those that the examples name."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("MULL_MODEL", "demo")
    monkeypatch.setenv("MULL_HOME", str(tmp_path / "home"))
    shutil.copytree(ROOT / "docs" / "images", "docs/images")
    shutil.copy(MEDIA / "blue-up.mp4", "clip.mp4")
    for name in ("cat.jpg", "photos/cat.jpg", "receipts/12.jpg"):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        shutil.copy(MEDIA / "green-top-exif.jpg", name)
    return tmp_path


@pytest.mark.parametrize(
    ("language", "code"),
    [pytest.param(language, code, id=language) for language in ("python", "sh") for code in blocks(language)],
)
def test_a_program_runs(server, language, code, capfd):
    run_example(language, code, server)
    assert capfd.readouterr().out.strip()


@pytest.mark.parametrize("line", [line for line in LINES if line not in SERVING])
def test_a_command_runs_on_the_toy(files, line):
    arguments = shlex.split(re.sub(r"--model \S+", "--model demo", line))[1:]
    result = mull(*arguments, input="open sesame\n" * 2 if "users" in arguments else None)
    assert result.exit_code == 0, result.output


@pytest.mark.parametrize("line", SERVING)
def test_a_command_that_would_serve_or_publish_is_understood(line):
    _, *arguments = shlex.split(line)
    command = MULL.commands[arguments.pop(0)] if arguments[0] in MULL.commands else MULL
    given = command.make_context("mull", list(arguments)).params
    assert all(argument in str(given) for argument in arguments if not argument.startswith("--"))


def test_the_files_that_users_write_are_read(files):
    (suite,), (template,), (servers,) = blocks("csv"), blocks("template"), blocks("mcp")
    (files / "suite.csv").write_text(suite)
    assert "of 2" in mull("test", "suite.csv").output
    (files / "own.json").write_text(template)
    assert read_template("own.json").shows_tools
    assert list(parse_config(servers)) == ["time", "wiki"]


def flags_of(command):
    own = {flag for parameter in command.params for flag in (*parameter.opts, *parameter.secondary_opts)}
    return own.union(*map(flags_of, getattr(command, "commands", {}).values()))


def test_every_flag_route_and_field_that_was_named_is_still_there(server):
    description = CLIENT.get(f"{server}/v1/openapi.json").json()
    fields = {name for schema in description["components"]["schemas"].values() for name in schema.get("properties", ())}
    assert words("flags") - flags_of(MULL) == set()
    assert words("routes") - set(description["paths"]) == set()
    assert words("fields") - fields == set()
