"""The Chat tab: its layout, and what happens when it is used.

Every update costs Gradio the whole of a Chatbot, so the latest reply streams into one of its own. It stays there until
the next question, which also keeps a thinking pane as the user left it.
"""

import asyncio
import os
import uuid
from collections.abc import AsyncIterator, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Any

import gradio as gr
from gradio.events import Dependency

from core.attachment import Attachment
from core.chats.archive import read_archive
from core.engine.host import Host
from core.errors import MullError, memory_explained
from core.media.documents import contents_of, in_unicode
from ui.chat.controls import Controls, Values
from ui.chat.desk import UNDO_SECONDS, Desk, Visit
from ui.chat.draft import Draft
from ui.chat.examples import FOLDER, examples_for
from ui.chat.replies import LiveReply
from ui.chat.transcript import Placed, placed, question_rows, reply_rows
from ui.common.markdown.maths import LATEX_DELIMITERS
from ui.common.uploads import discard_upload
from ui.common.widgets import QUIET, widget

Updates = dict[Any, Any]
# An update costs the server and the browser some 20 ms each, which a model on few processors would feel.
REFRESH_SECONDS = 0.08 if (os.cpu_count() or 1) > 8 else 0.25
MOST_OUTCOMES = 20
_REFUSED_IN_PLACE = {"rename", "delete", "undo", "edit", "case"}  # the list or its dialog shows the reason
_EACH: dict[str, Any] = {**QUIET, "trigger_mode": "multiple"}


def _chatbot(name: str) -> gr.Chatbot:
    return gr.Chatbot(
        elem_id=name,
        elem_classes="transcript",
        container=False,
        height="auto",
        autoscroll=False,
        buttons=[],
        group_consecutive_messages=False,
        latex_delimiters=LATEX_DELIMITERS,
    )


class ChatTab:
    def __init__(self, host: Host, desk: Desk, visit: gr.State, controls: Controls) -> None:
        """Lays itself out where it is made."""
        self.host, self.desk, self.visit, self.controls = host, desk, visit, controls
        self.chats = widget("chats")
        self.importer = gr.UploadButton("Import", elem_id="importer", file_types=[".zip"])
        with gr.Column(elem_id="scroller", elem_classes="of-chat"):
            self.welcome = widget("welcome", examples_for(None))
            self.history, self.live = _chatbot("history"), _chatbot("live")
        with gr.Column(elem_id="composer", elem_classes="of-chat"):
            self.problem = widget("problem", "")
            self.draft = Draft(host, controls)
            self.message = self.draft.message
            with gr.Row(elem_id="switches"):
                controls.think.render()
                controls.detail.render()
                self.answer_now = gr.Button("Answer now", elem_id="answer-now", size="sm", visible=False, scale=0)
                self.meter = widget("meter")

    def connect(self, blocks: gr.Blocks, model_changes: Sequence[Dependency]) -> None:
        chat: Any = [self.history, self.live, self.message, self.answer_now, self.problem, self.chats, self.meter]
        values: Any = {self.visit, self.chats, *self.controls.inputs}
        changes = [
            blocks.load(self.arrive, self.visit, chat, **QUIET),
            self.message.submit(self.send, values | self.draft.inputs, chat, **QUIET),
            self.welcome.select(self.send_example, values, chat, **QUIET),
            self.chats.select(self.act, values, chat, **_EACH),
            self.importer.upload(self.import_chat, values | {self.importer}, chat, **QUIET),
        ]
        for event in changes:
            event.then(self.follow, self.visit, chat, **_EACH)
        shown: Any = {self.visit, self.chats}
        self.chats.input(self.look, shown, self.chats, **_EACH)
        self.message.stop(self.stop, self.visit, **QUIET)
        self.answer_now.click(self.hurry, self.visit, **QUIET)
        self.draft.connect(model_changes)
        for event in model_changes:
            event.then(lambda: examples_for(self.host.status.model), None, self.welcome, **QUIET)

    @contextmanager
    def _changing(self, visit: Visit, ticket: str = "") -> Iterator[Updates]:
        """Gives the updates that will show the chat as it is afterwards, with the reason if the change was refused.

        A script that waits for the outcome names a ticket. The outcomes of several are sent each time, since of updates
        that arrive together, the browser may apply only the last.
        """
        updates: Updates = {self.problem: ""}
        try:
            with memory_explained():
                yield updates
        except MullError as error:
            updates[self.problem] = str(error)
        if ticket:
            outcomes = [*visit.outcomes.items(), (ticket, updates[self.problem])]
            visit.outcomes = dict(outcomes[-MOST_OUTCOMES:])
        visit.view += 1
        self.desk.note_use(visit.chat)
        live = self.desk.replies.of(visit.chat)  # before the store is read: an ended reply is saved, and then let go
        turns, rows = self._placed(visit, live), []
        visit.last = turns[-1].turn.id if turns else None
        for before, own in zip([None, *turns], turns, strict=False):
            rows += question_rows(own, after_gap=bool(before and before.left_out and not own.left_out))
            rows += reply_rows(own) if own is not turns[-1] else []
        latest = reply_rows(turns[-1], live, last=True) if turns else []
        updates[self.meter] = _meter(turns, live)
        buttons = self._buttons(busy=bool(live and live.busy))
        updates |= {self.history: rows, self.live: latest, self.chats: self._list(visit), self.message: buttons}
        updates[self.answer_now] = gr.update(visible=False)

    def _placed(self, visit: Visit, live: LiveReply | None) -> list[Placed]:
        if not (chat := self.desk.chat(visit)):
            return []
        left_out = (live.turn if live else chat.branch[-1]).reply.left_out
        return placed(chat, partial(self.desk.attachments, visit), left_out)

    def _rejoin(self, values: Values) -> None:
        """After a restart, only the page knows which chat it shows."""
        visit, shown = values[self.visit], values[self.chats]
        if shown and not visit.view:
            visit.openings = shown["openings"] - 1  # to the user, this is no new opening
            self.desk.open(visit, str(shown["open"] or ""), temporary=bool(shown["temporary"]))

    def _list(self, visit: Visit) -> dict[str, Any]:
        self.desk.hear_from(visit)
        found = self.desk.kept.listed(visit.owner, visit.search, visit.most + 1)
        return {
            "chats": [chat.model_dump() for chat in found[: visit.most]],
            "more": len(found) > visit.most,
            "search": visit.search,
            "open": visit.chat if not visit.temporary and self.desk.chat(visit) else None,
            "temporary": visit.temporary,
            "undo_seconds": UNDO_SECONDS,
            "openings": visit.openings,
            "outcomes": visit.outcomes,
            "sent": visit.sent,
        }

    def arrive(self, visit: Visit, request: gr.Request) -> Updates:
        with self._changing(visit) as updates:
            if not self.desk.chat(visit):  # a quick first question may have come before this
                address = dict(request.query_params)
                self.desk.open(visit, address.get("chat", ""), temporary=address.get("temporary") == "1")
        return updates

    def send(self, values: Values) -> Updates:
        visit, draft = values[self.visit], values[self.message]
        if not draft["text"].strip() and not draft["files"]:
            return {self.problem: ""}
        with self._changing(visit) as updates:
            self._rejoin(values)
            attachments = self.draft.attachments(values)
            branches = self.desk.has_gone_on(visit)
            with _taking(attachments) as files:
                self.desk.ask(visit, partial(self.controls.request, values), draft["text"], files)
            self.desk.drafts.erase(visit.owner, visit.chat)
            visit.sent = {"id": uuid.uuid4().hex, "text": draft["text"], "paths": draft["files"]}
            if branches:
                gr.Info("This chat had gone on in another window, so your message starts a new branch.")
        return updates

    def send_example(self, values: Values, event: gr.EventData) -> Updates:
        example = examples_for(self.host.status.model)[event.index]
        files = [Attachment.from_path(FOLDER / example["file"])] if "file" in example else []
        with self._changing(values[self.visit]) as updates:
            self._rejoin(values)
            self.desk.ask(values[self.visit], partial(self.controls.request, values), example["text"], files)
        return updates

    def act(self, values: Values, event: gr.EventData) -> Updates:
        """A button of the list or of the transcript. `subject` is a chat or a turn; for `undo`, some chats."""
        desk, visit, settings = self.desk, values[self.visit], partial(self.controls.request, values)
        subject, text = event.subject, event.text
        with self._changing(visit, str(event.ticket)) as updates:
            self._rejoin(values)
            match event.action:
                case "open" | "temporary":
                    desk.open(visit, subject or "", temporary=event.action == "temporary")
                case "match":
                    desk.open(visit, subject)
                    desk.reveal(visit, int(text))
                case "rename":
                    desk.kept.rename(visit.owner, subject, text)
                case "delete":
                    desk.delete(visit, subject)
                case "undo":
                    desk.undelete(visit, subject)
                case "retry" | "edit":
                    with _taking([Attachment.from_path(file["path"]) for file in event.files]) as added:
                        desk.ask_again(visit, settings, subject, text, added)
                case "draw":
                    desk.draw_on(visit, subject, int(text))
                case "continue":
                    desk.carry_on(visit, settings, subject)
                case "branch":
                    desk.show(visit, subject)
                case "case":
                    desk.save_case(visit, subject, text)
                    gr.Info("Saved. It is in the Bench tab, under Suites, in From chats.", duration=5)
        if event.action in _REFUSED_IN_PLACE:
            updates[self.problem] = ""
        return updates

    def look(self, values: Values, event: gr.EventData) -> dict[str, Any]:
        visit = values[self.visit]
        with suppress(MullError):  # the chat is gone, which the next message will be told
            self._rejoin(values)
        visit.search, visit.most = str(event.search), max(int(event.most), 1)
        return self._list(visit)

    def import_chat(self, values: Values) -> Updates:
        visit, file = values[self.visit], values[self.importer]
        with self._changing(visit) as updates:
            self._rejoin(values)
            chat = read_archive(self.desk.kept, visit.owner, Path(file), packed=not self.desk.public)
            if visit.temporary and self.desk.chat(visit):
                gr.Info("Imported. It is in the list of chats; opening it ends this temporary chat.")
            else:
                self.desk.open(visit, chat)
        discard_upload(Path(file))
        return updates

    def stop(self, visit: Visit) -> None:
        if live := self.desk.replies.of(visit.chat):
            live.stop()

    def hurry(self, visit: Visit) -> None:
        if (live := self.desk.replies.of(visit.chat)) and live.stream:
            live.stream.answer_now()

    async def follow(self, visit: Visit) -> AsyncIterator[Updates]:
        """Show the latest reply as it grows, until the page shows something else."""
        view, live = visit.view, self.desk.replies.of(visit.chat)
        try:
            async for updates in self._growth(visit, view, live):
                yield updates
        finally:
            if live and visit.temporary and view == visit.view:  # the page has gone, and nobody can come back
                live.stop()

    async def _growth(self, visit: Visit, view: int, live: LiveReply | None) -> AsyncIterator[Updates]:
        shown: dict[Any, str] = {}
        turns = await asyncio.to_thread(self._placed, visit, live)
        while view == visit.view:
            busy = bool(live and live.busy)  # read first: the reply may yet end
            now = {
                self.live: reply_rows(turns[-1], live, last=True) if turns else [],
                self.meter: _meter(turns, live),
                self.answer_now: gr.update(visible=bool(busy and live and live.stream and live.stream.thinking)),
                self.message: self._buttons(busy=busy),
            }
            if not busy:
                yield now  # all of it: of updates that arrive together, the browser may apply only the last
                return
            if changed := {part: value for part, value in now.items() if shown.get(part) != repr(value)}:
                shown = {part: repr(value) for part, value in now.items()}  # Gradio takes the updates apart
                yield changed
            await _pause(live)
        yield {self.live: gr.skip()}  # Gradio sends a generator's last value again, which is stale by now

    @staticmethod
    def _buttons(*, busy: bool) -> Any:
        return gr.update(submit_btn=not busy, stop_btn=busy)


@contextmanager
def _taking(uploads: Sequence[Attachment]) -> Iterator[Sequence[Attachment]]:
    """Refuses a wrong file, even while there is no model. Once a chat has the uploads, they are erased."""
    for upload in uploads:
        contents_of(upload)
    yield [in_unicode(upload) for upload in uploads]
    for upload in uploads:
        assert isinstance(upload.source, Path)
        discard_upload(upload.source)


def _meter(turns: Sequence[Placed], live: LiveReply | None) -> dict[str, int] | None:
    replies = [*(own.turn.reply for own in turns), *([live.turn.reply] if live else [])]
    return next(({"used": own.used, "context": own.context} for own in reversed(replies) if own.context), None)


async def _pause(live: LiveReply | None) -> None:
    """Until the next update is due, or the reply has ended."""
    with suppress(TimeoutError):
        await asyncio.wait_for(live.stream.waited() if live and live.stream else asyncio.Future(), REFRESH_SECONDS)
