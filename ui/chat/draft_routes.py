"""The routes by which a page saves its draft, and gets it back after a reload or a restart."""

import re
from pathlib import Path
from typing import Any

from pydantic import BaseModel, Field
from starlette.routing import Mount

from core.chats.drafts import Draft, DraftFile, Drafts
from core.chats.parts import DIGEST
from core.request.errors import RequestError
from ui.chat.choices import Upload
from ui.common.service import Owner, service
from ui.common.uploads import discard_upload, is_upload_of, new_upload_folder

MOST_FILES = 500


class Unsent(BaseModel):
    text: str = ""
    files: list[Upload] = Field(default=[], max_length=MOST_FILES)
    leaving: bool = False  # the page goes to another chat, and needs its uploads no longer


def draft_routes(drafts: Drafts) -> Mount:
    app = service()

    @app.post("/{key}")
    def save(owner: Owner, key: str, unsent: Unsent) -> None:
        """An upload from before a restart is gone, but its path still names the copy that the draft holds."""
        files = []
        sources = {}
        for upload in unsent.files:
            path = Path(upload.path)
            digest = path.parent.name
            if not re.fullmatch(DIGEST, digest) or path.name == ".." or "\0" in upload.path:
                raise RequestError("An attached file is not one of your uploads: remove it, and attach it again.")
            files.append(DraftFile(name=path.name, digest=digest, encoding=upload.encoding, **upload.chosen))
            if is_upload_of(owner, upload.path):
                sources[digest] = path
        text = unsent.text.encode(errors="replace").decode()  # a browser can send half of a character
        drafts.save(owner, key, Draft(text=text, files=tuple(files)), sources)
        if unsent.leaving:
            for path in sources.values():
                discard_upload(path)

    @app.post("/{key}/restore")
    def restore(owner: Owner, key: str) -> dict[str, Any]:
        """The attachments become uploads again."""
        draft = drafts.read(owner, key)
        files = []
        for file in draft.files:
            if (kept := drafts.path(owner, key, file.digest)).exists():
                upload = new_upload_folder(owner) / file.digest / file.name
                upload.parent.mkdir(parents=True)
                drafts.duplicate(kept, upload)
                choice = file.chosen | {"encoding": file.encoding}
                files.append({"path": str(upload), "orig_name": file.name, "choice": choice})
        return {"text": draft.text, "files": files}

    return Mount("/page/drafts", app)
