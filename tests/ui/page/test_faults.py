"""A real process meets a full disk, a second Mull, and Ctrl-C. Each is told, and no chat is lost."""

import signal
import sys

import pytest
from playwright.sync_api import expect

from benchmarks.process import running
from tests.support.calling import post
from tests.support.commands import ROOT
from tests.support.servers import eventually, manager_of, served
from tests.support.toy import MEDIA

resource = pytest.importorskip("resource")
pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="needs Linux, to limit a process's files")
ENDLESS = """
import dataclasses, signal, app, core.models.loading as loading
from core.system.settings import ModelSettings
from tests.support.scripted import FOREVER, ScriptedModel
loaded = loading.load_model("demo", ModelSettings())
(script := ScriptedModel(loaded.prompts.tokenizer)).say(f"a</think>{FOREVER}", pause=0.02)
loading.load_model = lambda *_: dataclasses.replace(loaded, model=script, identity="scripted")
signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job ignores it
app.main()
"""


@pytest.mark.process
def test_a_full_disk_a_second_copy_and_ctrl_c(visit, tmp_path):
    def room(size):
        resource.prlimit(first.process.pid, resource.RLIMIT_FSIZE, (size, resource.RLIM_INFINITY))

    command, own = [sys.executable, "-c", ENDLESS], {"MULL_HOME": str(tmp_path)}
    with running(command, folder=ROOT, **own) as first, running(command, folder=ROOT, **own) as second:
        assert "Another Mull is using" in second.log.read_text() and "Another" not in first.log.read_text()
        chat = visit(first.address)
        chat.send("One")
        expect(chat.answer).to_contain_text("hmm")
        room(0)
        seen = chat.answer.inner_text()
        eventually(lambda: len(chat.answer.inner_text()) > len(seen) + 100)  # more than can be saved
        chat.stop.click()
        expect(chat.end).to_contain_text("saves it as soon as it can")
        one = chat.answer.inner_text()
        chat.send("Two")
        expect(chat.page.locator("#problem")).to_contain_text("check the disk's free space")
        chat.page.locator("#message input[type=file]").set_input_files(MEDIA / "red-top.png")
        expect(chat.page.locator(".toast-body")).to_contain_text("cannot be saved")
        expect(chat.box).to_have_value("Two")
        assert post(first.address, max_tokens=3).is_success

        room(resource.RLIM_INFINITY)
        chat.box.press("Enter")
        expect(chat.questions).to_have_text(["One", "Two"])
        expect(chat.answer).to_contain_text("hmm")
        two = chat.answer.inner_text()
        first.process.send_signal(signal.SIGINT)
        expect(chat.end).to_contain_text("Stopped.")
        assert first.process.wait(60) == 0
        assert "Replies under way are saved" in first.log.read_text() and "Traceback" not in first.log.read_text()

        chat.page.goto(chat.page.url.replace(first.address, second.address))
        expect(chat.page.locator("#history")).to_contain_text(one)
        expect(chat.answer).to_contain_text(two)
        chat.page.goto("about:blank")


def test_a_failure_is_logged_without_the_prompt(visit, loaded, monkeypatch, caplog, capfd):
    def failing(_, request):
        raise KeyError(request.messages[-1].text)

    secret = "my " + "secret"  # a traceback quotes source lines
    monkeypatch.setattr("core.engine.local.LocalEngine.streams", failing)
    with served(manager_of(loaded)) as address:
        assert post(address, messages=[{"role": "user", "content": secret}]).status_code == 500
        (chat := visit(address)).send(secret)
        eventually(lambda: "An event of the page failed" in caplog.text)
        expect(chat.box).to_have_value(secret)
        chat.page.goto("about:blank")
    logged = caplog.text + capfd.readouterr().err
    assert logged.count("\nKeyError") >= 2 and secret not in logged
