"""What the page's scripts take from Gradio's markup, and what an idle page asks of the server."""

import re

import pytest
from playwright.sync_api import expect

from tests.support.scripted import FOREVER
from tests.support.servers import eventually, manager_of, served
from tests.support.toy import MEDIA

_MISSING = """async () => {
    const { SELECTORS, find } = await import("./modules/gradio.js");
    return Object.keys(SELECTORS).filter((part) => !find(part));
}"""


def test_every_part_that_the_scripts_look_for_is_on_the_page_at_some_time(scripted, script):
    page = scripted.page
    missing = set(page.evaluate(_MISSING))
    scripted.attach(MEDIA / "red-top.png")
    missing &= set(page.evaluate(_MISSING))

    script.say(f"a</think>{FOREVER}", pause=0.02)
    scripted.send("Hello")
    expect(scripted.answer).to_contain_text("hmm")
    page.get_by_role("button", name="Settings").click()
    expect(page.get_by_label("number input for Temperature")).to_be_visible()
    missing &= set(page.evaluate(_MISSING))
    page.keyboard.press("Escape")
    scripted.stop.click()
    expect(scripted.end).to_be_visible()
    assert missing == set()

    retry = page.get_by_role("button", name="Retry")
    assert retry.evaluate("(button) => [button.name, Object.keys(JSON.parse(button.value))]") == ["retry", ["turn"]]


def test_an_idle_page_holds_one_stream_and_asks_for_nothing(visit, server):
    """The browser's clock is run on by an hour, on each tab and in a temporary chat."""
    chat = visit(server)
    page = chat.page
    page.clock.install()
    unfinished = set()
    page.on("request", lambda request: unfinished.add(request))
    page.on("requestfinished", lambda request: unfinished.discard(request))
    page.on("requestfailed", lambda request: unfinished.discard(request))
    page.goto(f"{server}?temporary=1")
    expect(page.locator(".temporary-mark")).to_be_visible()
    chat.ask("Hello")

    def only_the_stream_is_open():
        page.evaluate("0")  # Playwright delivers events only during a call
        return [request.url.split("?")[0] for request in unfinished] == [f"{server}/page/changes"]

    for tab, drawn in (("Chat", "#live .reply-end"), ("Bench", "#bench .own-machine"), ("Models", "#models .running")):
        page.get_by_role("tab", name=tab, exact=True).click()
        expect(page.locator(drawn).first).to_be_visible()
        page.clock.run_for(2000)  # what the click or the reply has left to do
        eventually(only_the_stream_is_open)
        before = len(chat.requests)
        page.clock.fast_forward("01:00:00")
        page.evaluate("fetch('icon-192.png').then((response) => response.blob())")
        assert chat.requests[before:] == [f"{server}/icon-192.png"], tab


def test_a_hidden_page_holds_no_stream_but_renews_its_temporary_chat(visit, server):
    page = visit(server).page
    page.clock.install()
    page.goto(f"{server}?temporary=1")
    expect(page.locator(".temporary-mark")).to_be_visible()
    asked, ended = [], []
    page.on("request", lambda request: asked.append(request))
    page.on("requestfailed", lambda request: ended.append(request))

    def renewals():
        page.clock.run_for(60_000)
        return [request for request in asked if request in ended and re.search("changes.temporary=.", request.url)]

    page.evaluate("Object.defineProperty(document, 'hidden', {value: true})")
    page.evaluate("document.dispatchEvent(new Event('visibilitychange'))")
    eventually(lambda: len(renewals()) >= 2)


def _held(page, pattern, action):
    """Returns the request that the action makes, before it has gone to the server."""
    routes = []
    page.route(pattern, lambda route: route.continue_() if routes else routes.append(route))
    action()
    eventually(lambda: page.wait_for_timeout(10) or routes)
    return routes[0]


def test_an_event_that_is_taken_as_the_stream_closes_is_answered(chat):
    page, search = chat.page, chat.page.get_by_label("Search chats")
    chat.ask("Hello")
    chat.settle()
    stream = _held(page, "**/queue/data*", lambda: search.fill("zebra"))
    to_its_close = stream.fetch()
    with page.expect_request_finished(lambda request: "queue/join" in request.url):
        search.fill("Hello")
    stream.fulfill(response=to_its_close)
    expect(page.locator("#chats .list")).to_contain_text("Hello")


@pytest.mark.journey
def test_a_page_outlives_a_restart_after_an_event_that_ended_before_it_was_known_to_be_taken(visit, loaded):
    with served(manager_of(loaded)) as address:
        chat = visit(address)
        page, search = chat.page, chat.page.get_by_label("Search chats")
        chat.ask("Hello")
        chat.settle()
        stream = _held(page, "**/queue/data*", lambda: search.fill("zebra"))
        event = _held(page, "**/queue/join*", lambda: search.fill("Hello"))
        taken = event.fetch()
        stream.fulfill(response=stream.fetch())
        page.wait_for_timeout(200)
        event.fulfill(response=taken)
        expect(page.locator("#chats .list")).to_contain_text("Hello")
    with served(manager_of(loaded), port=address.rpartition(":")[2]):
        chat.settle()
        page.goto("about:blank")


def test_a_page_that_was_about_to_unload_and_stayed_goes_on(chat):
    chat.ask("Hello")
    chat.settle()
    chat.page.evaluate("dispatchEvent(new Event('beforeunload'))")
    chat.ask("What is 2 + 3?")
    expect(chat.answer).to_have_text("It is 5.")


def test_no_event_is_sent_before_the_module_that_all_requests_pass(chat):
    page = chat.page
    module = _held(page, "**/modules/connection.js", lambda: page.reload(wait_until="commit"))
    before = len(chat.requests)
    expect(chat.box).to_be_visible()
    page.wait_for_timeout(500)
    assert not [url for url in chat.requests[before:] if "queue/join" in url]
    module.continue_()
    chat.ask("Hello")
