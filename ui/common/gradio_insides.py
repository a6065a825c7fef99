"""All that the server knows of Gradio beyond its documented API. `assets/page/modules/gradio.js` is its counterpart.

`tests/ui/common/test_gradio_contract.py` fails when Gradio changes any of it.
Mull is pinned to the minor version that passed.
"""

import contextlib
import os
import re
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import gradio as gr
import gradio.queueing
from gradio.context import LocalContext
from gradio.route_utils import upload_fn
from gradio.utils import get_upload_folder
from starlette.requests import Request

UPLOAD_PATH = "/gradio_api/upload"
FILE_PREFIX = "/gradio_api/file="  # an upload's path on the server follows it
EVENT_PATH = "/gradio_api/queue/join"  # a page posts each event here
UPDATES_PATH = "/gradio_api/queue/data"  # and reads their outcomes here
SESSION_FIELD = "session_hash"  # in an event's body, and in the query for its updates
STATIC_PATHS = re.compile(r"/(assets|static)/.+|/theme\.css|/favicon\.ico|/gradio_api/startup-events")
PAGE_PATHS = re.compile(r"/|/config/?|/gradio_api/(info|app_id)/?")

QUEUE_POLL_SECONDS = 0.05
PROGRESS_POLL_SECONDS = 1  # no event of the page reports progress through Gradio

# A Chatbot expands tabs, ends HTML at an empty line, and looks for markers of its own that have "%" or a backtick.
_ENTITIES = {ord(character): f"&#{ord(character)};" for character in "\n\t%`"}


class Page(gr.Blocks):
    """Blocks that open no connection besides those of their events."""

    def get_config_file(self) -> Any:
        self.space_id = None  # or a Space's page would fetch the hub's bar, and its fonts
        # A browser gives a server six connections. Gradio's heartbeat would hold one for each tab, even a hidden one.
        return super().get_config_file() | {"connect_heartbeat": False}


def slow_down_polling(blocks: gr.Blocks) -> None:
    """Gradio's queue looks for events a thousand times a second, and each look stalls the model's threads."""
    blocks._queue.sleep_when_free = QUEUE_POLL_SECONDS
    blocks._queue.progress_update_sleep_when_free = PROGRESS_POLL_SECONDS
    os.environ["GRADIO_ANALYTICS_CACHE_FREQUENCY"] = str(sys.maxsize)  # or it sums up all events after each one


def stop_server(blocks: gr.Blocks) -> None:
    """Gradio never ends the stream of a page whose event was cut off, and that page would not turn to a new server."""
    connections = blocks.server.server_state.connections
    blocks.close(verbose=False)
    for connection in connections.copy():
        with contextlib.suppress(RuntimeError):  # the loop has ended meanwhile
            connection.loop.call_soon_threadsafe(connection.transport.close)


def report_failures_with(report: Callable[[], None]) -> None:
    """Gradio would print a failed event's exception, whose message may quote a prompt. It has no setting for that."""
    gradio.queueing.traceback = SimpleNamespace(print_exc=report)  # type: ignore[assignment]


def event_owner() -> str:
    """Returns the owner that authentication gave the event at hand."""
    request = LocalContext.request.get(None)
    assert request
    return request.state.owner


def is_known_event(request: Request, event: Any) -> bool:
    """Whether a posted event is one that the page has."""
    return event["fn_index"] in request.app.get_blocks().fns


def files_named_in(event: Any) -> Iterator[str]:
    """Gradio takes any object with a `path` for a file, and would read or download it."""
    if isinstance(event, dict):
        if "path" in event:
            yield str(event["path"])
        for value in event.values():
            yield from files_named_in(value)
    elif isinstance(event, list):
        for value in event:
            yield from files_named_in(value)


def upload_folder() -> Path:
    """Gradio's components take only files from below this."""
    return Path(get_upload_folder()).resolve()


async def save_uploads(request: Request, folder: Path) -> list[str]:
    """Saves each file of a form as `DIGEST/NAME` in the folder, and returns their paths."""
    paths, _, _ = await upload_fn(request, str(folder), float("inf"), None)
    return paths


def mermaid_address() -> str:
    """Gradio comes with Mermaid, as a module whose name has a hash in it."""
    (module,) = (Path(gr.__file__).parent / "templates" / "frontend" / "assets").glob("mermaid.core-*.js")
    return f"assets/{module.name}"


def unchanged_by_chatbot(html: str) -> str:
    """Writes a block of HTML so that a Chatbot, which reads it as Markdown, shows it as it is."""
    return html.translate(_ENTITIES)
