"""The message box, the tray that shows what each attachment will cost, and the routes that save and restore both."""

import re
from collections.abc import Iterator, Sequence
from functools import lru_cache
from pathlib import Path
from typing import Any

import gradio as gr
from gradio.events import Dependency
from pydantic import BaseModel, Field
from starlette.routing import Mount

from core.chats.drafts import Draft, DraftFile, Drafts
from core.chats.records import DIGEST, Choice
from core.conversation.exchange import Exchange, TurnOptions
from core.conversation.history import abridged
from core.engine.base import Engine
from core.engine.eyes import pictures_in
from core.engine.fitting import cost_of, offer_for
from core.engine.manager import ModelManager
from core.engine.shares import Shares
from core.media.documents import contents_of, in_words, summary_note
from core.media.formats import telling_word
from core.media.storyboard import LONG_SECONDS, lines_of
from core.media.text import USUAL_ENCODINGS
from core.media.thumbnails import thumbnail
from core.request.errors import ContextError, MediaError, MullError, RequestError
from core.request.request import Attachment
from core.speech.listener import Transcripts, clip_for
from ui.chat.controls import Controls, Values
from ui.common.gradio_insides import event_owner
from ui.common.service import Owner, service
from ui.common.uploads import discard_upload, is_upload_of, new_upload_folder
from ui.common.widgets import QUIET, widget

_whole = lru_cache(256)(Attachment.from_path)  # each keeps its file's hash, so an upload is hashed only once


class Upload(Choice, frozen=True):
    """An upload, with what the user has chosen to take of it."""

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


Card = dict[str, Any]


def card_of(attachment: Attachment, transcripts: Transcripts) -> Card:
    """Returns what can be said of a file at once."""
    contents = contents_of(attachment)
    card: Card = {"kind": contents.kind, "summary": contents.summary, "notes": contents.notes}
    card["picture"] = thumbnail(attachment)
    if contents.encoding and (attachment.encoding or not contents.encoding.lower().startswith(("utf", "ascii"))):
        card["encodings"] = USUAL_ENCODINGS
    if contents.encoding and attachment.encoding:
        card["sample"] = telling_word(contents.text.partition("\n")[2])  # after the heading, which has the name
    if contents.unit and (
        contents.kind != "text" or attachment.form == "source" or attachment.pages or len(contents.sections) > 1
    ):
        card["unit"] = contents.unit
        card["has_source"] = contents.kind == "web" or attachment.form == "source"
    if contents.kind in ("clip", "sound"):
        card["duration"] = contents.duration
        card["speech"] = _about_speech(attachment, has_sound=contents.has_sound)
        card["has_lines"] = bool(attachment.speech and attachment.speech.lines)
        card["unheard"] = transcripts.lacks_speech(attachment)
        card["may_listen"] = contents.has_sound and transcripts.hears_clips and attachment.form == "pictures"
    if card.get("unheard"):
        card["notes"] = []  # they would say that its sound is not heard
    if contents.kind == "clip" and contents.duration > LONG_SECONDS:
        card["pending"] = "Finding the scenes…"
    return card


def _about_speech(attachment: Attachment, *, has_sound: bool) -> str:
    speech = attachment.speech
    if speech is None or speech.problem or not (has_sound or speech.lines):
        return ""
    if not (lines := lines_of(attachment)):
        return "No speech"
    return f"With {'subtitles' if speech.from_subtitles else 'speech'}: “{lines[0].text}”"


def with_cost(card: Card, attachment: Attachment, engine: Engine, options: TurnOptions) -> Card:
    """Adds the tokens that this model needs for it. If they are too many, it offers as much as fits."""
    model = engine.info
    detail = options.detail(model)
    card = card | {"detail": detail.model_dump(exclude_none=True)}
    if card.get("unheard") and (card["kind"] == "sound" or not model.sees):
        return card  # nothing of it is known yet
    try:
        attachment = attachment if model.sees else in_words(attachment)
        remarks: tuple[str, ...] = ()
        if options.look_again:
            shown = abridged(Exchange("", [attachment]), engine, detail)
            (attachment,), remarks = shown.files, shown.remarks
        elif tokens := (shares := Shares(engine, detail)).speech_shares([attachment]).get(0):
            offer = offer_for(engine, attachment, detail)
            card |= {"offer": vars(offer)} if offer else {}
            return card | {
                "tokens": tokens,
                "seen": "a summary",
                "context": model.context,
                "notes": [summary_note(attachment)],
            }
        else:
            (attachment,) = shares.with_pictures([attachment])
        cost = cost_of(engine, attachment, detail)
    except ContextError as error:
        offer = offer_for(engine, attachment, detail)
        if offer is None:
            return card | {"error": str(error)}
        fits = f"{error} As much as {offer.words} would fit."
        return card | {"error": fits, "offer": vars(offer)}
    except MullError as error:
        return card | {"error": str(error)}
    notes = [] if card.get("unheard") else list(dict.fromkeys([*contents_of(attachment).notes, *cost.notes, *remarks]))
    return card | {"tokens": cost.tokens, "seen": cost.seen, "context": model.context, "notes": notes}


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
            if not model.sees and pictures_in(file) and self._manager.eyes.source():
                return card | {"notes": [f"{model.name} cannot see, so another model will look at it."]}
            return with_cost(card, file, self._manager.engine, options)
        except MullError as error:
            return card | {"error": str(error)}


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
