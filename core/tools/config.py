"""The usual `mcpServers` file, as people paste it from a server's README."""

import hashlib
import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Self

import json5
from pydantic import AliasChoices, BaseModel, ConfigDict, Field, ValidationError, field_validator, model_validator

from core.media.text import decoded
from core.request.errors import RequestError

MAX_BYTES = 100_000
MAX_SERVERS = 50
EXAMPLE = '{"mcpServers": {"time": {"command": "uvx", "args": ["mcp-server-time"]}}}'
_FENCE = re.compile(r"\A\s*```\w*|```\s*\Z")
_VARIABLE = re.compile(r"\$\{(?:env:)?([^}]*?)(?::-([^}]*))?\}")
_OVER_HTTP = ("http", "streamablehttp", "sse")


class ServerEntry(BaseModel):
    """How to reach one server: a command to start, or an address."""

    model_config = ConfigDict(frozen=True, extra="allow", coerce_numbers_to_str=True)

    command: str = ""
    args: tuple[str, ...] = ()
    env: dict[str, str] = {}
    cwd: str | None = None
    url: str = Field(default="", validation_alias=AliasChoices("url", "serverUrl", "httpUrl"))
    headers: dict[str, str] = {}
    type: str = Field(default="", validation_alias=AliasChoices("type", "transport", "transportType"))
    disabled: bool = False
    enabled: bool = True

    @field_validator("env", mode="before")
    @classmethod
    def _with_switches_as_text(cls, env: Any) -> Any:
        if not isinstance(env, dict):
            return env or {}
        return {name: str(value).lower() if isinstance(value, bool) else value for name, value in env.items()}

    @field_validator("type")
    @classmethod
    def _known_transport(cls, written: str) -> str:
        transport = re.sub("[-_]", "", written.lower())
        if transport not in ("", "stdio", *_OVER_HTTP):
            raise ValueError("use stdio, http or sse")
        return transport

    @model_validator(mode="after")
    def _has_one_way_in(self) -> Self:
        if bool(self.command.strip()) == bool(self.url):
            raise ValueError("give it either a command or a url")
        if self.type and (self.type in _OVER_HTTP) != bool(self.url):
            raise ValueError(f"its type is {self.type}, so give it a {'command' if self.url else 'url'}")
        return self

    @property
    def fingerprint(self) -> str:
        """Differs if another program, address or account is behind the name: approval of one is none of the other."""
        written = repr((self.command, self.args, self.cwd, sorted(self.env.items()), self.url, self.headers))
        meant = _VARIABLE.sub(lambda found: os.environ.get(found[1], found[0]), written)
        return hashlib.sha256(meant.encode(errors="replace")).hexdigest()[:12]

    @property
    def ignored(self) -> list[str]:
        """The keys that have no effect, such as another program's `autoApprove`."""
        return [key for key, value in (self.model_extra or {}).items() if value and key != "description"]


def expanded(text: str) -> str:
    """Puts in each `${NAME}` or `${NAME:-default}` from Mull's environment."""

    def value(found: re.Match[str]) -> str:
        if (known := os.environ.get(found[1], found[2])) is None:
            cause = "only an editor can fill in" if ":" in found[1] else "is not set in Mull's environment"
            raise RequestError(f"its entry has {found[0]}, which {cause}: write the value")
        return known

    return _VARIABLE.sub(value, text)


def read_config_text(path: Path) -> str:
    try:
        with path.open("rb") as file:
            text = decoded(file.read(MAX_BYTES + 1))
    except OSError as error:
        raise RequestError(f"{path} cannot be read ({error.strerror}): check the name given as --mcp.") from error
    if text is None:
        raise RequestError(f"{path} is not text: save it as JSON, in UTF-8.")
    return text


def workspace_of(path: Path) -> Path:
    """What an editor means by `${workspaceFolder}`. For a file that is no project's own, it is where Mull started."""
    path = path.resolve()
    if path.parent.name in (".vscode", ".cursor") and path.parent.parent != Path.home():
        return path.parent.parent
    return path.parent if path.name == ".mcp.json" else Path.cwd()


def parse_config(text: str, workspace: Path | None = None) -> dict[str, ServerEntry]:
    """Takes comments, trailing commas, a code fence, missing outer braces, and VS Code's names and variables."""
    if len(text) > MAX_BYTES:
        raise RequestError(f"The list of MCP servers is over {MAX_BYTES // 1000} kB: keep only its mcpServers.")
    servers = _servers_in(_as_meant(_json_in(_FENCE.sub("", text).replace("\xa0", " ")), workspace or Path.cwd()))
    if len(servers) > MAX_SERVERS:
        raise RequestError(f"There are over {MAX_SERVERS} MCP servers: leave some out.")
    entries = {}
    for name, entry in servers.items():
        try:
            entries[name] = ServerEntry.model_validate(entry)
        except ValidationError as error:
            problem = error.errors()[0]
            place = "".join(f", in {step}" for step in problem["loc"][:1])
            reason = problem["msg"].removeprefix("Value error, ")
            raise RequestError(f"The MCP server {name!r} is wrong{place}: {reason}.") from error
    return {name: entry for name, entry in entries.items() if entry.enabled and not entry.disabled}


def _as_meant(value: Any, workspace: Path) -> Any:
    """Puts in the editors' variables, and joins the halves of a character, which json5 leaves apart."""
    if isinstance(value, dict):
        return {_as_meant(key, workspace): _as_meant(inner, workspace) for key, inner in value.items()}
    if isinstance(value, list):
        return [_as_meant(inner, workspace) for inner in value]
    if not isinstance(value, str):
        return value
    known = {"userHome": Path.home(), "workspaceFolderBasename": workspace.name, "cwd": Path.cwd()}
    known |= {"workspaceFolder": workspace, "workspaceRoot": workspace, "pathSeparator": os.sep, "/": os.sep}
    whole = value.encode("utf-16", "surrogatepass").decode("utf-16", "replace")
    return _VARIABLE.sub(lambda found: str(known.get(found[0][2:-1], found[0])), whole)


def _json_in(text: str) -> Any:
    is_fragment = re.match(r"(\s|//.*)*+(\"|$)", text)
    # JSON5 would read C:\Users as C:Users, and say nothing.
    if lone := re.search(r'\b[A-Za-z]:\\(?![\\"])[^"\n]{0,30}', text):
        raise RequestError(f"The list of MCP servers has the path {lone[0]}: double each backslash, or use /.")
    try:
        return json5.loads(f"{{{text}\n}}" if is_fragment else text, allow_duplicate_keys=False)
    except (ValueError, RecursionError) as error:
        cure = "use straight quotes" if "“" in text else f"write it as {EXAMPLE}"
        reason = str(error).replace("<string>:", "line ")[:200]
        raise RequestError(f"The list of MCP servers is not valid JSON ({reason}): {cure}.") from error


def _servers_in(config: Any) -> Mapping[str, Any]:
    for key in ("mcp", "mcpServers", "servers"):
        if isinstance(config, dict) and isinstance(inner := config.get(key), dict) and not _is_entry(inner):
            config = inner
    if not isinstance(config, dict) or _is_entry(config):
        raise RequestError(f"The list of MCP servers must give each a name: write it as {EXAMPLE}.")
    return config


def _is_entry(found: Mapping[str, Any]) -> bool:
    return isinstance(found.get("command") or found.get("url"), str)
