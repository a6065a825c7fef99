"""The page in Chromium, as a user works it."""

import base64
import os
import shutil

import pytest
from playwright.sync_api import expect

from tests.support.servers import eventually
from tests.support.toy import MEDIA
from tests.support.visitor import PASSWORD

FAKE_CAMERA = ["--use-fake-device-for-media-stream", "--use-fake-ui-for-media-stream"]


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
    """The browser itself carries it out, so a path may be a folder. It aims at the header, which is not redrawn."""
    session = page.context.new_cdp_session(page)
    data = {"items": [], "files": list(map(str, paths)), "dragOperationsMask": 1}
    for step in ("dragEnter", "dragOver", "drop"):
        session.send("Input.dispatchDragEvent", {"type": step, "x": 600, "y": 5, "data": data})


def chromium():
    found = map(shutil.which, ("chromium-headless-shell", "chromium", "chromium-browser", "google-chrome"))
    path = os.environ.get("CHROMIUM") or next(filter(None, found), None)
    return path or pytest.skip("needs Chromium on the PATH, or its path in CHROMIUM")


class Bench:
    def __init__(self, chat, view):
        self.page, self.output = chat.page, chat.page.locator("#bench .output")
        self.problem = chat.page.locator("#bench .pane > .problem")
        self.open(view)

    def open(self, view):
        self.page.get_by_role("tab", name="Bench").click()
        self.page.get_by_role("tab", name=view).click()

    def drop(self, *paths):
        drop(self.page, *paths)

    def press(self, name):
        self.page.locator("#bench").get_by_role("button", name=name, exact=True).click()

    def run(self, question=None):
        if question:
            self.page.get_by_label("Question", exact=True).fill(question)
        self.press("Run")

    def export(self, name):
        with self.page.expect_download() as download:
            self.page.get_by_role("link", name=name, exact=True).click()
        return download.value.path()

    def setting(self, variant, name):
        card = self.page.locator("#bench fieldset").nth(variant)
        card.locator("details").evaluate("(own) => (own.open = true)")
        return card.get_by_label(name, exact=True)


def click(chat, name):
    chat.page.get_by_role("button", name=name, exact=True).last.click()


def option(chat, name):
    chat.page.locator("#chats .row:has([aria-current]) button").click()
    chat.page.locator("#chats .menu").get_by_text(name).click()


SRT = "".join(
    f"{number}\n00:0{number}:00,000 --> 00:0{number}:09,000\n{text}\n\n"
    for number, text in enumerate(["Welcome, all.", "The <b>pier</b> is closed.", "The ferry is late.", "Goodbye."], 1)
)


def kept_on_disk(home):
    return "".join(path.read_text() for path in home.glob("drafts/*/*/draft.json"))


RED = "A red shape at the top."


def describe(chat):
    chat.attach(MEDIA / "red-top.png")
    chat.ask("Describe the picture.")
    expect(chat.answer).to_have_text(RED)
    picture = chat.page.locator("#history img[src*='media/']").first
    eventually(lambda: picture.evaluate("(image) => image.naturalWidth"))
    return picture.evaluate("(image) => image.src")
