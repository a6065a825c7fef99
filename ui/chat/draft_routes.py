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

MAX_FILES = 500


class Unsent(BaseModel):
    text: str = ""
    files: list[Upload] = Field(default=[], max_length=MAX_FILES)

    def draft(self) -> Draft:
        """An upload from before a restart is gone, but its path still names the copy that the draft holds."""
        files = []
        for upload in self.files:
            path = Path(upload.path)
            if not re.fullmatch(DIGEST, path.parent.name) or path.name == ".." or "\0" in upload.path:
                raise RequestError("An attached file is not one of your uploads: remove it, and attach it again.")
            files.append(DraftFile(name=path.name, digest=path.parent.name, encoding=upload.encoding, **upload.chosen))
        text = self.text.encode(errors="replace").decode()  # a browser can send half of a character
        return Draft(text=text, files=tuple(files))


class Change(Unsent):
    before: Unsent = Unsent()  # what the page last saved or restored
    leaving: bool = False  # the page goes to another chat, and needs its uploads no longer


def draft_routes(drafts: Drafts) -> Mount:
    app = service()

    @app.post("/{key}")
    def save(owner: Owner, key: str, change: Change) -> None:
        now = change.draft()
        paths = [Path(upload.path) for upload in change.files if is_upload_of(owner, upload.path)]
        drafts.change(owner, key, change.before.draft(), now, {path.parent.name: path for path in paths})
        if change.leaving:
            for path in paths:
                discard_upload(path)

    @app.post("/{key}/restore")
    def restore(owner: Owner, key: str) -> dict[str, Any]:
        """The attachments become uploads again."""
        drafts.note_use(owner, key)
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
