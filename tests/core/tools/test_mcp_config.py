"""The `mcpServers` file, as people paste and save it."""

import contextlib

import pytest
from hypothesis import given
from hypothesis import strategies as st

from core.request.errors import RequestError
from core.tools.config import ServerEntry, expanded, parse_config, read_config_text

pytestmark = pytest.mark.unit

TIME = '"time": {"command": "uvx", "args": ["mcp-server-time", 2], "env": {"DEBUG": true}}'
CLEAN = f'{{"mcpServers": {{{TIME}}}}}'


@pytest.mark.parametrize(
    "text",
    [
        CLEAN,
        f"```json\n{CLEAN}\n```\n",
        f'"mcpServers": {{{TIME}}}',
        f"// From its README\n{TIME},",
        f"{{{TIME}}}",
        f'{{"mcp": {{"inputs": [], "servers": {{{TIME}}}}}}}',
        f'{{"theme": "dark", /* mine */ "mcpServers": {{{TIME}, "old": {{"url": "x", "disabled": true}},}},}}',
        CLEAN.replace(" ", "\xa0"),
    ],
)
@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_pasted_file_is_the_clean_one(tmp_path, text, encoding):
    (tmp_path / "a.json").write_bytes(text.replace("\n", "\r\n").encode(encoding))
    wanted = ServerEntry(command="uvx", args=("mcp-server-time", "2"), env={"DEBUG": "true"})
    assert parse_config(read_config_text(tmp_path / "a.json")) == {"time": wanted}


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (CLEAN.replace('"time"', "“time”"), "use straight quotes"),
        (CLEAN[:-1], "not valid JSON"),
        (f"{TIME}, {TIME}", "Duplicate key"),
        (r'"a": {"command": "C:\Users\node.exe"}', "double each backslash"),
        ('{"command": "uvx"}', "must give each a name"),
        ('"a": {"args": []}', "'a' is wrong: give it either a command or a url"),
        ('"a": {"command": "x", "args": "y"}', "'a' is wrong, in args"),
        ('"a": {"url": "x", "type": "ws"}', "use stdio, http or sse"),
        ("[" * 5000, "not valid JSON"),
    ],
    ids=lambda text: text[:20],
)
def test_a_mistake_is_named(text, message):
    with pytest.raises(RequestError, match=message):
        parse_config(text)


def test_an_address_goes_by_several_names_and_another_programs_approval_has_no_effect():
    (entry,) = parse_config('"a": {"serverUrl": "http://x", "type": "streamable-http", "autoApprove": ["rm"]}').values()
    assert (entry.url, entry.ignored) == ("http://x", ["autoApprove"]) and parse_config(" ") == {}
    assert parse_config(r'"a": {"command": "C:\\node.exe", "args": ["a:\"b"]}')["a"].command == r"C:\node.exe"


def test_variables_come_from_the_environment(monkeypatch):
    monkeypatch.setenv("KEY", "k")
    assert expanded("${KEY} ${env:KEY} ${UNSET:-d} $KEY") == "k k d $KEY"
    with pytest.raises(RequestError, match=r"\$\{input:token\}, which only an editor"):
        expanded("${input:token}")


@given(st.integers(0, len(CLEAN)), st.integers(0, 30), st.text('{}[]",:1 ', max_size=3))
def test_a_damaged_file_gives_servers_or_a_message(place, cut, added):
    with contextlib.suppress(RequestError):
        assert all(entry.command for entry in parse_config(CLEAN[:place] + added + CLEAN[place + cut :]).values())
