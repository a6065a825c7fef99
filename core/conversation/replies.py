"""Replies belong to the server. They go on whether or not a page shows them, and are saved as they grow."""

import contextlib
import threading
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from core.chats.records import SavedReply, Turn
from core.chats.store import ChatStore
from core.conversation.exchange import Exchange
from core.conversation.history import exists, fit_history
from core.conversation.options import TurnOptions
from core.conversation.turn import RunningTurn, start_turn
from core.engine.base import STOPPING, Engine
from core.engine.host import Host
from core.engine.stream import Stream
from core.request.attachment import Attachment
from core.request.errors import MullError
from core.request.progress import Progress, Report
from core.speech.transcripts import Transcripts
from core.system.logs import log

WAITING_FOR_MODEL = Progress("Waiting for the model to load")
LOOK_SECONDS = 0.1


@dataclass(frozen=True)
class PendingTurn:
    """All that a chat's next reply is made from. It may have to wait for a model, or for a transcript."""

    options: TurnOptions
    earlier: Sequence[Exchange]
    last: Exchange
    transcripts: Transcripts

    def with_known_speech(self) -> "PendingTurn":
        return self._with_speech(self.transcripts.known)

    def with_all_speech(self, report: Report) -> "PendingTurn":
        return self._with_speech(lambda files: self.transcripts.heard(files, report))

    @property
    def lacks_speech(self) -> bool:
        shown = [exchange for exchange in self.earlier if _may_be_shown(exchange)]
        return any(self.transcripts.lacks_speech(file) for exchange in (*shown, self.last) for file in exchange.files)

    def _with_speech(self, add_speech: Callable[[Sequence[Attachment]], Sequence[Attachment]]) -> "PendingTurn":
        earlier = [
            replace(exchange, files=add_speech(exchange.files)) if _may_be_shown(exchange) else exchange
            for exchange in self.earlier
        ]
        return replace(self, earlier=earlier, last=replace(self.last, files=add_speech(self.last.files)))

    def start(self, engine: Engine) -> RunningTurn:
        history = fit_history(engine, self.options, self.earlier, self.last)
        # A continued reply keeps its text, its token count and its chosen picture. Its old ending is dropped.
        beginning = SavedReply(
            parts=self.last.reply.parts,
            tokens=self.last.reply.tokens,
            boxes_on=self.last.reply.boxes_on,
            left_out=history.left_out,
            seen_at=history.seen_at,
            notes=history.notes,
        )
        return start_turn(engine, self.options, history.messages, replace(self.last, reply=beginning))


def _may_be_shown(exchange: Exchange) -> bool:
    return exchange.reply.state != "refused" and all(map(exists, exchange.files))


class _Stopped(BaseException):
    """Ends the wait of a reply that the user has stopped."""


@dataclass
class LiveReply:
    store: ChatStore
    turn_at_start: Turn  # its reply is empty, unless it is being continued
    pending: PendingTurn
    running: RunningTurn | None  # None while it waits to start
    error: str = ""  # why it could not start
    stopped: bool = False
    save_error: str = ""
    waiting_for: Progress = WAITING_FOR_MODEL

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
        return self.turn_at_start.model_copy(update={"reply": reply})

    def _unstarted_reply(self) -> SavedReply:
        reply = self.turn_at_start.reply
        state = "writing"
        if self.error:
            # Refused turns are left out of later prompts, so one that already has text is marked as failed.
            state = "failed" if reply.parts else "refused"
        elif self.stopped:
            state = "cancelled"
        return reply.model_copy(update={"state": state, "error": self.error, "notes": ()})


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

    def start(self, pending: PendingTurn) -> RunningTurn | None:
        """Returns None if the model is loading, or a sound must first be listened to. A wrong request raises."""
        pending = pending.with_known_speech()
        if self._awaits_model or pending.lacks_speech:
            return None
        return pending.start(self._host.engine)

    @property
    def _awaits_model(self) -> bool:
        status = self._host.status
        return not status.model and not status.error

    def track(self, chat: str, live: LiveReply) -> None:
        """A reply that has not started does so as soon as it can."""
        with self._lock:
            self._live[chat] = live
        if not live.running:
            threading.Thread(target=self._start_when_ready, args=(live,), name="reply", daemon=True).start()

    def end(self, chat: str) -> None:
        """Stop the chat's reply, and save it as it ended."""
        if live := self.of(chat):
            live.stop()
            if live.stream:
                live.stream.wait()
            self._save(chat, live)

    def end_all(self) -> None:
        """Cuts every reply off because Mull is shutting down, and saves it with a note that says so."""
        for chat, live in list(self._live.items()):
            if live.stream:
                live.stream.interrupt(STOPPING)
                live.stream.wait()
            else:
                live.stop()
            with contextlib.suppress(MullError):
                self._save(chat, live)

    def save_all(self) -> None:
        """One that cannot be saved stays, for the next try."""
        for chat, live in list(self._live.items()):
            try:
                self._save(chat, live)
                live.save_error = ""
            except MullError as error:
                if not live.save_error:
                    log.warning(error)
                live.save_error = f"{error} Mull keeps this reply, and saves it as soon as it can."

    def _start_when_ready(self, live: LiveReply) -> None:
        def report(progress: Progress) -> None:
            if live.stopped:
                raise _Stopped
            live.waiting_for = progress

        try:
            pending = live.pending.with_all_speech(report)
            while self._awaits_model:
                report(WAITING_FOR_MODEL)
                time.sleep(LOOK_SECONDS)
            report(Progress("Starting"))
            live.running = pending.start(self._host.engine)
        except _Stopped:
            return
        except MullError as error:
            live.error = str(error)
        except Exception as error:
            log.exception("A reply could not start")
            live.error = f"The reply could not start ({type(error).__name__}): try again, or see the server's log."
        if live.running and live.stopped:  # Stop was pressed while it was starting
            live.running.stop()

    def _save(self, chat: str, live: LiveReply) -> None:
        """Saves the reply, and stops tracking it if it has ended."""
        with self._lock:
            if self._live.get(chat) is not live:  # another thread has already saved its end
                return
            turn = live.turn
            live.store.save(turn)
            if turn.reply.state != "writing":
                del self._live[chat]
