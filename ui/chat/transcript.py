"""A turn as rows of a Gradio Chatbot."""

from typing import Any

from core.engine.stream import Stream
from core.events import Answer, Finished, Reasoning
from core.progress import Progress
from ui.chat.conversation import Turn
from ui.chat.markdown import for_display, literal

Row = dict[str, Any]


def question_rows(turn: Turn) -> list[Row]:
    rows: list[Row] = [
        {"role": "user", "content": {"path": str(path), "alt_text": attachment.name}}
        for attachment, path in zip(turn.attachments, turn.previews, strict=True)
    ]
    return [*rows, {"role": "user", "content": _block("typed", literal(turn.text))}] if turn.text else rows


def reply_rows(turn: Turn, *, last: bool) -> list[Row]:
    busy = turn.busy  # read first: the engine may write more, and finish, while the rows are made
    reasoning, answer = turn.said(Reasoning), turn.said(Answer)
    rows = [_thought(turn.stream, reasoning)] if turn.stream and reasoning else []
    contents = [for_display(answer)] if answer else []
    if not busy:
        contents.append(_footer(turn, answer, last=last))
    elif not reasoning and not answer:
        contents.append(_waiting(turn))
    return rows + [{"role": "assistant", "content": content} for content in contents]


def _block(kind: str, inside: str) -> str:
    return f'<div class="{kind}">{inside}</div>'


def _thought(stream: Stream, reasoning: str) -> Row:
    done, seconds = not stream.thinking, stream.thought_seconds
    title = f"Thought for {max(seconds, 0.1):.1f} s" if done else f"Thinking… {int(seconds)} s"
    metadata = {"title": title, "status": "done" if done else "pending"}
    return {"role": "assistant", "content": for_display(reasoning), "metadata": metadata}


def _waiting(turn: Turn) -> str:
    progress = Progress("Waiting for the model to load")
    if turn.stream:
        progress = next((e for e in reversed(turn.stream.events) if isinstance(e, Progress)), Progress("Starting"))
    share = f" {progress.fraction:.0%}" if progress.fraction else ""
    return _block("waiting", literal(f"{progress.stage}…{share}"))


def _footer(turn: Turn, answer: str, *, last: bool) -> str:
    finished, error = turn.finished, turn.error or (turn.stream and turn.stream.error)
    notes = _notes(finished) if finished else [] if error else ["Stopped."]
    if finished and finished.reason == "stop" and not answer.strip():
        notes.append("The model ended without an answer.")
    lines = [_block("note", literal(note)) for note in notes] + (
        [_block("failure", literal(str(error)))] if error else []
    )
    items = []
    if answer:
        items.append(f'<button class="copy-reply">Copy</button><span class="source" hidden>{literal(answer)}</span>')
    if last:
        items.append('<button class="retry">Retry</button>')
    if finished and finished.usage.completion_tokens:
        items.append(f'<span class="figures">{_figures(finished)}</span>')
    return _block("reply-end", "".join(lines) + _block("actions", "".join(items)))


def _notes(finished: Finished) -> list[str]:
    ending = {"cancelled": ["Stopped."], "length": ["The reply filled the context, and was cut off."], "stop": []}
    return [*finished.notes, *ending[finished.reason]]


def _figures(finished: Finished) -> str:
    return (
        f"{finished.usage.completion_tokens:,} tokens · {finished.timings.first_token:.2f} s to first token"
        f" · {finished.tokens_per_second:,.1f} tokens/s"
    )
