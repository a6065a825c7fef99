"""One MCP server, through the official SDK. The SDK is asynchronous, so each connection has a thread with a loop."""

import asyncio
import concurrent.futures
import contextlib
import logging
import math
import os
import threading
import time
from collections.abc import AsyncIterator, Callable, Iterator, Mapping, Sequence
from typing import Any, Literal, TextIO

import anyio
import httpx2

from core.request.errors import MullError
from core.request.events import Progress
from core.system.logs import log
from core.tools.base import CallContext, ToolError
from core.tools.config import ServerEntry, expanded

LOOK_SECONDS = 0.05
SILENT_SECONDS = 5
LAST_WORDS = 400  # bytes of what a server printed before it failed
MAX_TIME_LIMITS = 60  # that one call may take, however much progress it reports
_MISFIT = "(The tool ran. Its result does not fit the tool's own output schema, and may be incomplete.)"
_WANTS_SIGN_IN = "wants a sign-in (HTTP {}): put a valid token in its entry's Authorization header. Mull has no OAuth"
State = Literal["starting", "ready", "failed"]
logging.getLogger("mcp").setLevel(logging.CRITICAL)  # it would log each stray line, with a traceback


class Connection:
    """It starts when it is made, and cannot be started again."""

    def __init__(self, name: str, entry: ServerEntry, start_seconds: float) -> None:
        self.name = name
        self.entry = entry
        self.state: State = "starting"
        self.problem = ""
        self.last_words = ""  # only for the operator, since they may hold paths or keys
        self._start_failed_at = -math.inf
        self.tools: Sequence[Any] = ()
        self.tool_changes = 0
        self.instructions = ""
        self.last_used = time.time()
        self._printed = b""
        self._refused_with = 0  # the status of the latest HTTP request, if it was refused for want of a sign-in
        self._tools_changed = asyncio.Event()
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

    def is_idle(self, since: float) -> bool:
        return self.last_used < since and not self._calls and self.state != "starting"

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

    def call(self, tool: str, arguments: Mapping[str, Any], seconds: float, context: CallContext) -> tuple[Any, str]:
        """Returns the SDK's result, and a remark on it. A call is sent once, whatever happens.

        `seconds` count from the server's last report of progress.
        """
        started = time.monotonic()
        progress = Progress("")
        deadline = started + seconds
        stopped = context.stopped

        async def on_progress(done: float, total: float | None, message: str | None) -> None:
            nonlocal deadline, progress
            deadline = min(time.monotonic() + seconds, started + MAX_TIME_LIMITS * seconds)
            progress = Progress((message or "")[:200], min(max(done / total, 0), 1) if total else None)

        if self.state != "ready":
            raise ToolError(self.problem)
        calling = asyncio.run_coroutine_threadsafe(self._call(tool, arguments, on_progress), self._loop)
        self._calls.add(calling)
        calling.add_done_callback(self._calls.discard)
        while not concurrent.futures.wait([calling], LOOK_SECONDS).done:
            context.report(progress)
            self.last_used = time.time()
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
            raise ToolError(f"The MCP server {self.name} {self._reason_for_call(error)}") from error

    async def _call(self, tool: str, arguments: Mapping[str, Any], on_progress: Callable[..., Any]) -> tuple[Any, str]:
        result = await self._client.call_tool(tool, dict(arguments), progress_callback=on_progress)
        remark = ""
        with anyio.move_on_after(SILENT_SECONDS):
            try:
                if not result.is_error:
                    await self._client.session.validate_tool_result(tool, result)
            except Exception:
                remark = _MISFIT
            if self._tools_may_change:  # the next step must have them, and a notification may come too late for that
                await self._list_tools_again()
        return result, remark

    def _reason_for_call(self, error: BaseException) -> str:
        from mcp import MCPError

        if self._refused_with:
            return f"{_WANTS_SIGN_IN.format(self._refused_with)}."
        if isinstance(error, MCPError):
            return f"answered with an error: {str(error)[:500]}"
        return "gave an answer that is no result of a tool. The call may have had effect."

    @property
    def _tools_may_change(self) -> bool:
        return bool(getattr(self._client.server_capabilities.tools, "list_changed", False))

    async def _list_tools_again(self) -> None:
        with contextlib.suppress(Exception):  # the next call finds out what is wrong
            if (tools := await _all_tools(self._client)) != self.tools:
                self.tools = tools
                self.tool_changes += 1

    async def _follow_tools(self) -> None:
        async with anyio.create_task_group() as tasks:
            if self._tools_may_change:
                tasks.start_soon(self._subscribe)
            while await self._tools_changed.wait():
                self._tools_changed.clear()
                await self._list_tools_again()

    async def _subscribe(self) -> None:
        """From protocol 2026-07-28 on, a server tells only those who ask. The SDK refuses this for an older one."""
        with contextlib.suppress(Exception):
            while True:
                async with self._client.listen(tools_list_changed=True) as changes:
                    async for _ in changes:
                        self._tools_changed.set()
                await anyio.sleep(SILENT_SECONDS)
                self._tools_changed.set()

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
        with self._standard_error() as printed:
            try:
                with anyio.move_on_after(self._start_seconds) as self._scope:
                    async with self._connected(printed) as client:
                        self.tools = await _all_tools(client)
                        self.instructions = client.instructions or ""
                        self._client = client
                        self._scope.deadline = math.inf
                        self.state = "ready"
                        if not self._closing:
                            await self._follow_tools()
                reason = "was closed" if self._closing else f"did not start within {self._start_seconds:g} seconds"
            except Exception as error:
                reason = self._reason_for(_innermost(error))
        self.last_words = self.last_words or self._printed.decode(errors="replace").strip()
        if not self._closing:
            log.warning(f"The MCP server {self.name} {reason}. {self.last_words}".strip())
        self._fail(reason)

    @contextlib.contextmanager
    def _standard_error(self) -> Iterator[TextIO]:
        """Gives a pipe for the server to write to. Only the end of what it writes is kept."""
        reading, writing = os.pipe()

        def keep_the_end() -> None:
            while chunk := os.read(reading, 1 << 16):
                self._printed = (self._printed + chunk)[-LAST_WORDS:]
            os.close(reading)

        (reader := threading.Thread(target=keep_the_end, name=f"mcp {self.name} stderr", daemon=True)).start()
        with os.fdopen(writing, "w") as pipe:
            yield pipe
        reader.join(0.5)  # a process that the server left behind may hold the pipe open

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
                transport = sse_client(expanded(entry.url), headers, httpx_client_factory=self._http_client)
            else:
                http = await stack.enter_async_context(self._http_client(headers))
                transport = streamable_http_client(expanded(entry.url), http_client=http)
            client = Client(transport, message_handler=self._on_message, cache=None, validate_tool_results=False)
            yield await stack.enter_async_context(client)

    def _http_client(self, headers: Any = None, timeout: Any = None, auth: Any = None) -> httpx2.AsyncClient:
        """The SDK's errors do not have the status. The arguments are those of its factories."""

        async def note_status(response: httpx2.Response) -> None:
            if response.request.method == "POST" or self.entry.type == "sse":
                self._refused_with = response.status_code if response.status_code in (401, 403) else 0

        return httpx2.AsyncClient(headers=headers, timeout=None, event_hooks={"response": [note_status]})

    async def _on_message(self, message: object) -> None:
        self._prints_rubbish |= isinstance(message, ValueError)
        if getattr(message, "method", "") == "notifications/tools/list_changed":
            self._tools_changed.set()

    def _reason_for(self, error: BaseException) -> str:
        if isinstance(error, MullError):
            return f"cannot be started, as {error}"
        if self._refused_with:
            return _WANTS_SIGN_IN.format(self._refused_with)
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
    if client.server_capabilities.tools is None:  # it has only resources or prompts
        return []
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
