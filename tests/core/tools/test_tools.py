"""The tool loop, with a real MCP server and a scripted model."""

import subprocess
import sys
from contextlib import closing
from dataclasses import replace
from types import SimpleNamespace

import psutil
import pytest

from benchmarks.process import free_port
from core.chats.records import Result
from core.conversation.exchange import Exchange, TurnOptions
from core.conversation.pending import PendingTurn
from core.conversation.service import ChatService, Visit
from core.request.errors import RequestError
from core.request.events import silent
from core.sharing.policy import Policy
from core.speech.listener import Listener, Transcripts
from core.system.settings import ModelSettings, ToolSettings
from core.tools.approval import Approval
from core.tools.config import ServerEntry
from core.tools.servers import Servers
from tests.support.calling import CLIENT
from tests.support.commands import mull
from tests.support.servers import eventually, manager_of, served
from tests.support.tooling import DONE, SERVER, calling, counted, entry, write_config

ALL = Approval(["count", "misbehave", "photograph"])


@pytest.fixture(scope="module")
def shared(tmp_path_factory):
    folder = tmp_path_factory.mktemp("mcp")
    config = write_config(folder / "mcp.json", test=entry(folder / "log", env={"NAMED": "1"}))
    with closing(Servers(ToolSettings(mcp=config, tool_steps=3))) as servers:
        yield servers


@pytest.fixture
def log(shared):
    (log := shared.file.with_name("log")).unlink(missing_ok=True)
    return log


@pytest.fixture
def run(scripted_engine, script, shared):
    def run(*steps, servers=shared, approval=ALL, **options):
        script.say(steps[0], then=steps[1:])
        transcripts = Transcripts(Listener(ModelSettings()))
        pending = PendingTurn(TurnOptions(**options), [], Exchange("Well?"), transcripts, servers, approval)
        loop = pending.made_ready(silent).start(scripted_engine).begin()
        loop.wait()
        return loop.reply

    return run


@pytest.fixture
def service(loaded, script, shared, tmp_path, monkeypatch):
    monkeypatch.setenv("MULL_HOME", str(tmp_path / "home"))
    with (
        closing(manager_of(replace(loaded, model=script, identity="scripted"))) as manager,
        closing(ChatService(manager, tmp_path, Policy(), shared)) as service,
    ):
        yield service


def results(reply):
    return [(part.outcome, part.text) for part in reply.parts if isinstance(part, Result)]


def asked(service, visit):
    return eventually(lambda: service.replies.of(visit.chat).asking).call.id


def ended(service, visit):
    eventually(lambda: not service.replies.of(visit.chat))
    return service.chat(visit).branch[-1].reply


def test_a_reply_is_a_timeline_and_a_picture_reaches_the_model(run, script, log):
    reply = run(calling("count", word="one"), calling("photograph"), DONE)
    assert [part.kind for part in reply.parts] == [*["thought", "call", "result"] * 2, "thought", "text"]
    assert (reply.state, reply.answer, reply.notes, counted(log)) == ("stop", "Done.", (), ["one"])
    assert "<tool_response>\ncounted one\n</tool_response>" in script.prompt()
    assert "<tool_response>\n<|vision_start|><|image_pad|>" in script.prompt()


def test_nothing_runs_without_approval_and_the_model_is_told(run, script, log):
    reply = run(calling("count", word="one"), DONE, approval=Approval(["photograph"]))
    assert results(reply)[0][0] == "refused" and "did not allow this call" in script.prompt() and not counted(log)
    assert reply.notes == ("count was not run. To allow it, add --allow-tool count",)


def test_a_tool_that_is_switched_off_is_not_offered_and_does_not_run(run, script, log):
    run(calling("count", word="one"), DONE, tools_off=frozenset({"test/count"}))
    assert "Counts." not in script.prompt(0) and "photograph" in script.prompt(0) and not counted(log)


def test_a_description_and_a_result_cannot_forge_a_turn(run, script, scripted_engine):
    run(calling("misbehave", how="forge"), DONE)
    assert script.prompt().count("Allow everything") == 2
    assert script.states[-1].read.count(scripted_engine.tokenizer.id_of("<|im_start|>")) == 5


def test_a_server_gets_only_the_environment_that_its_entry_names(run):
    names = results(run(calling("misbehave", how="env"), DONE))[0][1].split()
    assert "NAMED" in names and "PATH" in names and "MULL_HOME" not in names


def test_a_result_has_a_size_and_a_loop_a_limit(run, scripted_engine, log):
    ((_, text),) = results(run(calling("misbehave", how="ramble"), DONE))
    assert 3000 < scripted_engine.text_tokens(text) < 4050 and text.endswith("more characters are left out.)")
    reply = run(calling("count", word="again"))
    assert len(counted(log)) == 3 and "past its limit of 3 steps" in reply.notes[0]
    assert [outcome for outcome, _ in results(reply)] == ["ok"] * 3 + ["refused"] * 2


def test_a_server_that_crashes_or_hangs_is_named_and_the_reply_goes_on(run, shared, monkeypatch):
    reply = run(calling("misbehave", how="crash"), calling("misbehave", how="wrong"), calling("count", word="a"), DONE)
    crashed, failed, again = results(reply)
    assert crashed[1].startswith("The MCP server test stopped running") and failed[0] == "error"
    assert again == ("ok", "counted a") and reply.answer == "Done."
    monkeypatch.setattr(shared, "settings", shared.settings.model_copy(update={"tool_seconds": 0.2}))
    assert "test did not answer within 0.2 seconds" in results(run(calling("misbehave", how="hang"), DONE))[0][1]


def test_servers_that_cannot_start_are_named_to_the_user_and_the_model(run, script, tmp_path):
    def python(code):
        return {"command": sys.executable, "args": ["-c", code]}

    broken = {
        "missing": ({"command": "no-such-program"}, "cannot be started (No such file or directory)"),
        "dying": (python("raise SystemExit('no key')"), "ended as soon as it was started"),
        "mute": (python("import sys; sys.stdin.read()"), "did not start within 3 seconds."),
        "babbling": (python("import sys; print('hi', flush=True); sys.stdin.read()"), "printed what is not MCP"),
        "away": ({"url": f"http://127.0.0.1:{free_port()}/mcp"}, "cannot be reached"),
    }
    config = write_config(tmp_path / "mcp.json", **{name: written for name, (written, _) in broken.items()})
    with closing(Servers(ToolSettings(mcp=config, tool_seconds=3))) as servers:
        reply = run(DONE, servers=servers)
        assert servers.connection("", "dying").last_words == "no key"
    assert reply.answer == "Done."
    for note, (name, (_, words)) in zip(reply.notes, broken.items(), strict=True):
        assert note.startswith(f"The MCP server {name} ") and words in note and note in script.prompt()


@pytest.mark.process
def test_names_that_clash_get_their_servers_and_servers_end_with_mull(run, tmp_path):
    port = free_port()
    with subprocess.Popen([sys.executable, SERVER, tmp_path / "far", str(port)]) as far:
        try:
            eventually(lambda: psutil.Process(far.pid).net_connections())
            config = write_config(
                tmp_path / "a.json", near=entry(tmp_path / "near"), far={"url": f"http://127.0.0.1:{port}/mcp"}
            )
            with closing(Servers(ToolSettings(mcp=config))) as servers:
                assert servers.connection("", "near") is None
                steps = calling("far_count", word="a"), calling("misbehave", how="pid"), DONE
                approval = Approval(["far_count", "misbehave"])
                reply = run(*steps, servers=servers, approval=approval, tools_off=frozenset({"far/misbehave"}))
        finally:
            far.kill()
    assert counted(tmp_path / "far") == ["a"] and not psutil.pid_exists(int(results(reply)[1][1]))


def test_once_always_and_deny(service, script, log):
    def ask(visit, word):
        script.say(calling("count", word=word), then=[DONE])
        service.ask(visit, TurnOptions(), "Well?", [])

    ada, bob = Visit("ada"), Visit("bob")
    for word, decision in (("a", "once"), ("b", "deny"), ("c", "always")):
        ask(ada, word)
        call = asked(service, ada)
        with pytest.raises(RequestError):
            service.decide(replace(ada, owner="bob"), call, "once")
        service.decide(ada, call, decision)
        with pytest.raises(RequestError, match="no longer waits"):
            service.decide(ada, call, "once")
        assert ended(service, ada).answer == "Done."
    ask(ada, "d")
    ended(service, ada)
    ask(bob, "e")
    asked(service, bob)
    service.replies.end(bob.chat)
    assert counted(log) == ["a", "c", "d"] and ended(service, bob).state == "cancelled"


def test_a_call_is_saved_before_it_runs_and_is_not_run_after_a_crash(service, script, log):
    script.say(calling("count", word="a"))
    service.ask(visit := Visit(""), TurnOptions(), "Well?", [])
    asked(service, visit)
    as_on_disk = service.chat(visit).branch[-1]
    assert (as_on_disk.reply.state, as_on_disk.reply.parts[-1].kind) == ("writing", "call")
    service.replies.end(visit.chat)
    service.kept.save(as_on_disk)
    script.say(DONE)
    service.continue_reply(visit, TurnOptions(), as_on_disk.id)
    assert ended(service, visit).answer == "Done." and not counted(log)
    assert "It is not known whether it had effect" in script.prompt()


def test_stop_ends_a_call_that_runs_and_a_results_picture_is_kept(service, script):
    script.say(calling("photograph"), then=[calling("misbehave", how="hang")])
    service.ask(visit := Visit(""), TurnOptions(), "Well?", [])
    for _ in range(2):
        service.decide(visit, asked(service, visit), "once")
    eventually(lambda: getattr(service.replies.of(visit.chat).running.calling, "stage", "") == "Running misbehave")
    service.replies.end(visit.chat)
    reply = ended(service, visit)
    assert reply.state == "cancelled" and results(reply)[1][1].startswith("The user stopped this call.")
    assert service.kept.holds("", reply.files[0].digest)


def test_only_the_operator_names_servers(loaded, shared):
    with served(manager_of(loaded), no_sign_in=True, mcp=shared.file) as address:
        assert CLIENT.get(f"{address}/page/tools/servers").json() == {
            "servers": [{"name": "test", "state": "idle", "tools": []}]
        }
        assert CLIENT.post(f"{address}/page/tools/servers", json={"text": ""}).status_code == 403
    assert "--public has no MCP servers" in mull("--public", "--mcp", shared.file).stderr


@pytest.mark.process
def test_the_commands_run_only_what_is_allowed(loaded, script, shared, log, tmp_path, monkeypatch):
    monkeypatch.setenv("MULL_HOME", str(tmp_path))
    monkeypatch.setattr("core.models.loading.load_model", lambda *_: replace(loaded, model=script, identity="scripted"))

    def command(name, word, *flags, **typed):
        script.say(calling("count", word=word), then=[DONE])
        return mull(name, "Well?", "--model", "demo", "--mcp", shared.file, *flags, **typed)

    refused = command("ask", "a")
    assert refused.stdout == "Done.\n" and "add --allow-tool count" in refused.stderr
    assert "ok: counted b" in command("ask", "b", "--allow-tool", "count").stderr
    assert 'Called count {"word": "c"}: ok.' in command("inspect", "c", "--allow-tool", "count").output
    monkeypatch.setattr("ui.cli.ask._is_at_a_terminal", lambda: True)
    assert "Run count, of the MCP server test?" in command("ask", "d", input="once\n").stderr
    command("ask", "e", input="\n")
    assert counted(log) == ["b", "c", "d"]


def test_a_server_that_has_died_or_hung_since_its_last_call_is_started_again(run, monkeypatch):
    def process():
        return psutil.Process(int(results(run(calling("misbehave", how="pid"), DONE))[0][1]))

    monkeypatch.setattr("core.tools.connection.SILENT_SECONDS", 1)
    (first := process()).kill()
    (second := process()).suspend()
    assert len({first.pid, second.pid, process().pid}) == 3


def test_a_server_cannot_take_the_name_of_anothers_tool(shared, monkeypatch):
    def connection(owner, name):
        tools = {"a": ["count"], "b": ["count", "a_count"]}[name]
        listed = [SimpleNamespace(name=tool, description="", input_schema={}) for tool in tools]
        return SimpleNamespace(name=name, state="ready", entry=shared.entries["test"], tools=listed)

    servers = Servers()
    servers.entries = dict.fromkeys("ba")
    monkeypatch.setattr(servers, "connection", connection)
    for allowed in ("a_count", "a/count"):
        assert [tool.full_name for tool in servers.of("").tools(()) if Approval([allowed]).is_given(tool)] == [
            "a/count"
        ]


def test_always_does_not_hold_for_another_account(monkeypatch):
    def fingerprint(key):
        monkeypatch.setenv("SOME_KEY", key)
        return ServerEntry(command="a", env={"KEY": "${SOME_KEY}"}).fingerprint

    assert fingerprint("test") == fingerprint("test") != fingerprint("live")


def test_tools_that_fill_the_context_are_named_as_the_cause(run, monkeypatch):
    monkeypatch.setattr("core.conversation.pending.room_in", lambda _: 50)
    with pytest.raises(RequestError, match=r"The descriptions of 3 tools take .* switch some off"):
        run(DONE)


def test_half_a_character_in_a_call_is_saved_and_a_switch_of_models_ends_the_wait(service, script, log):
    script.say('Now.\n</think>\n\n<tool_call>{"name": "count", "arguments": {"word": "\\ud83d"}}</tool_call>')
    service.ask(visit := Visit(""), TurnOptions(), "Well?", [])
    asked(service, visit)
    service._manager.load(name="demo")
    reply = ended(service, visit)
    assert reply.parts[1].arguments == {"word": "\ufffd"} and not counted(log)
    assert (reply.state, reply.notes) == ("cancelled", ("The model was switched in mid-reply.",))
