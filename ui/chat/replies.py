"""Replies belong to the server. They go on whether or not a page shows them, and are saved as they grow."""

import contextlib
import threading
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from core.chats.records import SavedReply, Turn
from core.chats.store import ChatStore
from core.engine.base import Engine
from core.engine.host import Host
from core.engine.stream import Stream
from core.errors import MullError
from core.events import Answer, Finished, Reasoning
from core.logs import log
from core.request import Request


@dataclass(frozen=True)
class Asked:
    request: Request
    facts: dict[str, Any]  # of the prompt, for the `SavedReply`


@dataclass(frozen=True)
class Started:
    stream: Stream
    facts: dict[str, Any]


Ask = Callable[[Engine], Asked]


@dataclass
class LiveReply:
    store: ChatStore
    before: Turn  # as it was at the start, so with the beginning of a reply that is being continued
    ask: Ask
    started: Started | None  # None while there is no model yet
    error: str = ""
    stopped: bool = False
    unsaved: str = ""  # why

    @property
    def stream(self) -> Stream | None:
        return self.started.stream if self.started else None

    @property
    def busy(self) -> bool:
        return not (self.stream.done if self.stream else self.error or self.stopped)

    def stop(self) -> None:
        self.stopped = True
        if self.stream:
            self.stream.cancel()

    @property
    def turn(self) -> Turn:
        return self.before.model_copy(update={"reply": self._reply()})

    def _reply(self) -> SavedReply:
        before, started = self.before.reply, self.started
        kept = before.model_dump(include={"reasoning", "answer", "thought_seconds", "tokens"})
        if started is None:
            if self.error:
                return SavedReply(
                    **kept, error=self.error, state="failed" if kept["reasoning"] or kept["answer"] else "refused"
                )
            return SavedReply(**kept, state="cancelled" if self.stopped else "writing")
        stream = started.stream
        kept |= started.facts | {"used": stream.prompt_tokens}
        last = stream.events[-1] if stream.done and not stream.error else None  # read first: the text may yet grow
        kept |= {"state": "failed", "error": str(stream.error)} if stream.error else {}
        kept |= {"reasoning": before.reasoning + stream.text(Reasoning), "answer": before.answer + stream.text(Answer)}
        kept["thought_seconds"] += stream.thought_seconds
        if isinstance(last, Finished):
            kept |= {"state": last.reason, "tokens": before.tokens + last.usage.completion_tokens}
            kept |= {"first_token_seconds": last.timings.first_token, "tokens_per_second": last.tokens_per_second}
            ousted = last.reason == "cancelled" and not self.stopped
            kept["notes"] += (*last.notes, *["The model was switched in mid-reply."] * ousted)
            kept["used"] += last.usage.completion_tokens
        return SavedReply(**kept)


class Replies:
    """At most one for each chat."""

    def __init__(self, host: Host) -> None:
        self._host, self._live, self._lock = host, dict[str, LiveReply](), threading.Lock()

    def of(self, chat: str) -> LiveReply | None:
        return self._live.get(chat)

    def chats(self) -> list[str]:
        return list(self._live)

    def started(self, ask: Ask) -> Started | None:
        """None while the model is loading. A request that is wrong raises."""
        if not (self._host.status.model or self._host.status.error):
            return None
        engine = self._host.engine
        asked = ask(engine)
        return Started(engine.stream(asked.request), asked.facts)

    def keep(self, chat: str, live: LiveReply) -> None:
        with self._lock:
            self._live[chat] = live

    def end(self, chat: str) -> None:
        """Stop the chat's reply, and save it as it ended."""
        if live := self.of(chat):
            live.stop()
            if live.stream:
                live.stream.wait()
            self._save(chat, live)

    def end_all(self) -> None:
        for chat in self.chats():
            with contextlib.suppress(MullError):
                self.end(chat)

    def tend(self) -> None:
        """Start those that waited for the model, and save all. One that cannot be saved stays, for the next try."""
        for chat, live in list(self._live.items()):
            if live.busy and not live.stream:
                try:
                    live.started = self.started(live.ask)
                except MullError as error:
                    live.error = str(error)
                if live.stopped:
                    live.stop()
            try:
                self._save(chat, live)
                live.unsaved = ""
            except MullError as error:
                if not live.unsaved:
                    log.warning(error)
                live.unsaved = f"{error} Mull keeps this reply, and saves it as soon as it can."

    def _save(self, chat: str, live: LiveReply) -> None:
        with self._lock:
            if self._live.get(chat) is live:
                live.store.save(turn := live.turn)
                if turn.reply.state != "writing":
                    del self._live[chat]
