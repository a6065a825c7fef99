"""The MCP servers that Mull has been told of. Each starts at first need, and ends with Mull."""

import re
import threading
import time
from collections import Counter
from collections.abc import Collection, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from core.request.errors import MullError
from core.request.progress import Progress, Report
from core.system.paths import replacing
from core.system.settings import ToolSettings
from core.tools.base import CallContext, Outcome, Tool, ToolError
from core.tools.config import Entry, parse_config, read_config_text
from core.tools.connection import LOOK_SECONDS, Connection
from core.tools.results import outcome_of

RETRY_SECONDS = 60  # after a failed start, so that not every question waits for a server that hangs
MOST_DESCRIPTION = 4000  # characters


def switch_of(server: str, tool: str) -> str:
    """Names one tool among those that a chat has switched off. A whole server goes by its own name."""
    return f"{server}/{tool}"


class Servers:
    def __init__(self, settings: ToolSettings | None = None, usual_file: Path | None = None) -> None:
        """`usual_file` is read if there is no `--mcp`. A mistake in that one is only shown, to be mended."""
        self.settings = settings = settings or ToolSettings(mcp=None)
        self.file = settings.mcp or usual_file
        self.entries: dict[str, Entry] = {}
        self.text = ""
        self.problem = ""
        self._connections: dict[str, Connection] = {}
        self._lock = threading.Lock()
        self._closed = False
        try:
            if self.file and (settings.mcp or self.file.exists()):
                self.text = read_config_text(self.file)
                self.entries = parse_config(self.text)
        except MullError as error:
            if settings.mcp:
                raise
            self.problem = str(error)

    @property
    def summary(self) -> object:
        """Differs whenever a server's state or the list has changed."""
        return hash(self.text), [(id(known), known.state) for known in list(self._connections.values())]

    def connection(self, name: str) -> Connection | None:
        return self._connections.get(name)

    def save(self, text: str) -> None:
        """Writes the file anew. The servers whose entries have changed are ended."""
        assert self.file
        entries = parse_config(text)
        with replacing(self.file.resolve()) as unfinished:
            unfinished.touch(mode=0o600)  # it may hold keys
            unfinished.write_text(text, encoding="utf-8")
        self.entries, self.text, self.problem = entries, text, ""
        self._end([name for name, known in list(self._connections.items()) if known.entry != entries.get(name)])

    def restart(self, name: str) -> None:
        self._end([name])
        self._started(name)

    def close(self) -> None:
        self._closed = True
        self._end(list(self._connections))

    def are_started(self, excluding: Collection[str]) -> bool:
        """Starts those that are not switched off, and returns whether each is now ready or has failed."""
        states = [self._started(name).state for name in self._wanted(excluding)]
        return "starting" not in states

    def start(self, report: Report, excluding: Collection[str]) -> None:
        """Waits until each is ready or has failed. To stop that, `report` may raise."""
        for connection in [self._started(name) for name in self._wanted(excluding)]:
            while connection.state == "starting":
                report(Progress(f"Starting the MCP server {connection.name}"))
                time.sleep(LOOK_SECONDS)

    def problems(self, excluding: Collection[str]) -> list[str]:
        connections = filter(None, map(self.connection, self._wanted(excluding)))
        return [connection.problem for connection in connections if connection.state == "failed"]

    def tools(self, excluding: Collection[str], taken: Collection[str] = ()) -> list[Tool]:
        """Returns those of the servers that are ready. Where names clash, each has its server's name in front."""
        tools = [
            self.tool(connection, listed)
            for connection in filter(None, map(self.connection, self._wanted(excluding)))
            for listed in connection.tools
            if connection.state == "ready" and switch_of(connection.name, listed.name) not in excluding
        ]
        uses = Counter([*taken, *(tool.name for tool in tools)])
        clashing = [tool for tool in tools if uses[tool.name] > 1]
        # A name that is made here goes before a tool's own, or a server could take on another's leave by its name.
        made_names = {_with_server(tool) for tool in clashing}
        named: dict[str, Tool] = {}
        for tool in tools:
            name = _with_server(tool) if uses[tool.name] > 1 or tool.name in made_names else tool.name
            while name in named or name in taken:
                name += "_"
            named[name] = replace(tool, name=name)
        return list(named.values())

    def tool(self, connection: Connection, listed: Any) -> Tool:
        return Tool(
            name=_plain(listed.name),
            description=(listed.description or "")[:MOST_DESCRIPTION],
            parameters=listed.input_schema,
            run=partial(self._call, connection.name, connection.entry, listed.name),
            server=connection.name,
            full_name=switch_of(connection.name, listed.name),
            leave_key=f"{switch_of(connection.name, listed.name)} {connection.entry.fingerprint}",
        )

    def _call(self, name: str, entry: Entry, tool: str, arguments: Mapping[str, Any], call: CallContext) -> Outcome:
        """A server that has crashed or hung since the last call is started again."""
        if self.entries.get(name) != entry:
            raise ToolError(f"The MCP server {name} has been changed or removed since this reply began.")
        self._started(name).end_if_silent()
        connection = self._started(name)
        while connection.state == "starting":
            if call.stopped.wait(LOOK_SECONDS):
                raise ToolError("The user stopped this call before it ran.")
        return outcome_of(connection.call(tool, arguments, self.settings.tool_seconds, call.stopped), tool)

    def _wanted(self, excluding: Collection[str]) -> list[str]:
        return [name for name in self.entries if name not in excluding]

    def _started(self, name: str) -> Connection:
        with self._lock:
            if self._closed or name not in self.entries:
                raise ToolError(f"The MCP server {name} is no longer there.")
            known = self._connections.get(name)
            if known is None or (known.state == "failed" and known.seconds_since_failed_start > RETRY_SECONDS):
                known = self._connections[name] = Connection(name, self.entries[name], self.settings.tool_seconds)
            return known

    def _end(self, names: Collection[str]) -> None:
        with self._lock:
            ended = [self._connections.pop(name) for name in names if name in self._connections]
        with ThreadPoolExecutor() as together:  # each may take seconds to give in
            list(together.map(Connection.close, ended))


def _with_server(tool: Tool) -> str:
    return _plain(f"{tool.server}_{tool.name}")


def _plain(name: str) -> str:
    return re.sub(r"[^\w.-]", "_", name)[:128] or "tool"
