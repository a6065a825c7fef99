"""The chat page: its layout, and what happens when it is used.

Every update costs Gradio the whole of a Chatbot, so the latest reply streams into one of its own. It stays there until
the next question, which also keeps a thinking pane as the user left it.
"""

import asyncio
from collections.abc import AsyncIterator, Sequence
from pathlib import Path
from typing import Any

import gradio as gr

from core.attachment import Attachment
from core.engine.host import Host
from core.errors import MullError, RequestError
from ui.chat.controls import Controls, Values
from ui.chat.conversation import Conversation, Turn
from ui.chat.examples import FOLDER, examples_for
from ui.chat.markdown import LATEX_DELIMITERS
from ui.chat.previews import preview
from ui.chat.status import StatusView, status_value
from ui.chat.transcript import question_rows, reply_rows
from ui.chat.widgets import widget

Updates = dict[Any, Any]
REFRESH_SECONDS = 0.08
_QUIET: dict[str, Any] = {"api_visibility": "private", "show_progress": "hidden", "concurrency_limit": None}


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
    def __init__(self, host: Host) -> None:
        self.host = host

    def build(self) -> gr.Blocks:
        with gr.Blocks(title="Mull", fill_height=True, fill_width=True, analytics_enabled=False) as blocks:
            self.conversation = gr.State(Conversation())
            self.controls = Controls()
            self._lay_out()
            self._connect(blocks)
        return blocks

    def _lay_out(self) -> None:
        with gr.Column(elem_id="page"):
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
        chat: Any = [self.history, self.live, self.message, self.answer_now, self.problem]
        values: Any = {self.conversation, *controls.inputs}
        asked = [
            self.message.submit(self.send, values | {self.message}, chat, **_QUIET),
            self.welcome.select(self.send_example, values, chat, **_QUIET),
            self.header.retry(self.retry, values, chat, **_QUIET),
        ]
        for event in asked:
            event.then(self.follow, values, chat, trigger_mode="multiple", **_QUIET)
        self.message.stop(Conversation.stop, self.conversation, **_QUIET)
        self.answer_now.click(Conversation.answer_now, self.conversation, **_QUIET)
        self.header.clear(self.new_chat, self.conversation, chat, **_QUIET)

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

    def send(self, values: Values) -> Updates:
        draft = values[self.message]
        if not draft["text"].strip() and not draft["files"]:
            return {self.problem: ""}
        updates = self._ask(values, draft["text"], [Path(file) for file in draft["files"]])
        return updates if updates[self.problem] else updates | {self.message: self._buttons(busy=True, value=None)}

    def send_example(self, values: Values, event: gr.EventData) -> Updates:
        example = examples_for(self.host.status.model)[event.index]
        files = (
            [Path(self.history.move_resource_to_block_cache(FOLDER / example["file"]) or "")]
            if "file" in example
            else []
        )
        return self._ask(values, example["text"], files)

    def retry(self, values: Values) -> Updates:
        turns = values[self.conversation].turns
        try:
            return self._begin(values, turns[:-1], turns[-1].again()) if turns else {self.problem: ""}
        except MullError as error:
            return {self.problem: str(error)}

    def _ask(self, values: Values, text: str, files: Sequence[Path]) -> Updates:
        """A question that is refused changes nothing but the line that says why."""
        try:
            turns = values[self.conversation].turns
            if turns and turns[-1].busy and not turns[-1].stopped:
                raise RequestError("The model is still replying: wait for it, or press Stop, and then send this.")
            turn = Turn(text, [Attachment.from_path(file) for file in files], [preview(file) for file in files])
            return self._begin(values, turns, turn)
        except MullError as error:
            return {self.problem: str(error)}

    def _begin(self, values: Values, earlier: list[Turn], turn: Turn) -> Updates:
        conversation: Conversation = values[self.conversation]
        if self.host.status.model or self.host.status.error:
            self._start(values, earlier, turn)
        conversation.stop()
        if earlier and earlier[-1].stream:
            earlier[-1].stream.wait()  # so that it enters the history as it ended
        conversation.turns = [*earlier, turn]
        rows = [row for past in earlier for row in (*question_rows(past), *reply_rows(past, last=False))]
        return {self.history: rows + question_rows(turn), self.live: reply_rows(turn, last=True), self.problem: ""}

    def _start(self, values: Values, earlier: Sequence[Turn], turn: Turn) -> None:
        engine = self.host.engine
        turn.stream = engine.stream(self.controls.request(engine.info, values, earlier, turn))

    async def follow(self, values: Values) -> AsyncIterator[Updates]:
        """Show the latest reply as it grows. If the page goes away, so does the work."""
        conversation: Conversation = values[self.conversation]
        if not conversation.turns or (turn := conversation.turns[-1]).followed:
            yield {self.live: gr.skip()}
            return
        turn.followed = True
        shown: dict[Any, str] = {}
        try:
            while conversation.turns and conversation.turns[-1] is turn:
                await self._start_when_ready(values, conversation)
                busy = turn.busy
                now = {
                    self.live: reply_rows(turn, last=True),
                    self.answer_now: gr.update(visible=turn.thinking),
                    self.message: self._buttons(busy=busy),
                }
                if changed := {part: value for part, value in now.items() if shown.get(part) != repr(value)}:
                    shown = {part: repr(value) for part, value in now.items()}  # Gradio takes the updates apart
                    yield changed
                if not busy:
                    return
                await asyncio.sleep(REFRESH_SECONDS)
        finally:
            if turn.busy:
                turn.stop()

    async def _start_when_ready(self, values: Values, conversation: Conversation) -> None:
        """For a question that was asked while the model was loading."""
        *earlier, turn = conversation.turns
        if turn.stream is None and turn.busy and (self.host.status.model or self.host.status.error):
            try:
                await asyncio.to_thread(self._start, values, earlier, turn)
            except MullError as error:
                turn.error = str(error)
            if turn.stopped:
                turn.stop()

    def new_chat(self, conversation: Conversation) -> Updates:
        conversation.stop()
        conversation.turns = []
        idle = {self.message: self._buttons(busy=False), self.answer_now: gr.update(visible=False)}
        return {self.history: [], self.live: [], self.problem: "", **idle}

    @staticmethod
    def _buttons(*, busy: bool, **more: Any) -> Any:
        return gr.update(submit_btn=not busy, stop_btn=busy, **more)
