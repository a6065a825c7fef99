"""What the tray says of each attachment: what it is, what it will cost, and what can be chosen for it."""

from typing import Any

from core.conversation.abridging import abridged
from core.conversation.exchange import Exchange
from core.conversation.options import TurnOptions
from core.engine.base import Engine
from core.engine.cost import cost_of, offer_for
from core.engine.shares import Shares
from core.media.documents import contents_of, in_words, summary_note
from core.media.formats import telling_word
from core.media.storyboard import LONG_SECONDS, lines_of
from core.media.text import USUAL_ENCODINGS
from core.media.thumbnails import thumbnail
from core.request.attachment import Attachment
from core.request.errors import ContextError, MullError
from core.speech.transcripts import Transcripts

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
