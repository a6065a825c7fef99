"""The routes of the MCP servers in Settings."""

import json
from typing import Any

from pydantic import BaseModel
from starlette.exceptions import HTTPException
from starlette.routing import Mount

from core.engine.manager import ModelManager
from core.sharing.policy import Policy
from core.tools.approval import Approval
from core.tools.servers import Servers, switch_of
from ui.common.service import Owner, service

Json = dict[str, Any]


class ServerName(BaseModel):
    name: str


class Config(BaseModel):
    text: str


def tool_routes(servers: Servers, manager: ModelManager, policy: Policy) -> Mount:
    app = service()

    def about_server(name: str, owner: str) -> Json:
        own, approval = servers.of(owner), Approval(servers.settings.allow_tool, owner)
        connection = own.connection(name)
        about: Json = {"name": name, "state": connection.state if connection else "idle", "tools": []}
        if policy.own_machine:
            about["ignored"] = servers.entries[name].ignored
            about["last_words"] = connection.last_words if connection else ""
        if connection is None:
            return about
        about["problem"] = connection.problem
        remembered = approval.remembered()
        offered = {tool.full_name: tool for tool in own.tools(excluding=())}  # with clashing names resolved
        for listed in connection.tools:
            tool = offered.get(switch_of(name, listed.name)) or own.tool(connection, listed)
            about["tools"].append(
                {
                    "switch": tool.full_name,
                    "name": tool.name,
                    "description": tool.description,
                    "tokens": manager.engine.text_tokens(json.dumps(tool.definition)) if manager.status.model else None,
                    "always": tool.approval_key if tool.approval_key in remembered else "",
                    "by_flag": approval.names(tool),
                }
            )
        return about

    @app.get("/servers")
    def listing(owner: Owner) -> Json:
        """Only the operator sees the file, which may hold keys."""
        listed = [about_server(name, owner) for name in list(servers.entries)]
        return {"servers": listed} | ({"text": servers.text, "problem": servers.problem} if policy.own_machine else {})

    @app.post("/servers")
    def save(config: Config) -> None:
        if not policy.own_machine:
            raise HTTPException(403, "On a shared server, only the operator names MCP servers, with --mcp.")
        servers.save(config.text.encode(errors="replace").decode())

    @app.post("/start")
    def start(owner: Owner, server: ServerName) -> None:
        servers.restart(owner, server.name)

    @app.post("/ask-again")
    def ask_again(owner: Owner, tool: ServerName) -> None:
        Approval(owner=owner).remember(tool.name, allowed=False)

    return Mount("/page/tools", app)
