"""One MCP server, through the official SDK. The SDK is asynchronous, so each connection has a thread with a loop."""

import asyncio
import concurrent.futures
import contextlib
import logging
import math
import os
import tempfile
import threading
import time
from collections.abc import AsyncIterator, Mapping, Sequence
from typing import Any, Literal, TextIO

import anyio
import httpx2

from core.request.errors import MullError
from core.system.logs import log
from core.system.paths import scratch
from core.tools.base import ToolError
from core.tools.config import Entry, expanded

LOOK_SECONDS = 0.05
SILENT_SECONDS = 5
LAST_WORDS = 400  # characters of what a server printed before it failed
State = Literal["starting", "ready", "failed"]
logging.getLogger("mcp").setLevel(logging.CRITICAL)  # it would log each stray line, with a traceback


class Connection:
    """It starts when it is made, and cannot be started again."""

    def __init__(self, name: str, entry: Entry, start_seconds: float) -> None:
        self.name = name
        self.entry = entry
        self.state: State = "starting"
        self.problem = ""
        self.last_words = ""  # only for the operator, since they may hold paths or keys
        self._start_failed_at = -math.inf
        self.tools: Sequence[Any] = ()
        self._start_seconds = start_seconds
        self._prints_rubbish = False
        self._client: Any = None
        self._calls = set[concurrent.futures.Future[Any]]()  # under way
        self._loop = asyncio.new_event_loop()
        self._task = self._loop.create_task(self._serve())
        self._scope: anyio.CancelScope | None = None
        self._closing = False
        self._thread = threading.Thread(target=self._run_loop, name=f"mcp {name}", daemon=True)
        self._thread.start()

    @property
    def seconds_since_failed_start(self) -> float:
        """Infinite, if it did start."""
        return time.monotonic() - self._start_failed_at

    def close(self) -> None:
        """Ends the server's process, by force if it lingers."""
        self._end()
        self._thread.join()

    def end_if_silent(self) -> None:
        """The SDK does not tell of a server that has died or hung between calls, so this asks it something."""
        if self.state != "ready" or self._calls:  # one that is at work may be slow to answer
            return
        asking = asyncio.run_coroutine_threadsafe(self._client.session.list_tools(), self._loop)
        try:
            asking.result(min(SILENT_SECONDS, self._start_seconds))
        except (Exception, concurrent.futures.CancelledError):
            self._fail("stopped answering")
            self.close()

    def call(self, tool: str, arguments: Mapping[str, Any], seconds: float, stopped: threading.Event) -> Any:
        """Returns the SDK's result. A call is sent once, whatever happens."""
        deadline = time.monotonic() + seconds
        if self.state != "ready":
            raise ToolError(self.problem)
        calling = asyncio.run_coroutine_threadsafe(self._client.call_tool(tool, dict(arguments)), self._loop)
        self._calls.add(calling)
        calling.add_done_callback(self._calls.discard)
        while not concurrent.futures.wait([calling], LOOK_SECONDS).done:
            if not self._thread.is_alive():
                raise ToolError(self.problem)
            if stopped.is_set() or time.monotonic() > deadline:
                calling.cancel()
                late = f"The MCP server {self.name} did not answer within {seconds:g} seconds{self._rubbish}."
                raise ToolError(
                    f"{'The user stopped this call.' if stopped.is_set() else late} It may have had effect."
                )
        try:
            return calling.result()
        except (Exception, concurrent.futures.CancelledError) as error:
            if isinstance(error, concurrent.futures.CancelledError) or _is_closed(error):
                self._fail("stopped running")
                self._end()
                raise ToolError(f"{self.problem} The call may have had effect.") from error
            raise ToolError(f"The MCP server {self.name} refused the call: {str(error)[:500]}") from error

    @property
    def _rubbish(self) -> str:
        return ", and printed what is not MCP" if self._prints_rubbish else ""

    def _end(self) -> None:
        self._closing = True
        with contextlib.suppress(RuntimeError):  # the loop has ended already
            self._loop.call_soon_threadsafe(self._cancel)

    def _cancel(self) -> None:
        if self._scope:
            self._scope.cancel()

    def _run_loop(self) -> None:
        with asyncio.Runner(loop_factory=lambda: self._loop) as runner:
            runner.run(asyncio.wait([self._task]))

    async def _serve(self) -> None:
        with tempfile.TemporaryFile("w+", encoding="utf-8", errors="replace", dir=scratch()) as printed:
            try:
                with anyio.move_on_after(self._start_seconds) as self._scope:
                    async with self._connected(printed) as client:
                        self.tools = await _all_tools(client)
                        self._client = client
                        self._scope.deadline = math.inf
                        self.state = "ready"
                        if not self._closing:
                            await anyio.sleep_forever()
                reason = "was closed" if self._closing else f"did not start within {self._start_seconds:g} seconds"
            except Exception as error:
                reason = self._reason_for(_innermost(error))
            printed.seek(max(printed.seek(0, os.SEEK_END) - LAST_WORDS, 0))
            self.last_words = self.last_words or printed.read().strip()
        if not self._closing:
            log.warning(f"The MCP server {self.name} {reason}. {self.last_words}".strip())
        self._fail(reason)

    @contextlib.asynccontextmanager
    async def _connected(self, printed: TextIO) -> AsyncIterator[Any]:
        from mcp import Client, StdioServerParameters, stdio_client  # it takes a second to import
        from mcp.client.sse import sse_client
        from mcp.client.streamable_http import streamable_http_client

        if self._closing:
            raise ToolError("it was closed")
        entry = self.entry
        headers = {name: expanded(value) for name, value in entry.headers.items()}
        async with contextlib.AsyncExitStack() as stack:
            if entry.command:
                program = StdioServerParameters(
                    command=os.path.expanduser(expanded(entry.command)),  # noqa: PTH111 (a command is not always a path)
                    args=[expanded(argument) for argument in entry.args],
                    env={name: expanded(value) for name, value in entry.env.items()},
                    cwd=expanded(entry.cwd) if entry.cwd else None,
                )
                transport = stdio_client(program, printed)
            elif entry.type == "sse":
                transport = sse_client(expanded(entry.url), headers)
            else:
                http = await stack.enter_async_context(httpx2.AsyncClient(headers=headers, timeout=None))
                transport = streamable_http_client(expanded(entry.url), http_client=http)
            yield await stack.enter_async_context(Client(transport, message_handler=self._on_message))

    async def _on_message(self, message: object) -> None:
        self._prints_rubbish |= isinstance(message, ValueError)

    def _reason_for(self, error: BaseException) -> str:
        if isinstance(error, MullError):
            return f"cannot be started, as {error}"
        if isinstance(error, ImportError):
            return "cannot be started without version 2 of the mcp package: install it"
        if _is_closed(error):
            return "stopped running" if self.state == "ready" else "ended as soon as it was started"
        self.last_words = str(error)
        if isinstance(error, OSError) and self.entry.command:
            return f"cannot be started ({error.strerror}): check its command, and that it is installed"
        if isinstance(error, httpx2.HTTPError):
            return "cannot be reached: check its url, and that it is running"
        return "did not answer as an MCP server does: check its entry"

    def _fail(self, reason: str) -> None:
        if self.state != "failed":
            self.problem = f"The MCP server {self.name} {reason}{self._rubbish}."
            if self.state == "starting":
                self._start_failed_at = time.monotonic()
            self.state = "failed"


async def _all_tools(client: Any) -> list[Any]:
    page = await client.list_tools()
    tools = list(page.tools)
    while page.next_cursor:
        page = await client.list_tools(cursor=page.next_cursor)
        tools += page.tools
    return tools


def _innermost(error: BaseException) -> BaseException:
    return _innermost(error.exceptions[0]) if isinstance(error, BaseExceptionGroup) else error


def _is_closed(error: BaseException) -> bool:
    from mcp import ConnectionClosedError

    return isinstance(error, ConnectionClosedError | anyio.ClosedResourceError | anyio.BrokenResourceError)
