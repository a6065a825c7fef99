"""What a page fetches by address: its attachments' previews, and exports."""

import re
import textwrap
from functools import partial
from urllib.parse import quote

from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import FileResponse, Response
from starlette.routing import Route

from core.chats.archive import as_markdown, missing_files, write_archive
from core.chats.parts import DIGEST
from core.conversation.service import ChatService
from ui.chat.previews import NAMES
from ui.common.service import download


def download_routes(service: ChatService) -> list[Route]:
    def media(request: Request) -> Response:
        digest, name = request.path_params["digest"], request.path_params["name"]
        for store in service.stores if re.fullmatch(DIGEST, digest) and NAMES.fullmatch(name) else ():
            if not store.holds(request.state.owner, digest):
                continue
            original = store.files.path(digest)
            if (path := original if name.startswith(original.name) else original.with_name(name)).is_file():
                headers = {"X-Content-Type-Options": "nosniff", "Cache-Control": "no-store"}
                return FileResponse(path, headers=headers, filename=name, content_disposition_type="inline")
        raise HTTPException(404)

    def export(request: Request) -> Response:
        kind = request.path_params["kind"]
        if kind not in ("md", "zip") or not (
            chat := service.chat_with_live_reply(request.state.owner, request.path_params["chat"])
        ):
            raise HTTPException(404, "There is no such chat to export: it may have been deleted.")
        name = f"{chat.title.strip('. ') or 'chat'}.{kind}"
        if kind == "md":
            return download(name, lambda target: target.write_text(as_markdown(chat), "utf-8"))
        response = download(name, partial(write_archive, service.kept, chat))
        if missing := missing_files(service.kept, chat):
            response.headers["Mull-Missing"] = quote(textwrap.shorten(", ".join(missing.values()), 300))
        return response

    return [Route("/media/{digest}/{name}", media), Route("/export/{chat}.{kind}", export)]
