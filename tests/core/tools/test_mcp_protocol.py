"""MCP off its happy path."""

import json
import sys
import threading
import time
from pathlib import Path

import psutil
import pytest
from mcp.types import CallToolResult

from core.chats.records import Result
from core.conversation.exchange import Exchange, TurnOptions
from core.conversation.pending import PendingTurn
from core.request.events import silent
from core.request.request import Request
from core.speech.listener import Listener, Transcripts
from core.system.settings import ModelSettings, ToolSettings
from core.tools.approval import Approval
from core.tools.base import CallContext
from core.tools.config import parse_config
from core.tools.servers import Servers, outcome_of
from tests.support.hub import Handler, http_server
from tests.support.servers import eventually
from tests.support.tooling import DONE, calling, entry, write_config

# It speaks the protocol of 2025 by hand, and so can break the rules that the SDK's server keeps.
OLDER_SERVER = """
import json, os, sys
schema = {"type": "object"}
tools = [{"name": "misfit", "inputSchema": schema, "outputSchema": schema | {"required": ["size"]}}]
tools += [{"name": name, "inputSchema": schema} for name in ("pid", "grow")]
def say(**message):
    print(json.dumps({"jsonrpc": "2.0", **message}), flush=True)
for line in sys.stdin:
    request = json.loads(line)
    if "id" not in request:
        continue
    if request["method"] == "initialize":
        about = {"capabilities": {"tools": {}}, "serverInfo": {"name": "older", "version": "1"}}
        say(id=request["id"], result={"protocolVersion": "2025-06-18", **about})
    elif request["method"] == "tools/list":
        say(id=request["id"], result={"tools": tools})
    elif request["method"] == "tools/call":
        name = request["params"]["name"]
        data = {"structuredContent": {"colour": "red"}} if name == "misfit" else {}
        say(id=request["id"], result={"content": [{"type": "text", "text": str(os.getpid())}], **data})
        if name == "grow":
            tools.append({"name": "grown", "inputSchema": schema})
            say(method="notifications/tools/list_changed")
    else:
        say(id=request["id"], error={"code": -32601, "message": "Unknown"})
"""


def python(code):
    return {"command": sys.executable, "args": ["-c", code]}


@pytest.fixture
def start(tmp_path):
    started = []

    def start(**entries):
        started.append(Servers(ToolSettings(mcp=write_config(tmp_path / "mcp.json", **entries))))
        return started[-1]

    yield start
    for servers in started:
        servers.close()


@pytest.fixture
def run(scripted_engine, script):
    def run(servers, *steps, owner=""):
        script.say(steps[0], then=steps[1:])
        approval = Approval(["misfit", "pid", "grow", "toil", "learn", "juggle"])
        options, transcripts = TurnOptions(settings=Request(owner=owner)), Transcripts(Listener(ModelSettings()))
        pending = PendingTurn(options, [], Exchange("Well?"), transcripts, servers, approval)
        loop = pending.made_ready(silent).start(scripted_engine).begin()
        loop.wait()
        return [part for part in loop.reply.parts if isinstance(part, Result)], loop.reply.notes

    return run


def test_an_entry_can_be_switched_off_in_either_way():
    servers = {"a": {"enabled": False}, "b": {"disabled": True}, "c": {"enabled": True}}
    assert list(parse_config(json.dumps({name: {"command": "x"} | more for name, more in servers.items()}))) == ["c"]


def test_an_escaped_emoji_is_one_character():
    assert parse_config(r'{"a": {"command": "x", "env": {"MOOD": "\ud83d\ude00"}}}')["a"].env == {"MOOD": "😀"}


def test_editors_variables_have_their_meaning(tmp_path):
    (file := tmp_path / ".vscode" / "mcp.json").parent.mkdir()
    write_config(file, a={"command": "x", "args": ["${workspaceFolder}/src", "${userHome}", "${env:PATH}"]})
    assert Servers(ToolSettings(mcp=file)).entries["a"].args == (f"{tmp_path}/src", str(Path.home()), "${env:PATH}")


def text(words):
    return {"type": "text", "text": words}


@pytest.mark.parametrize(
    ("content", "structured", "shown"),
    [
        ([text("1 found")], {"rows": [{"id": 7}]}, '1 found\n{"rows": [{"id": 7}]}'),
        ([text('{ "id": 7 }')], {"id": 7}, '{ "id": 7 }'),
        ([text("7")], {"result": "7"}, "7"),
        ([text("1"), text("2")], {"result": [1, 2]}, "1\n2"),
        ([], {"result": []}, '{"result": []}'),
        ([{"type": "resource_link", "uri": "file:///a", "name": "Budget"}], None, "(a link to file:///a; Budget)"),
    ],
)
def test_the_model_gets_a_results_data_once(content, structured, shown):
    result = CallToolResult.model_validate({"content": content, "structuredContent": structured})
    assert outcome_of(result, "tool").text == shown


def test_a_result_that_does_not_fit_its_schema_still_ran(start, run):
    (result,), _ = run(start(older=python(OLDER_SERVER)), calling("misfit"), DONE)
    assert result.outcome == "ok" and result.text.startswith("(The tool ran.") and '{"colour": "red"}' in result.text


def test_each_user_has_a_connection_which_is_closed_when_idle(start, run):
    servers = start(older=python(OLDER_SERVER))
    ada, ben, again, local = (
        int(run(servers, calling("pid"), DONE, owner=owner)[0][0].text) for owner in ("ada", "ben", "ada", "")
    )
    assert ada == again != ben
    servers.close_idle(servers.connection("ada", "older").last_used - 0.001)
    assert [psutil.pid_exists(pid) for pid in (ada, ben, local)] == [True, False, True]
    servers.close_idle(time.time())
    assert [psutil.pid_exists(pid) for pid in (ada, local)] == [False, True]


def test_an_older_servers_notice_of_new_tools_is_followed(start, run, script):
    run(servers := start(older=python(OLDER_SERVER)), calling("grow"), DONE)
    eventually(lambda: run(servers, DONE) and "grown" in script.prompt(), 5)


def test_instructions_new_tools_and_progress_are_followed(start, run, script, tmp_path):
    servers = start(test=entry(tmp_path / "log", env={"INSTRUCTIONS": "Learn before you juggle."}))
    results, _ = run(servers, calling("learn"), calling("juggle"), DONE)
    assert [result.text for result in results] == ["learnt", "tossed"]
    assert "Learn before you juggle." in script.prompt(0)
    assert ["Juggles." in script.prompt(step) for step in (0, 1)] == [False, True]

    servers.settings = servers.settings.model_copy(update={"tool_seconds": 1})
    (toil,) = [tool for tool in servers.of("").tools(()) if tool.name == "toil"]
    reports = []
    assert toil.run({"steps": 15}, CallContext(threading.Event(), [], 100, reports.append)).text == "dug"
    assert reports[-1].stage == "digging" and reports[-1].fraction > 0.5


@pytest.mark.parametrize("transport", ["http", "sse"])
def test_a_server_that_wants_a_sign_in_says_so(start, run, transport):
    class Locked(Handler):
        def do_GET(self):
            self.rfile.read(int(self.headers.get("Content-Length", 0)))
            self.send_json(401, {"error": "unauthorized"})

        do_POST = do_GET

    with http_server(Locked) as address:
        _, notes = run(start(locked={"url": f"{address}/mcp", "type": transport}), DONE)
    assert "wants a sign-in (HTTP 401)" in notes[0]


def test_only_the_end_of_what_a_server_prints_is_kept(start, run):
    flood = "import os, sys; print('x' * 10**7, file=sys.stderr); sys.exit(f'kept {os.fstat(2).st_size}')"
    run(servers := start(loud=python(flood)), DONE)
    words = servers.connection("", "loud").last_words
    assert len(words) <= 400 and int(words.rpartition("kept ")[2]) < 10**5
