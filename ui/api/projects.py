"""Projects on the API: their list, their search, and a chat completion that answers from one."""

from dataclasses import dataclass, field, replace

from fastapi import APIRouter, Request
from pydantic import Field

import core
from core.conversation.grounding import Grounding
from core.conversation.pending import result_tokens
from core.engine.base import Engine
from core.projects.search import MAX_HITS
from core.projects.service import Projects
from core.projects.store import Project
from core.reply.citations import checked
from core.request.request import LOCAL, Message
from core.request.sources import Source
from ui.api import reports
from ui.api.bodies import Body
from ui.api.naming import until_disconnected
from ui.api.wire import Json


class ProjectSearch(Body):
    project: str
    query: str
    limit: int = Field(default=10, ge=1, le=MAX_HITS)


def _projects(connection: Request) -> tuple[Projects, str]:
    """And whose they are. On the owner's own machine, a key is the owner's too."""
    projects: Projects = connection.app.state.projects
    return projects, LOCAL if projects.policy.own_machine else connection.state.owner


def _named(connection: Request, name: str) -> tuple[Projects, Project]:
    projects, owner = _projects(connection)
    return projects, projects.named(owner, name)


def projects_router() -> APIRouter:
    router = APIRouter()

    @router.get("/v1/projects")
    def listed(connection: Request) -> Json:
        projects, owner = _projects(connection)
        data = []
        for project in projects.of(owner):
            status = projects.indexer.status(project)
            data.append(
                {"id": project.id, "name": project.name, "files": status.files, "indexing": bool(status.progress)}
            )
        return {"object": "list", "data": data}

    @router.post("/v1/projects/search")
    def search(body: ProjectSearch, connection: Request) -> Json:
        projects, project = _named(connection, body.project)
        results = projects.search(project, body.query, body.limit, until_disconnected(connection))
        notes = [*reports.notes(body).get("notes", ()), *results.notes]
        data = [hit.as_json(with_path=projects.policy.own_machine) for hit in results.hits]
        return {"object": "list", "data": data} | ({"notes": notes} if notes else {})

    return router


@dataclass
class InProject:
    """The client runs the tools, so the model is given the best passages for the last question."""

    name: str
    connection: Request
    shown: list[Source] = field(default_factory=list)

    def request(self, request: core.Request, engine: Engine) -> core.Request:
        grounding = Grounding(*_named(self.connection, self.name), engine)
        messages, notes = list(request.messages), request.notes
        asked = [place for place, message in enumerate(messages) if message.role == "user"]
        if grounding.searches and asked and (question := messages[asked[-1]]).text.strip():
            found = grounding.found(question.text, result_tokens(engine), until_disconnected(self.connection))
            messages[asked[-1]] = replace(question, content=[*found.files, found.text, "\n\n", *question.parts])
            self.shown += found.sources
            notes += tuple(found.notes)
        self.shown += grounding.standing
        opening = [Message("system", system)] if (system := grounding.system(has_tool=False)) else []
        return replace(request, messages=[*opening, *messages], notes=notes, project=grounding.project.id)

    def checks(self, answer: str) -> Json:
        entries = []
        for check in checked(answer, self.shown):
            entry = {name: getattr(check, name) for name in ("kind", "found", "start", "end")}
            if source := check.source:
                seconds = source.seconds if check.seconds is None else check.seconds
                entry["source"] = {"name": source.name, "text": source.text, "page": source.page, "seconds": seconds}
            entries.append(entry | {"text": answer[check.start : check.end]})
        return {"checks": entries}
