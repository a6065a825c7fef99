"""From a finished reply to its row."""

import codecs
import json
import math
from collections.abc import Iterator, Sequence
from typing import Any

from core.bench.checks import json_in, judge
from core.bench.extraction.columns import parse_columns
from core.bench.extraction.values import TableAnswer, value_probabilities
from core.bench.records import Case, Kind, LabelledBox, Piece, Row
from core.chats.records import Call, Result, SavedReply
from core.engine.base import Engine, Reply
from core.media.documents import contents_of
from core.reply.marks import find_marks
from core.request.events import Token
from core.request.groups import Returns
from core.request.request import Attachment

RUNNERS_UP = 5


def returns_for(kind: Kind, case: Case) -> Returns:
    """Inspect shows each token's runners-up, and a table needs only the probabilities of those that were written."""
    if kind == "inspect":
        return Returns(top_logprobs=RUNNERS_UP + 1)
    return Returns(top_logprobs=0 if case.columns else None)


def about_files(attachments: Sequence[Attachment]) -> dict[str, Any]:
    """Boxes refer to the last picture."""
    contents = [contents_of(attachment) for attachment in attachments]
    sizes = [content.size for content in contents if content.is_one_picture]
    return {"size": sizes[-1] if sizes else None}


def about_calls(reply: SavedReply) -> list[str]:
    """Returns a note for each call that the model made."""
    outcomes = {part.id: part.outcome for part in reply.parts if isinstance(part, Result)}
    return [
        f"Called {call.name} {json.dumps(call.arguments, ensure_ascii=False)}: {outcomes.get(call.id, 'cut off')}."
        for call in reply.parts
        if isinstance(call, Call)
    ]


def about_reply(reply: Reply, case: Case, files: dict[str, Any], engine: Engine, *, bound: bool) -> dict[str, Any]:
    """`bound` if a schema was."""
    finished = reply.finished
    size = files["size"]
    timings = finished.timings
    usage = finished.usage
    cut = ["The reply reached the token limit, and was cut off."] if finished.reason == "length" else []
    parsed = json_in(reply.answer) if bound and not cut else None
    fields = {
        "answer": reply.answer,
        "reasoning": reply.reasoning,
        "notes": list(dict.fromkeys([*finished.notes, *cut])),
        "parsed": parsed,
        "error": "The JSON was cut off at the token limit: raise max_tokens." if bound and cut else None,
        "size": size,
        "prompt_tokens": usage.prompt_tokens,
        "reply_tokens": usage.completion_tokens,
        "thinking_tokens": usage.reasoning_tokens,
        "tokens_per_second": round(finished.tokens_per_second, 1),
        "timings": {
            "media": round(timings.media, 4),
            "vision": timings.vision and round(timings.vision, 4),
            "prompt": round(timings.prompt - (timings.vision or 0), 4),
            "reply": round(timings.decode, 4),
        },
    }
    if case.columns:
        return fields if cut else fields | _about_table(reply, parsed, engine)
    marks = find_marks(reply.answer, engine.info.reply_format.box_scale) if size else []
    boxes = [LabelledBox(label=mark.label, pixels=mark.pixels(*size)) for mark in marks]
    return fields | {"boxes": boxes, "pieces": list(_pieces(reply.tokens, engine))}


def why_it_fails(case: Case, row: Row) -> str | None:
    """Judges a row by its case's check. With columns, it judges the cells as a table would have them."""
    assert case.check
    answer = row.answer
    if case.columns:
        cells = TableAnswer(row.parsed, row.probabilities).typed(parse_columns(case.columns))
        answer = json.dumps(cells, ensure_ascii=False)
    return row.error or judge(case.check, case.expected, case.tolerance, answer)


def _about_table(reply: Reply, parsed: Any, engine: Engine) -> dict[str, Any]:
    if not isinstance(parsed, dict):
        return {"error": "The model's answer is not the JSON that the columns ask for: try another model."}
    in_answer = [token for token in reply.tokens if token.in_answer and token.logprob is not None]
    probabilities = value_probabilities(list(_pieces(in_answer, engine)))
    fields: dict[str, Any] = {"probabilities": probabilities}
    if not in_answer:
        fields["notes"] = [*reply.finished.notes, "The server gave no token probabilities, so no cell is marked."]
    return fields


def _pieces(tokens: Sequence[Token], engine: Engine) -> Iterator[Piece]:
    """Tokens that make one character are joined, with the runners-up of the least sure."""

    def spelling(token: Token, number: int) -> bytes:
        return token.spelt[number] if token.spelt else engine.tokenizer.spelling(number)

    characters = codecs.getincrementaldecoder("utf-8")("replace")
    run = []
    for token in tokens:
        run.append(token)
        if text := characters.decode(spelling(token, token.id), final=token is tokens[-1]):
            doubtful = min(run, key=lambda member: member.logprob or 0)
            others = [(spelling(doubtful, other), logprob) for other, logprob in doubtful.top if other != doubtful.id]
            yield Piece(
                text=text,
                probability=math.exp(sum(member.logprob or 0 for member in run)),
                runners_up=[(spelt.decode(errors="backslashreplace"), math.exp(logprob)) for spelt, logprob in others],
            )
            run = []
