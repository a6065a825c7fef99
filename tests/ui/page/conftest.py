import pytest
from playwright.sync_api import expect, sync_playwright

from core.system.paths import home
from tests.support.page import FAKE_CAMERA, Chat, chromium

expect.set_options(timeout=20000)
NO_GPU = ["--disable-gpu", "--disable-software-rasterizer"]  # emulating one takes a fifth of a test's time
# A test's page lives for seconds, so optimising its scripts, and passing its data between processes, does not pay.
SHORT_LIVED = [
    "--js-flags=--no-opt --no-maglev --min-semi-space-size=64 --initial-heap-size=256",
    "--enable-features=NetworkServiceInProcess2",
    "--in-process-gpu",
]


@pytest.fixture(scope="package")
def browser():
    path = chromium()
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=path, args=[*FAKE_CAMERA, *NO_GPU, *SHORT_LIVED])


@pytest.fixture
def visit(browser):
    chats = []
    (home() / "preferences.json").unlink(missing_ok=True)

    def visit(address, name=None, beside=None, welcomed=True, **options):
        """In a browser of its own, or in another tab beside an earlier visit."""
        clipboard = ["clipboard-read", "clipboard-write"]
        context = beside.page.context if beside else browser.new_context(permissions=clipboard, **options)
        chats.append(Chat(context.new_page(), address, name, welcomed))
        return chats[-1]

    yield visit
    for chat in chats:
        chat.page.context.close()
        assert not chat.errors
        assert not [url for url in chat.requests if not url.startswith(("http://127.0.0.1:", "data:", "blob:"))]


@pytest.fixture
def chat(visit, server):
    return visit(server)


@pytest.fixture
def scripted(visit, scripted_server):
    return visit(scripted_server)
