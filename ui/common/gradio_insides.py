"""All that the server knows of Gradio beyond its documented API. `assets/page/modules/gradio.js` is its counterpart.

`tests/ui/common/test_gradio_contract.py` fails when Gradio changes any of it.
Mull is pinned to the minor version that passed.
Only the functions import Gradio, since the API starts without it.
"""

import os
import re
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from types import SimpleNamespace
from typing import TYPE_CHECKING, Any

from starlette.requests import Request
from starlette.types import ASGIApp

if TYPE_CHECKING:
    import gradio as gr

STARTUP_PATH = "/gradio_api/startup-events"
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


def new_page(**arguments: Any) -> "gr.Blocks":
    """Blocks that open no connection besides those of their events."""
    import gradio as gr

    class Page(gr.Blocks):
        def get_config_file(self) -> Any:
            self.space_id = None  # or a Space's page would fetch the hub's bar, and its fonts
            # A browser gives a server six connections. Gradio's heartbeat would hold one for each tab, even if hidden.
            return super().get_config_file() | {"connect_heartbeat": False}

    return Page(**arguments)


def launch_within(blocks: "gr.Blocks", serve: Callable[[ASGIApp], None], **arguments: Any) -> None:
    """Launches the page, as a Space expects, but hands its application to a server that is running already."""
    from unittest import mock

    def start_server(app: ASGIApp, server_name: str, server_port: int, **_: Any) -> tuple[str, int, str, None]:
        serve(app)
        host = "localhost" if server_name == "0.0.0.0" else server_name
        return server_name, server_port, f"http://{host}:{server_port}/", None

    # It would also ask for the page, which is not served until this returns.
    with mock.patch("gradio.http_server.start_server", start_server), mock.patch("gradio.networking.url_ok"):
        blocks.launch(**arguments)


def slow_down_polling(blocks: "gr.Blocks") -> None:
    """Gradio's queue looks for events a thousand times a second, and each look stalls the model's threads."""
    blocks._queue.sleep_when_free = QUEUE_POLL_SECONDS
    blocks._queue.progress_update_sleep_when_free = PROGRESS_POLL_SECONDS
    os.environ["GRADIO_ANALYTICS_CACHE_FREQUENCY"] = str(sys.maxsize)  # or it sums up all events after each one


def report_failures_with(report: Callable[[], None]) -> None:
    """Gradio would print a failed event's exception, whose message may quote a prompt. It has no setting for that."""
    import gradio.queueing

    gradio.queueing.traceback = SimpleNamespace(print_exc=report)  # type: ignore[assignment]


def event_owner() -> str:
    """Returns the owner that authentication gave the event at hand."""
    from gradio.context import LocalContext

    request = LocalContext.request.get(None)
    assert request
    return request.state.owner


def is_known_event(app: Any, event: Any) -> bool:
    """Whether a posted event is one that the page has."""
    return event["fn_index"] in app.get_blocks().fns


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
    from gradio.utils import get_upload_folder

    return Path(get_upload_folder()).resolve()


async def save_uploads(request: Request, folder: Path) -> list[str]:
    """Saves each file of a form as `DIGEST/NAME` in the folder, and returns their paths."""
    from gradio.route_utils import upload_fn

    paths, _, _ = await upload_fn(request, str(folder), float("inf"), None)
    return paths


def mermaid_address() -> str:
    """Gradio comes with Mermaid, as a module whose name has a hash in it."""
    import gradio as gr

    (module,) = (Path(gr.__file__).parent / "templates" / "frontend" / "assets").glob("mermaid.core-*.js")
    return f"assets/{module.name}"


def unchanged_by_chatbot(html: str) -> str:
    """Writes a block of HTML so that a Chatbot, which reads it as Markdown, shows it as it is."""
    return html.translate(_ENTITIES)
