import base64
import os
import shutil

import pytest
from playwright.sync_api import expect, sync_playwright

from core.system.paths import home
from tests.sharing.visitor import PASSWORD

expect.set_options(timeout=20000)
FAKE_CAMERA = ["--use-fake-device-for-media-stream", "--use-fake-ui-for-media-stream"]
NO_GPU = ["--disable-gpu", "--disable-software-rasterizer"]  # emulating one takes a fifth of a test's time
# A test's page lives for seconds, so optimising its scripts, and passing its data between processes, does not pay.
SHORT_LIVED = [
    "--js-flags=--no-opt --no-maglev --min-semi-space-size=64 --initial-heap-size=256",
    "--enable-features=NetworkServiceInProcess2",
    "--in-process-gpu",
]

_TRANSFER = """([kind, files]) => {
    const data = new DataTransfer();
    for (const [name, bytes] of files)
        data.items.add(new File([Uint8Array.from(atob(bytes), (c) => c.charCodeAt(0))], name));
    const options = {bubbles: true, cancelable: true, dataTransfer: data, clipboardData: data};
    const target = document.querySelector(kind === "paste" ? "dialog[open] textarea, #message textarea" : "#header h1");
    target.dispatchEvent(kind === "paste" ? new ClipboardEvent(kind, options) : new DragEvent(kind, options));
}"""


class Chat:
    """The page, as a user works it."""

    def __init__(self, page, address, name=None, welcomed=True):
        self.page, self.errors, self.requests = page, [], []
        page.on("pageerror", lambda error: self.errors.append(error))
        page.on("request", lambda request: self.requests.append(request.url))
        page.goto(address)
        if name:
            page.get_by_label("Name").fill(name)
            page.get_by_label("Password").fill(PASSWORD)
            page.get_by_role("button", name="Sign in").click()
        self.box, self.thumbnails = page.locator("#message textarea"), page.locator("#tray li")
        self.pane, self.thought = (
            page.locator("#live .thought-group .title"),
            page.locator("#live .thought-group .content"),
        )
        self.answer = page.locator("#live [data-testid=bot] > .message-content:not(:has(.reply-end, .waiting))")
        self.end, self.questions = page.locator("#live .reply-end"), page.locator("#history .typed")
        self.stop, self.answer_now = page.locator("#message .stop-button"), page.locator("#answer-now")
        expect(page.locator("#welcome button").first if welcomed else self.end).to_be_visible()
        expect(self.box).to_be_visible()

    def attach(self, *paths, by="picker"):
        before = self.thumbnails.count()
        if by == "picker":
            with self.page.expect_file_chooser() as chooser:
                self.page.get_by_label("Upload a file").click()
            chooser.value.set_files(paths)
        else:
            self.transfer(by, *paths)
        expect(self.thumbnails).to_have_count(before + len(paths))

    def transfer(self, by, *paths):
        self.page.evaluate(
            _TRANSFER, [by, [[path.name, base64.b64encode(path.read_bytes()).decode()] for path in paths]]
        )

    def choose(self, level):
        """Of thinking, or of detail."""
        self.page.get_by_role("radio", name=level).check()

    def send(self, text):
        self.box.fill(text)
        self.box.press("Enter")

    def settle(self):
        """Make one round trip to the server. Whatever the page had sent before has then been answered."""
        self.page.get_by_label("Search chats").fill("zyzzyva")
        expect(self.page.locator("#chats .list")).to_have_text("No chat has these words.")

    def ask(self, text):
        """Send, and wait for the whole reply."""
        count = self.questions.count()
        self.send(text)
        expect(self.questions).to_have_count(count + 1)
        expect(self.end).to_be_visible()
        expect(self.stop).to_be_hidden()


def drop(page, *paths):
    """The browser itself carries it out, so a path may be a folder."""
    session = page.context.new_cdp_session(page)
    data = {"items": [], "files": list(map(str, paths)), "dragOperationsMask": 1}
    for step in ("dragEnter", "dragOver", "drop"):
        session.send("Input.dispatchDragEvent", {"type": step, "x": 600, "y": 300, "data": data})


def chromium():
    found = map(shutil.which, ("chromium-headless-shell", "chromium", "chromium-browser", "google-chrome"))
    path = os.environ.get("CHROMIUM") or next(filter(None, found), None)
    return path or pytest.skip("needs Chromium on the PATH, or its path in CHROMIUM")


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
