"""The routes of the Projects tab."""

from dataclasses import asdict
from typing import Any

from fastapi import Request
from pydantic import BaseModel
from starlette.concurrency import run_in_threadpool
from starlette.routing import Mount

from core.conversation.service import ChatService
from core.media.notation import label_of_source
from core.projects.search import Hit
from core.projects.store import Project
from core.request.errors import MullError
from ui.common.service import Owner, service
from ui.common.uploads import receive
from ui.projects.sources import address_of

Json = dict[str, Any]
HITS = 12


class NewProject(BaseModel):
    name: str
    folder: str = ""


class ProjectEdit(BaseModel):
    name: str | None = None
    instructions: str | None = None


class TypedText(BaseModel):
    text: str


def project_routes(chats: ChatService) -> Mount:
    app, projects = service(), chats.projects
    own_machine = projects.policy.own_machine

    def summary(project: Project) -> Json:
        heading = {"id": project.id, "name": project.name, "folders": project.folders}
        try:
            return heading | asdict(projects.indexer.status(project, advised=own_machine))
        except MullError as error:
            return heading | {"files": 0, "unreadable": 0, "progress": None, "notices": [str(error)]}

    @app.get("/")
    def listed(owner: Owner) -> Json:
        return {"projects": list(map(summary, projects.of(owner))), "names_folders": own_machine}

    @app.post("/")
    def create(owner: Owner, new: NewProject) -> str:
        return projects.create(owner, new.name, [new.folder] if new.folder.strip() else []).id

    @app.get("/{key}")
    def whole(owner: Owner, key: str) -> Json:
        project = projects.named(owner, key)
        return summary(project) | {
            "instructions": project.instructions,
            "uploads": projects.uploads(project),
            "problems": projects.problems(project),
            "chats": [chat.model_dump() for chat in chats.kept.of_project(owner, project.id)],
        }

    @app.post("/{key}")
    def change(owner: Owner, key: str, edit: ProjectEdit) -> None:
        projects.change(projects.named(owner, key), edit.name, edit.instructions)

    @app.post("/{key}/folders")
    def add_folder(owner: Owner, key: str, folder: TypedText) -> None:
        projects.add_folder(projects.named(owner, key), folder.text)

    @app.post("/{key}/files")
    async def add_file(owner: Owner, key: str, path: str, connection: Request) -> None:
        project = await run_in_threadpool(projects.named, owner, key)
        with projects.adding(project, path) as partial:
            await receive(connection, partial)

    @app.post("/{key}/remove")
    def remove(owner: Owner, key: str, name: TypedText) -> None:
        projects.remove(projects.named(owner, key), name.text)

    @app.post("/{key}/retry")
    def retry(owner: Owner, key: str) -> None:
        projects.try_again(projects.named(owner, key))

    @app.post("/{key}/delete")
    def delete(owner: Owner, key: str) -> None:
        chats.delete_project(projects.named(owner, key))

    @app.post("/{key}/search")
    def search(owner: Owner, key: str, query: TypedText) -> Json:
        results = projects.search(projects.named(owner, key), query.text, HITS)
        return {"hits": list(map(_shown, results.hits)), "notes": results.notes}

    return Mount("/page/projects", app)


def _shown(hit: Hit) -> Json:
    source = hit.source
    has_picture = hit.file.kind in ("picture", "pages", "clip") or source.how == "seen"
    return {
        "source": asdict(source),
        "seconds": hit.seconds,
        "label": label_of_source(source, hit.seconds),
        "thumbnail": address_of(source, "picture", page=source.page, seconds=hit.seconds, side=240) * has_picture,
    }
