"""Several people in browsers: a team, behind nginx, the public, and a model on another server."""

import itertools
import re
import shutil
import subprocess
from contextlib import ExitStack, contextmanager
from dataclasses import replace

import pytest
from playwright.sync_api import expect

from benchmarks.process import free_port, healthy
from core.bench.service import bench_service_of
from core.engine.scheduler import MAX_RUNNING
from core.sharing.accounts import remove_user, set_password
from core.system.preferences import read_preferences
from tests.support.commands import ROOT
from tests.support.page import RED, Bench, describe, option
from tests.support.scripted import FOREVER
from tests.support.servers import eventually, manager_of, served
from tests.support.toy import MEDIA, asking
from tests.support.upstream import CUT, HANG, Upstream, behind
from tests.support.visitor import PASSWORD

# Both happen in one step of the page. Otherwise it may notice Ben and reload first, and the choice would be his own.
SIGN_IN_AND_CHOOSE = """(password) => {
    const signIn = new XMLHttpRequest();
    signIn.open("POST", "./", false);
    signIn.send(new URLSearchParams({name: "ben", password}));
    document.querySelector("#think input[value=Long]").click();
}"""


@pytest.fixture(autouse=True)
def accounts(tmp_path, monkeypatch):
    monkeypatch.setenv("MULL_HOME", str(tmp_path / "home"))
    for name in ("ada", "ben"):
        set_password(name, PASSWORD)


@pytest.mark.journey
@pytest.mark.parametrize("mode", ["sign_in", "public"])
def test_two_users_cannot_reach_each_others_chats_or_files(visit, loaded, mode):
    with served(manager_of(loaded), **{mode: True}) as address:
        ada, ben = (visit(address, name if mode == "sign_in" else None) for name in ("ada", "ben"))
        picture, hers = describe(ada), ada.page.url.partition("chat=")[2]
        for url in (picture, f"{address}/export/{hers}.md", f"{address}/export/{hers}.zip"):
            assert (ada.page.request.get(url).status, ben.page.request.get(url).status) == (200, 404)
        ben.page.goto(ada.page.url)
        expect(ben.page.locator("#problem")).to_contain_text("There is no chat at this address")
        ben.ask("Hello")
        ben.page.get_by_label("Search chats").fill("picture")
        expect(ben.page.locator("#chats .list")).to_have_text("No chat has these words.")
        expect(ben.page.get_by_role("tab", name="Models")).to_be_hidden()

        def as_if_hers(route):
            route.continue_(post_data=re.sub(r'"subject":"\w+"', f'"subject":"{hers}"', route.request.post_data))

        ben.page.get_by_label("Search chats").fill("")
        ben.page.route("**/queue/join*", as_if_hers)
        ben.page.get_by_label("Options for Hello").click()
        with ben.page.expect_response("**/queue/join*"):
            ben.page.get_by_role("button", name="Delete").click()
        ben.ask("What is 2 + 3?")
        ada.page.reload()
        expect(ada.answer).to_have_text(RED)
        expect(ada.page.locator("#chats .row")).to_have_count(1)
        for chat in (ada, ben):
            chat.page.goto("about:blank")


@pytest.mark.journey
def test_a_user_signs_out_or_is_told_that_they_were(visit, loaded):
    with served(manager_of(loaded), sign_in=True) as address:
        ada, ben = visit(address, "ada"), visit(address, "ben")
        expect(ada.page.locator("#chats .who")).to_contain_text("ada")
        ada.page.get_by_role("button", name="Sign out", exact=True).click()
        expect(ada.page.get_by_label("Password")).to_be_visible()
        ben.box.fill("A long draft")
        remove_user("ben")
        expect(ben.page.locator("#header p.error")).to_contain_text("You are signed out")
        expect(ben.page.locator("#page").get_by_text("Error", exact=True).filter(visible=True)).to_have_count(0)
        expect(ben.box).to_have_value("A long draft")
        ben.page.goto("about:blank")


@pytest.mark.journey
def test_a_page_belongs_to_one_account(visit, loaded):
    with served(manager_of(loaded), sign_in=True) as address:
        one = visit(address, "ada")
        one.ask("My name is Ada.")
        other = visit(address, beside=one)
        one.page.get_by_role("button", name="Sign out", exact=True).click()
        expect(other.page.get_by_label("Password")).to_be_visible()

        again = visit(address, "ada", beside=one)
        expect(again.page.locator("#chats .row")).to_have_count(1)
        again.page.evaluate(SIGN_IN_AND_CHOOSE, PASSWORD)
        expect(again.page.locator("#chats .who")).to_contain_text("ben")
        expect(again.page.locator("#chats .row")).to_have_count(0)
        assert not read_preferences().people
        again.page.goto("about:blank")


@contextmanager
def nginx(folder, upstream):
    """With the very lines that the manual gives."""
    program = shutil.which("nginx") or shutil.which("/usr/sbin/nginx") or pytest.skip("needs nginx")
    location = re.search(r"```nginx\n(.*?)```", (ROOT / "docs/deploy.md").read_text(), re.DOTALL)[1]
    temporary = "".join(f"{kind}_temp_path .;" for kind in ("client_body", "proxy", "fastcgi", "uwsgi", "scgi"))
    server = f"listen 127.0.0.1:{(port := free_port())}; {location.replace('7860', str(upstream))}"
    http = f"access_log off; {temporary} server {{ {server} }}"
    (folder / "nginx.conf").write_text(f"daemon off; master_process off; pid pid; events {{}} http {{ {http} }}")
    with subprocess.Popen([program, "-p", folder, "-c", "nginx.conf", "-e", "stderr"]) as process:
        try:
            eventually(lambda: healthy(f"http://127.0.0.1:{port}/mull"))
            yield f"http://127.0.0.1:{port}/mull"
        finally:
            process.terminate()


@pytest.mark.journey
def test_behind_nginx_under_a_sub_path(visit, loaded, tmp_path):
    settings = {"sign_in": True, "root_path": "mull/", "api_key": "k", "port": (port := free_port())}
    with served(manager_of(loaded), **settings), nginx(tmp_path, port) as address:
        chat, failed = visit(address, "ada"), []
        chat.page.on("response", lambda response: failed.extend([response.url] * (response.status >= 400)))
        chat.page.reload()
        describe(chat)
        manifest = chat.page.locator("link[rel=manifest]").evaluate("(link) => link.href")
        assert chat.page.request.get(manifest).json()["name"] == "Mull"
        assert chat.page.request.get(f"{address}/v1/models", headers={"Authorization": "Bearer k"}).ok
        (bench := Bench(chat, "Inspect")).drop(MEDIA / "red-top.png")
        bench.run("Describe the picture.")
        expect(bench.output.locator(".piece").last).to_contain_text(".")
        astray = [url for url in chat.requests if url.startswith("http") and not url.startswith(address)]
        assert (failed, astray) == ([], [])
        chat.page.goto("about:blank")


@pytest.mark.journey
def test_while_the_server_is_down_the_page_says_so_and_loses_nothing(visit, loaded, tmp_path):
    settings = {"no_sign_in": True, "root_path": "mull/", "port": (port := free_port())}
    with ExitStack() as first, ExitStack() as proxy:
        first.enter_context(served(manager_of(loaded), **settings))
        chat = visit(proxy.enter_context(nginx(tmp_path, port)))
        chat.ask("Hello")
        with chat.page.expect_response(
            lambda response: "red-top" in (response.request.post_data or "") and "drafts" in response.url
        ):
            chat.attach(MEDIA / "red-top.png")
        (bench := Bench(chat, "Suites")).press("Add the example")
        expect(chat.page.get_by_label("Expected of case 1")).to_be_visible()
        first.close()
        chat.page.get_by_label("Expected of case 1").fill("crimson")
        expect(bench.problem).to_contain_text("Mull does not answer")
        bench.open("Runs")
        bench.open("Runs")
        expect(bench.problem).to_have_count(1)
        chat.page.get_by_role("tab", name="Chat").click()
        chat.box.fill("Describe the picture.")
        option(chat, "Delete")
        expect(chat.page.locator("#chats nav .problem")).to_contain_text("Mull does not answer")
        assert "Chat deleted" not in (text := chat.page.inner_text("body")) and "SyntaxError" not in text
        with served(manager_of(loaded), **settings):
            expect(chat.page.locator("#header p.error")).to_be_hidden()
            expect(chat.page.locator("#chats nav .problem")).to_be_hidden()
            chat.page.wait_for_load_state("networkidle")
            chat.ask("Describe the picture.")
            expect(chat.page.locator("#history img")).to_have_count(1)
            expect(chat.page.locator("#bench .runs")).to_have_text("Runs will be kept here.")
            eventually(lambda: [own.cases[0].expected for own in bench_service_of("").suites().values()] == ["crimson"])
            bench.open("Suites")
            expect(bench.problem).to_be_hidden()
            chat.page.goto("about:blank")


@pytest.mark.journey
def test_a_visitor_sees_their_place_their_share_and_their_chat_expire(visit, loaded, script):
    script.say(f"a</think>{FOREVER}", pause=0.03)
    manager = manager_of(replace(loaded, model=script, identity="scripted"))
    with served(manager, public=True, public_replies=1, public_minutes=0.15) as address:
        chat = visit(address)
        others = [manager.engine.stream(asking("Hello", owner=f"{number}/")) for number in range(MAX_RUNNING + 1)]
        chat.send("Hello")
        expect(chat.page.locator("#live")).to_contain_text("number 2 in the queue")
        others[0].cancel()
        expect(chat.page.locator("#live")).to_contain_text("number 1 in the queue")
        script.say("a</think>Hi")
        for stream in others:
            stream.cancel()
        expect(chat.end).to_be_visible()
        chat.send("More")
        expect(chat.page.locator("#problem")).to_contain_text("to 1 an hour")
        expect(chat.box).to_have_value("More")
        expect(chat.page.locator("#chats .who")).to_contain_text("Only this browser sees")
        searches, rows = itertools.cycle(["Hel", "Hello"]), chat.page.locator("#chats .row")

        def gone():
            with chat.page.expect_response("**/queue/data*"):
                chat.page.get_by_label("Search chats").fill(next(searches))
            return not rows.count()

        assert rows.count() == 1 and eventually(gone)
        chat.box.press("Enter")
        expect(chat.page.locator("#problem")).to_contain_text("This chat expired")
        chat.page.goto("about:blank")


@pytest.mark.journey
def test_a_remote_reply_has_its_pane_stops_and_outlives_its_server(visit):
    begun = [{"reasoning": "Let me see."}, {"content": "Half of"}]
    upstream = Upstream(replies=[[*begun, HANG], [*begun, CUT], [{"content": " it."}]])
    with behind(upstream) as manager, served(manager) as address:
        chat = visit(address)
        expect(chat.page.locator("#header .model")).to_have_text("Big · vLLM")
        chat.send("Hello")
        expect(chat.answer).to_have_text("Half of")
        expect(chat.pane).to_contain_text("Thought")
        chat.stop.click()
        expect(chat.end).to_contain_text("Stopped.")
        assert upstream.left.wait(10)
        chat.ask("Again")
        expect(chat.end).to_contain_text("broke off")
        chat.page.get_by_role("button", name="Continue").click()
        expect(chat.answer).to_have_text("Half of it.")
        chat.page.goto("about:blank")


def test_a_file_past_the_public_limit_is_told_it_in_megabytes(visit, loaded, tmp_path):
    with (clip := tmp_path / "long.mp4").open("wb") as file:
        file.truncate(101_000_000)
    with served(manager_of(loaded), public=True) as address:
        chat = visit(address)
        chat.settle()
        chat.page.locator("#message input[type=file]").set_input_files(clip)
        expect(chat.page.locator(".toast-body")).to_contain_text("This is 101 MB, and this server takes 100 MB")
        chat.page.goto("about:blank")


@pytest.mark.journey
def test_a_new_password_clears_a_page_in_mid_reply(visit, loaded, script):
    script.say(f"a</think>A secret {FOREVER}", pause=0.02)
    with served(manager_of(replace(loaded, model=script, identity="scripted")), sign_in=True) as address:
        chat = visit(address, "ada")
        chat.send("Well?")
        expect(chat.answer).to_contain_text("A secret")
        chat.box.fill("A private draft")
        set_password("ada", "another one")
        expect(chat.page.locator("#header .error")).to_contain_text("signed out")
        for part in (chat.answer, chat.questions, chat.box):
            expect(part).to_be_hidden()
        shown, steps = chat.answer.text_content(), script.steps
        eventually(lambda: script.steps > steps + 50)
        assert len(chat.answer.text_content()) < len(shown) + 30
        chat.page.goto("about:blank")
