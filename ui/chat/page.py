"""The Chat tab: its layout, and what happens when it is used.

Every update costs Gradio the whole of a Chatbot, so the latest reply streams into one of its own. It stays there until
the next question, which also keeps a thinking pane as the user left it.
"""

import asyncio
import json
import os
import uuid
from collections.abc import AsyncIterator, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Any

import gradio as gr
from gradio.events import Dependency

from core.bench.service import bench_service_of
from core.chats.archive import read_archive
from core.conversation.exchange import TurnOptions
from core.conversation.replies import LiveReply
from core.conversation.service import UNDO_SECONDS, ChatService, Visit
from core.engine.base import ModelInfo
from core.engine.manager import ModelManager
from core.media.documents import contents_of, in_unicode
from core.request.errors import MullError, RequestError, memory_explained
from core.request.request import Attachment
from core.sharing.policy import Policy
from core.system.paths import ASSETS
from ui.chat.controls import Controls, Values
from ui.chat.draft import MessageBox
from ui.chat.state import KeptSettings, PageState
from ui.chat.transcript import Placed, history_rows, placed, reply_rows
from ui.common.markdown.maths import LATEX_DELIMITERS
from ui.common.uploads import discard_upload
from ui.common.widgets import QUIET, widget

FOLDER = ASSETS / "examples"
_SETS: dict[str, list[dict[str, Any]]] = json.loads((FOLDER / "examples.json").read_bytes())


def examples_for(model: ModelInfo | None) -> list[dict[str, Any]]:
    """Each has a `text`, and perhaps a `file` in `FOLDER`."""
    if model is None:
        return _SETS["default"]
    return _SETS.get(model.name, _SETS["default"] if model.sees else _SETS["text"])


Updates = dict[Any, Any]
# An update costs the server and the browser some 20 ms each, which a model on few processors would feel.
REFRESH_SECONDS = 0.08 if (os.cpu_count() or 1) > 8 else 0.25
MAX_OUTCOMES = 20
CASES = "From chats"  # the suite that "Save as case" adds to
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
    def __init__(
        self, manager: ModelManager, service: ChatService, policy: Policy, state: gr.State, controls: Controls
    ) -> None:
        """Lays itself out where it is made."""
        self.manager = manager
        self.service = service
        self.policy = policy
        self.state = state
        self.controls = controls
        self.kept_settings = KeptSettings(service, policy)
        self.chats = widget("chats")
        self.importer = gr.UploadButton("Import", elem_id="importer", file_types=[".zip"])
        with gr.Column(elem_id="scroller", elem_classes="of-chat"):
            self.welcome = widget("welcome", examples_for(None))
            self.history = _chatbot("history")
            self.live = _chatbot("live")
        with gr.Column(elem_id="composer", elem_classes="of-chat"):
            self.problem = widget("problem", "")
            self.draft = MessageBox(manager, controls)
            self.message = self.draft.message
            with gr.Row(elem_id="switches"):
                controls.think.render()
                controls.detail.render()
                controls.look_again.render()
                self.answer_now = gr.Button("Answer now", elem_id="answer-now", size="sm", visible=False, scale=0)
                self.meter = widget("meter")

    def connect(self, blocks: gr.Blocks, model_changes: Sequence[Dependency]) -> None:
        chat: Any = [self.history, self.live, self.message, self.answer_now, self.problem, self.chats, self.meter]
        values: Any = {self.state, self.chats, *self.controls.inputs}
        with_settings = [*chat, self.controls.defaults, self.controls.tools_off, *self.controls.editable.values()]
        changes = [
            blocks.load(self.arrive, self.state, chat, **QUIET),
            self.message.submit(self.send, values | self.draft.inputs, with_settings, **QUIET),
            self.welcome.select(self.send_example, values, with_settings, **QUIET),
            self.chats.select(self.act, values, with_settings, **_EACH),
            self.importer.upload(self.import_chat, values | {self.importer}, with_settings, **QUIET),
        ]
        for event in changes:
            event.then(self.follow, self.state, chat, **_EACH)
        shown: Any = {self.state, self.chats}
        self.chats.input(self.look, shown, self.chats, **_EACH)
        self.message.stop(self.stop, self.state, **QUIET)
        self.answer_now.click(self.force_answer, self.state, **QUIET)
        self.draft.connect(model_changes)
        for event in model_changes:
            event.then(lambda: examples_for(self.manager.status.model), None, self.welcome, **QUIET)

    @contextmanager
    def _changing(self, state: PageState, ticket: str = "") -> Iterator[Updates]:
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
            outcomes = [*state.outcomes.items(), (ticket, updates[self.problem])]
            state.outcomes = dict(outcomes[-MAX_OUTCOMES:])
        state.view += 1
        updates |= self._whole_chat(state)

    def _whole_chat(self, state: PageState) -> Updates:
        visit = state.visit
        self.service.note_use(visit.chat)
        # The live reply is fetched first. If it ends in between, the store already has it.
        live = self.service.replies.of(visit.chat)
        turns = self._placed(visit, live)
        visit.last = turns[-1].turn.id if turns else None
        return {
            self.history: history_rows(turns),
            self.live: reply_rows(turns[-1], live, last=True) if turns else [],
            self.meter: _meter(turns, live),
            self.chats: self._list(state),
            self.message: self._buttons(busy=bool(live and live.busy)),
            self.answer_now: gr.update(visible=False),
        }

    def _placed(self, visit: Visit, live: LiveReply | None) -> list[Placed]:
        if not (chat := self.service.chat(visit)):
            return []
        left_out = (live.turn if live else chat.branch[-1]).reply.left_out
        return placed(chat, partial(self.service.attachments, visit), left_out)

    def _rejoin(self, values: Values) -> None:
        """After a restart, only the page knows which chat it shows, and from which settings it began."""
        state = values[self.state]
        shown = values[self.chats]
        if shown and state.settings_known is None:
            state.settings_known = shown.get("settings")
        if shown and not state.view:
            state.visit.openings = shown["openings"] - 1  # to the user, this is no new opening
            project = str((shown.get("project") or {}).get("id", ""))
            self.service.open(
                state.visit, str(shown["open"] or ""), temporary=bool(shown["temporary"]), project=project
            )

    @contextmanager
    def _asking(self, values: Values, updates: Updates) -> Iterator[TurnOptions]:
        """Gives the options for a turn. If another window has changed the chat's settings, this one takes them on."""
        state, model = values[self.state], self.manager.status.model
        settings = self.kept_settings.for_asking(state, self.controls.changed(values))
        switched = self.controls.switching(settings, model, values)
        known = None if self.service.own_model(state.visit)[0] else model
        yield self.controls.options(self.controls.values_for(settings) if switched else values, known)
        updates |= switched
        with suppress(MullError):  # the question was taken, so this must not look like its refusal
            self.kept_settings.save_as_asked(state, settings)

    def _settings_of_open_chat(self, values: Values) -> Updates:
        state = values[self.state]
        settings = self.kept_settings.on_opening(state, self.service.chat(state.visit))
        return self.controls.switching(settings, self.manager.status.model, values)

    def _list(self, state: PageState) -> dict[str, Any]:
        visit = state.visit
        self.service.watch_temporary(visit)
        chat = self.service.chat(visit)
        stored = chat.settings if chat else None
        project = self.service.project_of(visit)
        found = self.service.kept.listed(visit.owner, state.search, state.most + 1)
        return {
            "chats": [chat.model_dump() for chat in found[: state.most]],
            "more": len(found) > state.most,
            "search": state.search,
            "open": visit.chat if not visit.temporary and chat else None,
            "project": project and {"id": project.id, "name": project.name},
            "model": self.service.own_model(visit)[1],
            "temporary": visit.chat if visit.temporary else None,
            "settings": stored if state.settings_known is None else state.settings_known,
            "undo_seconds": UNDO_SECONDS,
            "openings": visit.openings,
            "outcomes": state.outcomes,
            "sent": state.sent,
        }

    def arrive(self, state: PageState, request: gr.Request) -> Updates:
        with self._changing(state) as updates:
            if not self.service.chat(state.visit):  # a quick first question may have come before this
                address = dict(request.query_params)
                chat, project = address.get("chat", ""), address.get("project", "")
                self.service.open(state.visit, chat, temporary=address.get("temporary") == "1", project=project)
        return updates

    def send(self, values: Values) -> Updates:
        state = values[self.state]
        draft = values[self.message]
        if not draft["text"].strip() and not draft["files"]:
            return {self.problem: ""}
        with self._changing(state) as updates:
            self._rejoin(values)
            branches = self.service.has_newer_turns(state.visit)
            with self._asking(values, updates) as options, _taking(self.draft.attachments(values)) as files:
                self.service.ask(state.visit, options, draft["text"], files)
            digests = [Path(file).parent.name for file in draft["files"]]
            with suppress(OSError):  # the page's next save says what is wrong with the disk
                self.service.drafts.remove_sent(state.visit.owner, state.visit.chat, draft["text"], digests)
            state.sent = {"id": uuid.uuid4().hex, "text": draft["text"], "paths": draft["files"]}
            if branches:
                gr.Info("This chat had gone on in another window, so your message starts a new branch.")
        return updates

    def send_example(self, values: Values, event: gr.EventData) -> Updates:
        state = values[self.state]
        example = examples_for(self.manager.status.model)[event.index]
        files = [Attachment.from_path(FOLDER / example["file"])] if "file" in example else []
        with self._changing(state) as updates:
            self._rejoin(values)
            with self._asking(values, updates) as options:
                self.service.ask(state.visit, options, example["text"], files)
        return updates

    def act(self, values: Values, event: gr.EventData) -> Updates:
        """A button of the list or of the transcript. `subject` is a chat or a turn; for `undo`, some chats."""
        state = values[self.state]
        service = self.service
        visit = state.visit
        subject = event.subject
        openings = None
        with self._changing(state, str(event.ticket)) as updates:
            self._rejoin(values)
            openings = visit.openings
            match event.action:
                case "open" | "temporary":
                    service.open(visit, subject or "", temporary=event.action == "temporary")
                case "project":
                    service.open(visit, project=service.projects.named(visit.owner, str(subject)).id)
                case "match":
                    service.open(visit, subject)
                    service.switch_branch_if_idle(visit, int(event.turn))
                case "rename":
                    service.kept.rename(visit.owner, subject, event.text)
                case "pin" | "unpin":
                    service.kept.set_pinned(visit.owner, subject, pinned=event.action == "pin")
                case "delete":
                    service.delete(visit, subject)
                    if subject == visit.chat:
                        state.deleted_while_open = subject
                        service.open(visit)
                case "undo":
                    service.undelete(visit, subject)
                    if state.deleted_while_open in subject and not visit.temporary and not service.chat(visit):
                        service.open(visit, state.deleted_while_open)
                case "retry" | "retry-with" | "edit" | "continue":
                    with self._asking(values, updates) as options:
                        self._ask_again(visit, options, event)
                case "default-model":
                    visit.takes_default = True
                case "draw":
                    service.draw_on(visit, subject, int(event.picture))
                case "once" | "always" | "deny":
                    service.decide(visit, str(event.call), event.action)
                case "branch":
                    service.switch_branch(visit, subject)
                case "case":
                    self._save_case(visit, subject, event.text)
        if event.action in _REFUSED_IN_PLACE:
            updates[self.problem] = ""
        if openings != visit.openings:
            updates |= self._settings_of_open_chat(values)
            updates[self.chats]["settings"] = state.settings_known  # the list was made before they were read
            self._read_ahead(state)
        return updates

    def _read_ahead(self, state: PageState) -> None:
        """For a new chat in a project, while its question is being typed."""
        if (project := self.service.project_of(state.visit)) and not state.visit.last:
            with suppress(MullError):  # a setting is wrong, which the question will be told
                values = self.controls.values_for(state.settings_at_opening)
                self.service.read_ahead(project, self.controls.options(values, self.manager.status.model))

    def _ask_again(self, visit: Visit, options: TurnOptions, event: gr.EventData) -> None:
        turn = event.subject
        match event.action:
            case "retry":
                self.service.ask_again(visit, options, turn)
            case "retry-with":
                self.service.ask_another_model(visit, options, turn, str(event.model))
            case "edit":
                with _taking([Attachment.from_path(file["path"]) for file in event.files]) as added:
                    self.service.ask_again(visit, options, turn, event.text, added)
            case "continue":
                self.service.continue_reply(visit, options, turn)

    def _save_case(self, visit: Visit, turn: int, expected: str) -> None:
        *earlier, last = self.service.as_asked(visit, turn)
        turns = [(exchange.question, exchange.files, exchange.reply.answer) for exchange in earlier]
        try:
            bench_service = bench_service_of(visit.owner, self.service.folder)
            bench_service.add_case(CASES, [*turns, (last.question, last.files, expected)])
        except (ValueError, OSError) as error:
            raise RequestError(f"{error}.") from error
        gr.Info(f"Saved. It is in the Bench tab, under Suites, in {CASES}.", duration=5)

    def look(self, values: Values, event: gr.EventData) -> dict[str, Any]:
        """Searches the list of chats, or lengthens it."""
        state = values[self.state]
        with suppress(MullError):  # the chat is gone, which the next message will be told
            self._rejoin(values)
        state.search = str(event.search)
        state.most = max(int(event.most), 1)
        return self._list(state)

    def import_chat(self, values: Values) -> Updates:
        state = values[self.state]
        visit = state.visit
        file = Path(values[self.importer])
        with self._changing(state) as updates:
            self._rejoin(values)
            chat = read_archive(self.service.kept, visit.owner, file, compressed=self.policy.uploads_may_grow)
            if visit.temporary and self.service.chat(visit):
                gr.Info("Imported. It is in the list of chats; opening it ends this temporary chat.")
            else:
                self.service.open(visit, chat)
                updates |= self._settings_of_open_chat(values)
        discard_upload(file)
        return updates

    def stop(self, state: PageState) -> None:
        if live := self.service.replies.of(state.visit.chat):
            live.stop()

    def force_answer(self, state: PageState) -> None:
        live = self.service.replies.of(state.visit.chat)
        if live and live.stream:
            live.stream.answer_now()

    async def follow(self, state: PageState) -> AsyncIterator[Updates]:
        """Show the latest reply as it grows, until the page shows something else."""
        view = state.view
        live = self.service.replies.of(state.visit.chat)
        try:
            async for updates in self._growth(state, view, live):
                yield updates
        finally:
            if live and state.visit.temporary and view == state.view:  # the page has gone, and nobody can come back
                live.stop()

    async def _growth(self, state: PageState, view: int, live: LiveReply | None) -> AsyncIterator[Updates]:
        shown: dict[Any, str] = {}
        turns = await asyncio.to_thread(self._placed, state.visit, live)
        while view == state.view:
            busy = bool(live and live.busy)  # read first: the reply may yet end
            now = {
                self.live: await asyncio.to_thread(reply_rows, turns[-1], live, last=True) if turns else [],
                self.meter: _meter(turns, live),
                self.answer_now: gr.update(visible=bool(busy and live and live.thinking)),
                self.message: self._buttons(busy=busy),
            }
            if not busy:
                if live and live.pending.options.model:  # which the header then names
                    now[self.chats] = await asyncio.to_thread(self._list, state)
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
    """Returns how full the context was at the latest reply that reached a model."""
    replies = [place.turn.reply for place in turns]
    if live:
        replies.append(live.turn.reply)
    for reply in reversed(replies):
        if reply.context:
            return {"used": reply.used, "context": reply.context}
    return None


async def _pause(live: LiveReply | None) -> None:
    """Until the next update is due, or the reply has ended."""
    stream = live.stream if live else None
    is_between_steps = stream is not None and stream.done and live is not None and live.busy
    with suppress(TimeoutError):
        ending = asyncio.Future[None]() if stream is None or is_between_steps else stream.wait_async()
        await asyncio.wait_for(ending, REFRESH_SECONDS)
