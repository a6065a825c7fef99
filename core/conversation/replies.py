"""Replies belong to the server. They go on whether or not a page shows them, and are saved as they grow."""

import contextvars
import threading
import time
from contextlib import ExitStack
from dataclasses import dataclass, replace
from functools import partial

from core.chats.records import SavedReply, Turn
from core.chats.store import ChatStore
from core.conversation.loop import Asking, ToolLoop
from core.conversation.pending import PendingTurn
from core.conversation.sight import BorrowedEyes
from core.engine.base import STOPPING, SWITCHING, Stream
from core.engine.manager import ModelManager
from core.engine.pool import Lease
from core.request.errors import MullError
from core.request.events import Progress, Report, silent
from core.system.logs import log

WAITING_FOR_MODEL = Progress("Waiting for the model to load")
LOOK_SECONDS = 0.1


class _Stopped(BaseException):
    """Ends the wait of a reply that the user has stopped."""


@dataclass
class LiveReply:
    store: ChatStore
    turn_at_start: Turn  # its reply is empty, unless it is being continued
    pending: PendingTurn
    running: ToolLoop | None  # None while it waits to start
    error: str = ""  # why it could not start
    stopped: bool = False
    saved: SavedReply | None = None
    save_error: str = ""
    waiting_for: Progress = WAITING_FOR_MODEL

    @property
    def stream(self) -> Stream | None:
        return self.running.stream if self.running else None

    @property
    def busy(self) -> bool:
        if self.running:
            return not self.running.done
        return not self.error and not self.stopped

    @property
    def thinking(self) -> bool:
        return self.stream is not None and self.stream.thinking

    @property
    def asking(self) -> Asking | None:
        return self.running.asking if self.running else None

    def stop(self, interruption: str = "") -> None:
        self.stopped = True
        if self.running:
            self.running.stop(interruption)

    def wait(self) -> None:
        if self.running:
            self.running.wait()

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

    def __init__(self, manager: ModelManager) -> None:
        self._manager = manager
        self._live = dict[str, LiveReply]()
        self._lock = threading.Lock()

    def of(self, chat: str) -> LiveReply | None:
        return self._live.get(chat)

    def chats(self) -> list[str]:
        return list(self._live)

    def start(self, pending: PendingTurn) -> ToolLoop | None:
        """Returns None if it must wait: for the model, a transcript, a summary or a server. A wrong request raises."""
        ready = pending.if_ready()
        if self._awaits_model() or ready is None or not (lease := self._manager.lease_now(ready.options.model)):
            return None
        return self._start_with(lease, ready, None)

    def _awaits_model(self) -> bool:
        status = self._manager.status
        return not status.model and not status.error

    def _start_with(self, lease: Lease, pending: PendingTurn, report: Report | None) -> ToolLoop | None:
        """The reply holds its model until it ends. Without a `report`, one that is slow to start does not."""
        with ExitStack() as held:
            engine = held.enter_context(lease)
            pending = replace(pending, eyes=BorrowedEyes(self._manager.eyes, pending.options.settings, lease.source))
            if not report and pending.is_slow_to_start(engine):
                return None
            loop = pending.start(engine, report or silent)
            loop.on_end, lease.on_switch = lease.release, partial(loop.stop, SWITCHING)
            held.pop_all()
            return loop

    def track(self, chat: str, live: LiveReply) -> None:
        """A reply that has not started does so as soon as it can."""
        with self._lock:
            self._live[chat] = live
        if live.running:
            self._begin(live.running, chat, live)
        else:
            run = contextvars.copy_context().run  # ZeroGPU knows its visitor by a context variable
            threading.Thread(target=run, args=(self._start_when_ready, chat, live), name="reply", daemon=True).start()

    def _begin(self, loop: ToolLoop, chat: str, live: LiveReply) -> None:
        loop.begin(save=partial(self._save, chat, live), keep=live.store.keep_file)

    def end(self, chat: str) -> None:
        """Stop the chat's reply, and save it as it ended."""
        if live := self.of(chat):
            live.stop()
            live.wait()
            self._save(chat, live)

    def end_all(self) -> None:
        """Cuts every reply off because Mull is shutting down, and saves it with a note that says so."""
        for chat, live in list(self._live.items()):
            live.stop(STOPPING)
            live.wait()
            self._try_to_save(chat, live)

    def save_all(self) -> None:
        for chat, live in list(self._live.items()):
            self._try_to_save(chat, live)

    def _try_to_save(self, chat: str, live: LiveReply) -> None:
        """A reply that cannot be saved stays for the next try, and does not hold up the others."""
        try:
            self._save(chat, live)
            live.save_error = ""
        except Exception as error:
            problem = error if isinstance(error, MullError) else f"Saving failed ({type(error).__name__})."
            if not live.save_error:
                log.warning(error)
            live.save_error = f"{problem} Mull keeps this reply, and saves it as soon as it can."

    def _start_when_ready(self, chat: str, live: LiveReply) -> None:
        def report(progress: Progress) -> None:
            if live.stopped:
                raise _Stopped
            live.waiting_for = progress

        try:
            pending = live.pending.made_ready(report)
            while self._awaits_model():
                report(WAITING_FOR_MODEL)
                time.sleep(LOOK_SECONDS)
            report(Progress("Starting"))
            live.running = self._start_with(self._manager.lease(pending.options.model, report), pending, report)
        except _Stopped:
            return
        except MullError as error:
            live.error = str(error)
        except Exception as error:
            log.exception("A reply could not start")
            live.error = f"The reply could not start ({type(error).__name__}): try again, or see the server's log."
        if live.running:
            if live.stopped:  # Stop was pressed while it was starting
                live.running.stop()
            self._begin(live.running, chat, live)

    def _save(self, chat: str, live: LiveReply) -> None:
        """Saves the reply, and stops tracking it if it has ended."""
        with self._lock:
            if self._live.get(chat) is not live:  # another thread has already saved its end
                return
            turn = live.turn
            if turn.reply != live.saved:  # one that waits for approval may stay as it is for hours
                live.store.save(turn)
                live.saved = turn.reply
            if turn.reply.state != "writing":
                del self._live[chat]
