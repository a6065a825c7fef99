"""Replies belong to the server. They go on whether or not a page shows them, and are saved as they grow."""

import contextlib
import threading
from collections.abc import Sequence
from dataclasses import dataclass, replace

from core.chats.records import SavedReply, Turn
from core.chats.store import ChatStore
from core.conversation.exchange import Exchange
from core.conversation.history import fit_history
from core.conversation.options import TurnOptions
from core.conversation.turn import RunningTurn, start_turn
from core.engine.base import Engine
from core.engine.host import Host
from core.engine.stream import Stream
from core.request.errors import MullError
from core.system.logs import log


@dataclass(frozen=True)
class Question:
    """All that a chat's next reply is made from. It may have to wait until a model has loaded."""

    options: TurnOptions
    earlier: Sequence[Exchange]
    last: Exchange

    def ask(self, engine: Engine) -> RunningTurn:
        history = fit_history(engine, self.options, self.earlier, self.last)
        beginning = SavedReply(
            parts=self.last.reply.parts,
            tokens=self.last.reply.tokens,
            left_out=history.left_out,
            seen_at=history.seen_at,
            notes=history.notes,
        )
        return start_turn(engine, self.options, history.messages, replace(self.last, reply=beginning))


@dataclass
class LiveReply:
    store: ChatStore
    before: Turn  # as it was at the start, so with the beginning of a reply that is being continued
    question: Question
    running: RunningTurn | None  # None while there is no model yet
    error: str = ""  # why it could not start
    stopped: bool = False
    unsaved: str = ""  # why it cannot be saved

    @property
    def stream(self) -> Stream | None:
        return self.running.stream if self.running else None

    @property
    def busy(self) -> bool:
        if self.running:
            return not self.running.stream.done
        return not self.error and not self.stopped

    @property
    def thinking(self) -> bool:
        return self.stream is not None and self.stream.thinking

    def stop(self) -> None:
        self.stopped = True
        if self.running:
            self.running.stop()

    @property
    def turn(self) -> Turn:
        reply = self.running.reply if self.running else self._unstarted_reply()
        return self.before.model_copy(update={"reply": reply})

    def _unstarted_reply(self) -> SavedReply:
        parts = self.before.reply.parts
        tokens = self.before.reply.tokens
        if self.error:
            return SavedReply(state="failed" if parts else "refused", parts=parts, tokens=tokens, error=self.error)
        return SavedReply(state="cancelled" if self.stopped else "writing", parts=parts, tokens=tokens)


class Replies:
    """At most one for each chat."""

    def __init__(self, host: Host) -> None:
        self._host = host
        self._live = dict[str, LiveReply]()
        self._lock = threading.Lock()

    def of(self, chat: str) -> LiveReply | None:
        return self._live.get(chat)

    def chats(self) -> list[str]:
        return list(self._live)

    def start(self, question: Question) -> RunningTurn | None:
        """Returns None while the model is loading. A request that is wrong raises."""
        status = self._host.status
        if not status.model and not status.error:
            return None
        return question.ask(self._host.engine)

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
                    live.running = self.start(live.question)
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
                turn = live.turn
                live.store.save(turn)
                if turn.reply.state != "writing":
                    del self._live[chat]
