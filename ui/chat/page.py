"""The chat page: its layout, and what happens when it is used.

Every update costs Gradio the whole of a Chatbot, so the latest reply streams into one of its own. It stays there until
the next question, which also keeps a thinking pane as the user left it.
"""

import asyncio
from collections.abc import AsyncIterator, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import gradio as gr

from core.attachment import Attachment
from core.chats.archive import read_archive
from core.engine.host import Host
from core.errors import MullError
from core.media.loader import open_media
from ui.chat.controls import Controls, Values
from ui.chat.desk import UNDO_SECONDS, Desk, Visit
from ui.chat.examples import FOLDER, examples_for
from ui.chat.markdown import LATEX_DELIMITERS
from ui.chat.replies import LiveReply
from ui.chat.status import StatusView, status_value
from ui.chat.transcript import placed, question_rows, reply_rows
from ui.chat.widgets import widget

Updates = dict[Any, Any]
REFRESH_SECONDS = 0.08
_QUIET: dict[str, Any] = {"api_visibility": "private", "show_progress": "hidden", "concurrency_limit": None}
_EACH: dict[str, Any] = {**_QUIET, "trigger_mode": "multiple"}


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


class ChatPage:
    def __init__(self, host: Host, desk: Desk) -> None:
        self.host, self.desk = host, desk
        self._taken: dict[str, Path] = {}  # where the store keeps each upload, which another page may have attached too

    def build(self) -> gr.Blocks:
        with gr.Blocks(title="Mull", fill_height=True, fill_width=True, analytics_enabled=False) as blocks:
            self.visit = gr.State(Visit(temporary=not self.desk.keeps), delete_callback=self.desk.leave)
            self.controls = Controls()
            self._lay_out()
            self._connect(blocks)
        return blocks

    def _lay_out(self) -> None:
        with gr.Column(elem_id="page"):
            self.chats = widget("chats")
            self.importer = gr.UploadButton("Import", elem_id="importer", file_types=[".zip"])
            self.header = widget("header", status_value(self.host.status))
            with gr.Column(elem_id="scroller"):
                self.welcome = widget("welcome", examples_for(None))
                self.history, self.live = _chatbot("history"), _chatbot("live")
            with gr.Column(elem_id="composer"):
                self.problem = widget("problem", "")
                self.message = gr.MultimodalTextbox(
                    elem_id="message",
                    label="Message",
                    placeholder="Ask anything",
                    file_count="multiple",
                    max_plain_text_length=10**9,  # a longer paste would become a file
                    max_lines=8,
                    container=False,
                    autofocus=True,
                )
                with gr.Row(elem_id="switches"):
                    self.controls.think.render()
                    self.answer_now = gr.Button("Answer now", elem_id="answer-now", size="sm", visible=False, scale=0)

    def _connect(self, blocks: gr.Blocks) -> None:
        controls, status = self.controls, StatusView(self.host)
        chat: Any = [self.history, self.live, self.message, self.answer_now, self.problem, self.chats]
        values: Any = {self.visit, self.chats, *controls.inputs}
        changes = [
            blocks.load(self.arrive, self.visit, chat, **_QUIET),
            self.message.submit(self.send, values | {self.message}, chat, **_QUIET),
            self.welcome.select(self.send_example, values, chat, **_QUIET),
            self.chats.select(self.act, values, chat, **_EACH),
            self.importer.upload(self.import_chat, [self.visit, self.importer], chat, **_QUIET),
        ]
        for event in changes:
            event.then(self.follow, self.visit, chat, **_EACH)
        self.chats.input(self.look, self.visit, self.chats, **_EACH)
        self.message.stop(self.stop, self.visit, **_QUIET)
        self.answer_now.click(self.hurry, self.visit, **_QUIET)

        panel: Any = controls.inputs
        shown = [controls.think, controls.defaults, controls.budget, controls.seed, *controls.sliders.values()]
        for event in (blocks.load(None), self.header.apply(status.try_again, **_QUIET)):
            settled = event.then(status.follow, None, [self.header, self.welcome], **_QUIET)
            settled.then(self.show_defaults, panel, shown, **_QUIET)
        controls.think.input(self.show_defaults, panel, shown, trigger_mode="always_last", **_QUIET)
        controls.reset.click(self.restore_defaults, panel, shown, **_QUIET)

    def show_defaults(self, values: Values) -> Updates:
        return self.controls.showing(self.host.status.model, values)

    def restore_defaults(self, values: Values) -> Updates:
        controls = self.controls
        numbers = {number: number.value for number in (controls.budget, controls.seed)}
        return controls.showing(self.host.status.model, values, keep_moved=False) | numbers

    @contextmanager
    def _changing(self, visit: Visit) -> Iterator[Updates]:
        """Gives the updates that will show the chat as it is afterwards, with the reason if the change was refused."""
        updates: Updates = {self.problem: ""}
        try:
            yield updates
        except MullError as error:
            updates[self.problem] = str(error)
        visit.view += 1
        live = self.desk.replies.of(visit.chat)  # before the store is read: an ended reply is saved, and then let go
        turns, rows = placed(chat) if (chat := self.desk.chat(visit)) else [], []
        visit.last = turns[-1].turn.id if turns else None
        for own in turns:
            rows += question_rows(own, self.desk.attachments(visit, own.turn))
            rows += reply_rows(own.turn) if own is not turns[-1] else []
        latest = reply_rows(live.turn if live else turns[-1].turn, live, last=True) if turns else []
        buttons = self._buttons(busy=bool(live and live.busy), **updates.pop(self.message, {}))
        updates |= {self.history: rows, self.live: latest, self.chats: self._list(visit), self.message: buttons}
        updates[self.answer_now] = gr.update(visible=False)

    def _rejoin(self, values: Values) -> None:
        """After a restart, only the page knows which chat it shows."""
        visit, shown = values[self.visit], values[self.chats]
        if shown and not visit.view:
            self.desk.open(visit, str(shown["open"] or ""), temporary=bool(shown["temporary"]))

    def _list(self, visit: Visit) -> dict[str, Any]:
        found = self.desk.kept.listed(visit.owner, visit.search, visit.most + 1) if self.desk.keeps else []
        return {
            "keeps": self.desk.keeps,
            "chats": [chat.model_dump() for chat in found[: visit.most]],
            "more": len(found) > visit.most,
            "search": visit.search,
            "open": visit.chat if not visit.temporary and self.desk.chat(visit) else None,
            "temporary": visit.temporary,
            "undo_seconds": UNDO_SECONDS,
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
            attachments = [
                Attachment(Path(file) if Path(file).exists() else self._taken.get(file, Path(file)), Path(file).name)
                for file in draft["files"]
            ]
            for attachment in attachments:
                open_media(attachment)  # a wrong file is refused even while there is no model
            self.desk.ask(visit, partial(self.controls.request, values), draft["text"], attachments)
            for file, attachment in zip(draft["files"], attachments, strict=True):
                self._taken[file] = self.desk.store(visit).files.path(attachment.digest)
                self._discard(file)
            updates[self.message] = {"value": None}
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
        with self._changing(visit) as updates:
            self._rejoin(values)
            match event.action:
                case "open" | "temporary":
                    desk.open(visit, subject or "", temporary=event.action == "temporary")
                case "rename":
                    desk.kept.rename(visit.owner, subject, text)
                case "delete":
                    desk.delete(visit, subject)
                case "undo":
                    for chat in subject:
                        desk.kept.set_deleted(visit.owner, chat, deleted=False)
                case "retry" | "edit":
                    desk.ask_again(visit, settings, subject, text)
                case "continue":
                    desk.carry_on(visit, settings, subject)
                case "branch":
                    desk.show(visit, subject)
        return updates

    def look(self, visit: Visit, event: gr.EventData) -> dict[str, Any]:
        visit.search, visit.most = str(event.search), max(int(event.most), 1)
        return self._list(visit)

    def import_chat(self, visit: Visit, file: str) -> Updates:
        with self._changing(visit) as updates:
            if self.desk.keeps:
                self.desk.open(visit, read_archive(self.desk.kept, visit.owner, Path(file)))
        self._discard(file)
        return updates

    def _discard(self, upload: str) -> None:
        """So that no copy outlives its chat. The page names the file, so nothing but an upload is ever deleted."""
        if (path := Path(upload).resolve()).is_relative_to(Path(self.message.GRADIO_CACHE).resolve()):
            path.unlink(missing_ok=True)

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
        while view == visit.view:
            turn = live.turn if live else chat.branch[-1] if (chat := self.desk.chat(visit)) else None
            busy = bool(live and turn and turn.reply.state == "writing")
            now = {
                self.live: reply_rows(turn, live, last=True) if turn else [],
                self.answer_now: gr.update(visible=bool(busy and live and live.stream and live.stream.thinking)),
                self.message: self._buttons(busy=busy),
            }
            if not busy:
                yield now  # all of it: of updates that arrive together, the browser may apply only the last
                return
            if changed := {part: value for part, value in now.items() if shown.get(part) != repr(value)}:
                shown = {part: repr(value) for part, value in now.items()}  # Gradio takes the updates apart
                yield changed
            await asyncio.sleep(REFRESH_SECONDS)
        yield {self.live: gr.skip()}  # Gradio sends a generator's last value again, which is stale by now

    @staticmethod
    def _buttons(*, busy: bool, **more: Any) -> Any:
        return gr.update(submit_btn=not busy, stop_btn=busy, **more)
