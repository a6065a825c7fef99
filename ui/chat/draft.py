"""The message box, and the tray above it that shows what each attachment will cost."""

from collections.abc import Iterator, Sequence
from typing import Any

import gradio as gr
from gradio.events import Dependency

from core.engine.manager import ModelManager
from core.media.text import USUAL_ENCODINGS
from core.request.attachment import Attachment
from core.request.errors import MullError
from core.speech.transcripts import Transcripts, clip_for
from ui.chat.cards import Card, card_of, with_cost
from ui.chat.choices import Upload
from ui.chat.controls import Controls, Values
from ui.common.gradio_insides import event_owner
from ui.common.widgets import QUIET, widget


class MessageBox:
    def __init__(self, manager: ModelManager, controls: Controls) -> None:
        self._manager = manager
        self._controls = controls
        self._tray = widget("tray", {})  # both by the upload's path
        self._chooser = widget("chooser", {})
        with gr.Row(elem_id="box"):
            widget("camera")
            widget("microphone")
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
        self.inputs = {self.message, self._chooser}

    def connect(self, model_changes: Sequence[Dependency]) -> None:
        controls = self._controls
        tell_files = "(draft) => void mull.tell('draft', draft?.files ?? [])"
        self.message.change(None, self.message, js=tell_files, **QUIET)
        filled = self._tray.apply(
            None, None, self.message, js="() => mull.nextDraft()", trigger_mode="multiple", **QUIET
        )
        filled.then(None, self.message, js=tell_files, **QUIET)  # Gradio drops a change that closely follows another
        budgets: Any = [
            controls.detail,
            controls.listen,
            controls.look_again,
            controls.sliders["picture_tokens"],
            controls.sliders["video_tokens"],
        ]
        values: Any = self.inputs | controls.inputs
        triggers = [self._tray.input, self._chooser.input, *(budget.change for budget in budgets)]
        gr.on(triggers, self.cards, values, self._tray, trigger_mode="always_last", **QUIET)
        for event in model_changes:
            event.then(self.cards, values, self._tray, **QUIET)

    def attachments(self, values: Values) -> list[Attachment]:
        choices = values[self._chooser]
        return [Upload(path=file, **choices.get(file, {})).attachment() for file in values[self.message]["files"]]

    def cards(self, values: Values) -> Iterator[dict[str, Card]]:
        """If a long clip must be scanned, this first yields the cards without their costs."""
        attachments = self.attachments(values) if values[self.message] else []
        transcripts = Transcripts(self._manager.listener, event_owner(), hears_clips=values[self._controls.listen])
        files = {}
        cards: dict[str, Card] = {}
        for attachment in attachments:
            path = str(attachment.source)
            try:
                if clip := clip_for(attachment, attachments):
                    cards[path] = {"kind": "subtitles", "summary": f"Subtitles for {clip.name}"}
                else:
                    files[path] = transcripts.known_of(attachment, attachments)
                    cards[path] = card_of(files[path], transcripts)
            except MullError as error:
                files.pop(path, None)
                cards[path] = {"error": str(error)} | ({"encodings": USUAL_ENCODINGS} if attachment.encoding else {})
        if any("pending" in card for card in cards.values()):
            yield cards
        for path, file in files.items():
            cards = cards | {path: self._with_cost(cards[path] | {"pending": ""}, file, values)}
        yield cards

    def _with_cost(self, card: Card, file: Attachment, values: Values) -> Card:
        if not (model := self._manager.status.model):
            return card
        try:
            options = self._controls.options(values, model)
            return with_cost(card, file, self._manager.engine, options)
        except MullError as error:
            return card | {"error": str(error)}
