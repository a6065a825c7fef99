"""Borrowed eyes in a turn: the first looks, which are kept with the reply, and the tool that asks for more."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from pydantic import BaseModel, Field

from core.chats.records import Seen
from core.conversation.exchange import Exchange
from core.engine.eyes import MAX_PICTURES, Eyes, label_of, pictures_in, questions_for
from core.media.documents import contents_of
from core.request.events import Progress, Report
from core.request.request import Attachment, Request
from core.request.sources import Source
from core.tools.base import CallContext, Outcome, Tool, ToolError, typed_tool
from core.tools.looks import file_named


class LookAgain(BaseModel):
    question: str = Field(description="One simple question about what is in it.")
    file: str = Field(default="", description="The file's name. It may be left out if there is only one.")
    page: int = Field(default=0, description="Of a document.")


@dataclass(frozen=True)
class BorrowedEyes:
    eyes: Eyes
    asker: Request
    beside: str  # the source of the model that cannot see

    def has_work(self, last: Exchange) -> bool:
        return not last.reply.seen and any(map(pictures_in, last.files)) and self.eyes.source() is not None

    def looked(self, last: Exchange, report: Report) -> Exchange:
        if not self.has_work(last):
            return last
        pictures = [(file, picture) for file in last.files for picture in pictures_in(file)]
        seen = []
        for file, picture in pictures[:MAX_PICTURES]:
            for question in questions_for(picture, last.question):
                sight = self.eyes.look(picture, question, self.asker, report, beside=self.beside)
                label, page = label_of(picture), picture.page
                seen.append(Seen(digest=file.digest, label=label, page=page, question=question, **vars(sight)))
        remarks = last.remarks
        if rest := pictures[MAX_PICTURES:]:
            remarks += (f"Only {MAX_PICTURES} pictures were looked at, and not {label_of(rest[0][1])} or later ones.",)
        return replace(last, reply=last.reply.model_copy(update={"seen": tuple(seen)}), remarks=remarks)

    def tools(self, files: Sequence[Attachment]) -> list[Tool]:
        """It reads only the chat's own files, and so needs no approval."""
        visible = [file for file in files if pictures_in(file)]

        def look(asked: LookAgain, call: CallContext) -> Outcome:
            def report(progress: Progress) -> None:
                if call.stopped.is_set():
                    raise ToolError("The reply was stopped.")
                call.report(progress)

            file = file_named(asked.file, visible)
            contents = contents_of(file)
            if contents.kind == "pages" and asked.page in contents.sections:
                file = file.but(pages=(asked.page,), form="pictures")
            picture = file if contents.kind == "picture" else pictures_in(file)[0]
            text = self.eyes.look(picture, asked.question, self.asker, report, beside=self.beside).text
            source = Source(file.name, file.digest, text, "seen", picture.page, "page" if picture.page else "")
            return Outcome(text, sources=[source])

        about = "Ask a new question about an attached picture. Use it only if what was seen so far lacks the answer."
        return [typed_tool("look", about, LookAgain, look)] if visible and self.eyes.source() is not None else []
