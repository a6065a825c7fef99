"""The message box, and the tray above it that shows what each attachment will cost."""

import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import gradio as gr
from gradio.events import Dependency

from core.engine.cost import cost_of
from core.engine.host import Host
from core.media.documents import Contents, contents_of
from core.media.text import USUAL_ENCODINGS
from core.media.thumbnails import filmstrip, thumbnail
from core.request.attachment import Attachment
from core.request.errors import MullError
from ui.chat.controls import Controls, Values
from ui.common.widgets import QUIET, widget


class Draft:
    def __init__(self, host: Host, controls: Controls) -> None:
        self._host = host
        self._controls = controls
        self._tray, self._trimmer = widget("tray", {}), widget("trimmer", {})  # each by the upload's path
        with gr.Row(elem_id="box"):
            widget("camera")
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
        self.inputs = {self.message, self._trimmer}

    def connect(self, model_changes: Sequence[Dependency]) -> None:
        controls = self._controls
        tell_files = "(draft) => void mull.tell('draft', draft?.files ?? [])"
        self.message.change(None, self.message, js=tell_files, **QUIET)
        filled = self._tray.apply(
            None, None, self.message, js="() => mull.nextDraft()", trigger_mode="multiple", **QUIET
        )
        filled.then(None, self.message, js=tell_files, **QUIET)  # Gradio drops a change that closely follows another
        budgets: Any = [controls.detail, controls.sliders["picture_tokens"], controls.sliders["video_tokens"]]
        values: Any = self.inputs | controls.inputs
        triggers = [self._tray.input, self._trimmer.input, *(budget.change for budget in budgets)]
        gr.on(triggers, self.cards, values, self._tray, trigger_mode="always_last", **QUIET)
        for event in model_changes:
            event.then(self.cards, values, self._tray, **QUIET)

    def attachments(self, values: Values) -> list[Attachment]:
        return [_as_chosen(Path(file), values[self._trimmer].get(file, {})) for file in values[self.message]["files"]]

    def cards(self, values: Values) -> dict[str, Any]:
        files = values[self.message]["files"] if values[self.message] else []
        attachments = self.attachments(values) if files else []
        return {file: self._card(attachment, values) for file, attachment in zip(files, attachments, strict=True)}

    def _card(self, attachment: Attachment, values: Values) -> dict[str, Any]:
        card: dict[str, Any] = {}
        try:
            contents = contents_of(attachment)
            card |= {"kind": contents.kind, "summary": contents.summary, "notes": contents.notes}
            card["picture"] = thumbnail(attachment)
            if contents.encoding and (
                attachment.encoding or not contents.encoding.lower().startswith(("utf", "ascii"))
            ):
                card["encodings"] = USUAL_ENCODINGS
            if contents.encoding and attachment.encoding:
                card["sample"] = _sample(contents)
            if contents.kind == "clip":
                card |= {"duration": contents.duration, "strip": filmstrip(attachment)}
            if model := self._host.status.model:
                detail = self._controls.options(values, model).detail(model)
                cost = cost_of(self._host.engine, attachment, detail)
                card |= {"tokens": cost.tokens, "seen": cost.seen, "context": model.context}
                card["notes"] = [*contents.notes, *cost.notes]
        except MullError as error:
            card["error"] = str(error)
            if attachment.encoding:
                card["encodings"] = USUAL_ENCODINGS
        return card


def _sample(text_file: Contents) -> str:
    """Returns the first word that is not ASCII, by which the user can judge an encoding."""
    _heading, _, text = str(text_file.parts[0]).partition("\n")
    word = re.search(r"\w{0,12}[^\0-\x7f]\S{0,12}", text)
    return word[0] if word else ""


def _as_chosen(upload: Path, choice: dict[str, Any]) -> Attachment:
    """Returns the upload with the stretch or the encoding that the user chose for it."""
    span = choice.get("span")
    return Attachment(
        upload,
        upload.name,
        span=(float(span[0]), float(span[1])) if span else None,
        encoding=str(choice["encoding"]) if choice.get("encoding") else None,
    )
