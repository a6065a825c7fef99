"""Time a streaming reply in Chromium: python -m benchmarks.page [--model MODEL]

First, how long after its last token a fast, long reply is whole on a page that holds a long chat. Then, with a model,
how much an open page slows its decoding.
"""

import argparse
import itertools
import os
import shutil
import statistics
import tempfile
import threading
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager

import numpy as np
import psutil
from PIL import Image
from playwright.sync_api import Page, sync_playwright

from core import Answer, Attachment, Finished, Request, Stopping, Stream
from core.chats.records import SavedReply, Text, Thought
from core.chats.store import ChatStore
from core.engine.manager import ModelManager
from core.request.events import Timings, Usage
from core.system.paths import home
from core.system.settings import ModelSettings, ServerSettings
from ui.server import serving

TOKENS, RATE, TURNS, PICTURES, LAST = 4000, 200, 100, 10, "Finis"
TEXT = (
    "## A heading\n\nSome **bold** prose with `code`, the formula $a^2 + b^2$ and a few more plain words after it. "
    "Another sentence follows, of about the length that a model would write.\n\n- one item\n- a second item\n\n"
    "```python\ndef add(a, b):\n    return a + b\n```\n\n"
)  # fmt: skip


def long_chat() -> str:
    with closing(ChatStore(home() / "chats")) as store:
        parent = None
        for number in range(TURNS):
            files = []
            if number % (TURNS // PICTURES) == 0:
                noise = np.random.default_rng(number).integers(0, 255, (1500, 2000, 3), np.uint8)
                Image.fromarray(noise).save(path := home() / f"{number}.jpg")
                files = [Attachment.from_path(path)]
            turn = store.add("", "long", parent, f"Question {number}?", files)
            store.save(
                turn.model_copy(
                    update={"reply": SavedReply(state="stop", parts=(Thought(text="Hm."), Text(text=TEXT)))}
                )
            )
            parent = turn.id
    return "long"


@contextmanager
def opened(model: str, port: int) -> Iterator[tuple[ModelManager, Page, str]]:
    (manager := ModelManager(ModelSettings(model=model))).load()
    with serving(manager, ServerSettings(no_browser=True, port=port)) as (address, _), sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=os.environ.get("CHROMIUM") or shutil.which("chromium"))
        engine = manager.engine
        manager.pool.wrap = lambda _: engine  # one wrapper for every request, so that its `stream` can be replaced
        yield manager, browser.new_page(), address


def send(page: Page, address: str, wait_for: str) -> None:
    page.goto(address)
    page.wait_for_selector(wait_for)
    page.wait_for_timeout(2000)
    page.fill("#message textarea", "Go on.")
    page.keyboard.press("Enter")


def lag(port: int) -> None:
    chat, ended = long_chat(), list[float]()

    def write(stream: Stream) -> None:
        began, pieces = time.time(), itertools.cycle(TEXT[at : at + 4] for at in range(0, len(TEXT), 4))
        for number in range(1, TOKENS + 1):
            time.sleep(max(began + number / RATE - time.time(), 0))
            stream.put(Answer(next(pieces) if number < TOKENS else f"\n\n{LAST}"))
        ended.append(began + TOKENS / RATE)
        stream.put(Finished("stop", Usage(0, 0, TOKENS, 0), Timings(0, 0, TOKENS / RATE)))

    def scripted(request: Request) -> Stream:
        threading.Thread(target=write, args=(stream := Stream(),)).start()
        return stream

    with opened("demo", port) as (manager, page, address):
        manager.engine.stream = scripted  # type: ignore[method-assign]
        send(page, f"{address}?chat={chat}", "#live .reply-end")
        whole = f"document.querySelector('#live').textContent.includes('{LAST}') && Date.now()"
        shown = page.wait_for_function(whole, polling=50, timeout=200_000).json_value() / 1000
        print(f"Whole on the page {shown - ended[0]:.2f} s after its last token")


def cost(model: str, port: int, rounds: int) -> None:
    speeds: dict[str, list[float]] = {"no page": [], "page": [], "page, browser paused": []}
    with opened(model, port) as (manager, page, address):
        start, streams = manager.engine.stream, list[Stream]()

        def bounded(request: Request) -> Stream:
            streams.append(start(Request(request.messages, stopping=Stopping(max_tokens=200, ignore_eos=True))))
            return streams[-1]

        manager.engine.stream = bounded  # type: ignore[method-assign]
        for _, (case, measured) in itertools.product(range(rounds), speeds.items()):
            streams.clear()
            send(page, address, "#welcome button")
            page.wait_for_selector("#message .stop-button")
            if case == "no page":
                page.goto("about:blank")
            drawing = [
                p for p in psutil.Process().children(recursive=True) if "--type=renderer" in " ".join(p.cmdline())
            ]
            for process in drawing if "paused" in case else ():  # the server goes on sending, as to another machine
                process.suspend()
            measured.append(streams[0].result().finished.tokens_per_second)
            for process in drawing if "paused" in case else ():
                process.resume()
    for case, measured in speeds.items():
        share = statistics.median(measured) / statistics.median(speeds["no page"])
        print(f"{case:22} {statistics.median(measured):6.1f} tokens/s  {share:.0%}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--port", type=int, default=7871)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        os.environ |= {"MULL_HOME": folder, "GRADIO_ANALYTICS_ENABLED": "False"}
        lag(arguments.port)
        if arguments.model:
            cost(arguments.model, arguments.port, arguments.rounds)


if __name__ == "__main__":
    main()
