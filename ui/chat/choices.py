"""An upload, with what the user has chosen to take of it."""

from functools import lru_cache
from pathlib import Path

from pydantic import Field

from core.chats.parts import Choice
from core.request.attachment import Attachment
from core.request.errors import MediaError, RequestError
from ui.common.uploads import is_upload_of

_whole = lru_cache(256)(Attachment.from_path)  # each keeps its file's hash, so an upload is hashed only once


class Upload(Choice, frozen=True):
    path: str
    encoding: str | None = Field(default=None, max_length=40)

    def attachment(self) -> Attachment:
        whole = _whole(Path(self.path))
        try:
            return whole.but(**self.chosen, encoding=self.encoding or None)
        except MediaError:  # it is gone, which whoever opens it is told
            return whole

    def attachment_of(self, owner: str) -> Attachment:
        if not is_upload_of(owner, self.path):
            raise RequestError("An attached file is not one of your uploads: remove it, and attach it again.")
        return self.attachment()
