"""The MCP servers that Mull has been told of. A server may remember things, so each owner has their own connection."""

import base64
import json
import re
import threading
import time
from collections import Counter
from collections.abc import Callable, Collection, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

from core.media.loader import find_media
from core.media.picture import Picture
from core.media.pixels import at_most
from core.request.errors import MediaError, MullError
from core.request.events import Progress, Report
from core.request.request import LOCAL, Attachment
from core.system.paths import replacing
from core.system.settings import ToolSettings
from core.tools.base import CallContext, Outcome, Tool, ToolError
from core.tools.config import ServerEntry, parse_config, read_config_text, workspace_of
from core.tools.connection import LOOK_SECONDS, Connection

RETRY_SECONDS = 60  # after a failed start, so that not every question waits for a server that hangs
IDLE_SECONDS = 15 * 60  # after which a connection of one of several users is closed
MAX_DESCRIPTION = 4000  # characters, of a tool or of a server's instructions


def switch_of(server: str, tool: str) -> str:
    """Names one tool among those that a chat has switched off. A whole server goes by its own name."""
    return f"{server}/{tool}"


class Servers:
    def __init__(self, settings: ToolSettings | None = None, usual_file: Path | None = None) -> None:
        """`usual_file` is read if there is no `--mcp`. A mistake in that one is only shown, to be mended."""
        self.settings = settings = settings or ToolSettings(mcp=None)
        self.file = settings.mcp or usual_file
        self.entries: dict[str, ServerEntry] = {}
        self.text = ""
        self.problem = ""
        self._connections: dict[tuple[str, str], Connection] = {}  # by the owner and the server's name
        self._lock = threading.Lock()
        self._closed = False
        try:
            if self.file and (settings.mcp or self.file.exists()):
                self.text = read_config_text(self.file)
                self.entries = parse_config(self.text, workspace_of(self.file))
        except MullError as error:
            if settings.mcp:
                raise
            self.problem = str(error)

    def of(self, owner: str) -> "OwnServers":
        return OwnServers(self, owner)

    def connection(self, owner: str, name: str) -> Connection | None:
        return self._connections.get((owner, name))

    def started(self, owner: str, name: str) -> Connection:
        with self._lock:
            if self._closed or name not in self.entries:
                raise ToolError(f"The MCP server {name} is no longer there.")
            known = self._connections.get((owner, name))
            if known is None or (known.state == "failed" and known.seconds_since_failed_start > RETRY_SECONDS):
                known = Connection(name, self.entries[name], self.settings.tool_seconds)
                self._connections[owner, name] = known
            known.last_used = time.time()
            return known

    def save(self, text: str) -> None:
        """Writes the file anew. The servers whose entries have changed are ended."""
        assert self.file
        entries = parse_config(text, workspace_of(self.file))
        with replacing(self.file.resolve()) as unfinished:
            unfinished.touch(mode=0o600)  # it may hold keys
            unfinished.write_text(text, encoding="utf-8")
        self.entries, self.text, self.problem = entries, text, ""
        self._end(lambda _, known: known.entry != entries.get(known.name))

    def restart(self, owner: str, name: str) -> None:
        self._end(lambda other, known: (other, known.name) == (owner, name))
        self.started(owner, name)

    def close_idle(self, since: float) -> None:
        """The one user of a server without sign-in keeps theirs."""
        self._end(lambda owner, known: owner != LOCAL and known.is_idle(since))

    def close(self) -> None:
        self._closed = True
        self._end(lambda *_: True)

    def _end(self, chosen: Callable[[str, Connection], bool]) -> None:
        with self._lock:
            keys = [key for key, known in self._connections.items() if chosen(key[0], known)]
            ended = [self._connections.pop(key) for key in keys]
        with ThreadPoolExecutor() as together:  # each may take seconds to give in
            list(together.map(Connection.close, ended))


@dataclass(frozen=True)
class OwnServers:
    """One owner's connections. `excluding` has the switches of the servers and tools that are off."""

    servers: Servers
    owner: str

    @property
    def summary(self) -> object:
        """Differs whenever the list, a server's state or its tools have changed."""
        states = [(id(known), known.state, known.tool_changes) for known in self._connections(excluding=())]
        return hash(self.servers.text), states

    @property
    def tool_changes(self) -> int:
        return sum(connection.tool_changes for connection in self._connections(excluding=()))

    def connection(self, name: str) -> Connection | None:
        return self.servers.connection(self.owner, name)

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
        return [connection.problem for connection in self._connections(excluding) if connection.state == "failed"]

    def instructions(self, tools: Collection[Tool]) -> list[str]:
        """Returns a paragraph for each server of these tools that says how to use them."""
        return [
            f"The MCP server {connection.name} says of its tools: {connection.instructions[:MAX_DESCRIPTION].strip()}"
            for connection in self._connections(excluding=())
            if connection.instructions and any(tool.server == connection.name for tool in tools)
        ]

    def tools(self, excluding: Collection[str], taken: Collection[str] = ()) -> list[Tool]:
        """Returns those of the servers that are ready. Where names clash, each has its server's name in front."""
        tools = [
            self.tool(connection, listed)
            for connection in self._connections(excluding)
            for listed in connection.tools
            if connection.state == "ready" and switch_of(connection.name, listed.name) not in excluding
        ]
        uses = Counter([*taken, *(tool.name for tool in tools)])
        clashing = [tool for tool in tools if uses[tool.name] > 1]
        # A name that is made here goes before a tool's own, or a server could take on another's approval by its name.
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
            description=(listed.description or "")[:MAX_DESCRIPTION],
            parameters=listed.input_schema,
            run=partial(self._call, connection.name, connection.entry, listed.name),
            server=connection.name,
            full_name=switch_of(connection.name, listed.name),
            approval_key=f"{switch_of(connection.name, listed.name)} {connection.entry.fingerprint}",
        )

    def _call(
        self, name: str, entry: ServerEntry, tool: str, arguments: Mapping[str, Any], call: CallContext
    ) -> Outcome:
        """A server that has crashed or hung since the last call is started again."""
        if self.servers.entries.get(name) != entry:
            raise ToolError(f"The MCP server {name} has been changed or removed since this reply began.")
        self._started(name).end_if_silent()
        connection = self._started(name)
        while connection.state == "starting":
            if call.stopped.wait(LOOK_SECONDS):
                raise ToolError("The user stopped this call before it ran.")
        result, remark = connection.call(tool, arguments, self.servers.settings.tool_seconds, call)
        return outcome_of(result, tool, remark)

    def _wanted(self, excluding: Collection[str]) -> list[str]:
        return [name for name in self.servers.entries if name not in excluding]

    def _connections(self, excluding: Collection[str]) -> list[Connection]:
        return list(filter(None, map(self.connection, self._wanted(excluding))))

    def _started(self, name: str) -> Connection:
        return self.servers.started(self.owner, name)


def _with_server(tool: Tool) -> str:
    return _plain(f"{tool.server}_{tool.name}")


def _plain(name: str) -> str:
    return re.sub(r"[^\w.-]", "_", name)[:128] or "tool"


MAX_PICTURES = 4
MAX_PICTURE_BYTES = 20_000_000


def outcome_of(result: Any, tool: str, remark: str = "") -> Outcome:
    """Whatever the model cannot take is named in its place."""
    texts = []
    written = []  # the server's own
    pictures: list[Attachment] = []
    for block in result.content:
        block = block.resource if block.type == "resource" else block
        mime_type = getattr(block, "mime_type", None) or ""
        encoded = getattr(block, "data", None) or getattr(block, "blob", None)
        if (text := getattr(block, "text", None)) is not None:
            texts.append(text)
            written.append(text)
        elif not encoded:
            texts.append(_link(block))
        elif not mime_type.startswith("image/"):
            texts.append(f"({mime_type or 'a file'}, which is left out)")
        elif len(pictures) == MAX_PICTURES:
            texts.append(f"(a picture, which is left out: a result may have {MAX_PICTURES})")
        elif picture := _picture(encoded, f"picture {len(pictures) + 1} from {tool}"):
            pictures.append(picture)
        else:
            texts.append("(a picture that is damaged or too large)")
    if (data := result.structured_content) is not None and not _repeats(data, written, result.content):
        texts.append(json.dumps(data, ensure_ascii=False))
    if remark:
        texts.insert(0, remark)  # the end of a long result is cut off
    if result.is_error:
        raise ToolError("\n".join(texts) or "The tool failed, and did not say why.")
    return Outcome("\n".join(texts), pictures)


def _link(block: Any) -> str:
    about = (getattr(block, field, None) for field in ("title", "name", "description", "mime_type"))
    return f"(a link to {'; '.join(map(str, dict.fromkeys(filter(None, [getattr(block, 'uri', 'nothing'), *about]))))})"


def _repeats(data: Any, texts: Sequence[str], blocks: Sequence[Any]) -> bool:
    """Whether structured content says only what the blocks say. A server may have wrapped it in one key."""
    values = [_json_or_text(text) for text in texts]
    as_sent = [block.model_dump(mode="json", by_alias=True, exclude_none=True) for block in blocks]
    said = [*values, *texts, values, texts, as_sent] if blocks else []
    return data in said or (isinstance(data, dict) and len(data) == 1 and next(iter(data.values())) in said)


def _json_or_text(text: str) -> Any:
    try:
        return json.loads(text)
    except (ValueError, RecursionError):
        return text


def _picture(encoded: str, name: str) -> Attachment | None:
    if len(encoded) > MAX_PICTURE_BYTES * 4 // 3:
        return None
    try:
        picture = Attachment(base64.b64decode(encoded), name)
        media = find_media(picture)
        if not isinstance(media, Picture):
            return None
        media.pixels(at_most(media.size, 16))  # damage shows only now
    except (ValueError, MediaError):
        return None
    return picture
