"""What a visitor can do with chats. Prompts are built from the store, never from what a page displays."""

import contextlib
import threading
import time
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, lru_cache, partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from cachetools import LRUCache
from gradio.context import LocalContext

from core.attachment import Attachment
from core.chats.drafts import Drafts
from core.chats.records import Chat, Turn
from core.chats.store import ChatStore, new_id
from core.engine.host import Host
from core.errors import MullError, RequestError
from core.logs import log
from core.paths import scratch
from core.trials.workshop import workshop_of
from ui.chat.asking import Exchange, Settings, asked
from ui.chat.replies import Ask, LiveReply, Replies

SAVE_SECONDS, UNDO_SECONDS, SILENT_SECONDS = 0.5, 15, 3600
MOST_EXPIRED = 100_000  # chats of which it is remembered why they are gone
CASES = "From chats"
_attachment = lru_cache(256)(Attachment)  # which remembers its file's hash


@dataclass
class Visit:
    """One open page. Its chat is not in the store until it has a question."""

    chat: str = field(default_factory=new_id)
    temporary: bool = False
    last: int | None = None  # the last turn that the page shows; another page may have gone elsewhere in the chat
    view: int = 0  # counts what the page has been given to show, so that whoever follows an older view can leave
    search: str = ""
    most: int = 50  # chats in the list
    openings: int = 0  # counts the times that the user went to another chat
    outcomes: dict[str, str] = field(default_factory=dict)  # of the latest actions, by ticket: a problem, or ""
    sent: dict[str, Any] | None = None  # the latest message that was taken, which the page takes out of its box
    system_prompt: str | None = None  # as the page last loaded or saved it
    replaced_prompt: tuple[str, str] | None = None  # the name and the text that Undo would bring back

    @cached_property
    def owner(self) -> str:
        """Of the event at hand. The gate lets no other owner's events reach this visit."""
        request = LocalContext.request.get(None)
        assert request
        return request.state.owner


class Desk:
    def __init__(self, host: Host, folder: Path, *, public: bool) -> None:
        self._host, self._folder, self.public, self.replies = host, folder, public, Replies(host)
        self._scratch, self._closing = TemporaryDirectory(dir=scratch()), threading.Event()
        self._temporary = ChatStore(Path(self._scratch.name), in_memory=True)
        self._heard: dict[tuple[str, str], float] = {}  # when each temporary chat's page last called
        self._used: dict[str, float] = {}  # on a public server, when each chat was last used
        self._expired = LRUCache[str, bool](MOST_EXPIRED)
        self.kept = ChatStore(folder / "chats")
        self.drafts = Drafts(folder / "drafts", may_copy=not public)
        self._keeper = threading.Thread(target=self._keep_up, name="chats", daemon=True)
        self._keeper.start()

    @property
    def stores(self) -> tuple[ChatStore, ChatStore]:
        return self.kept, self._temporary

    def close(self) -> None:
        self._closing.set()
        self._keeper.join()
        self.replies.end_all()
        self._purge(undo_seconds=0)
        for store in self.stores:
            store.close()
        self._scratch.cleanup()

    def expire(self, before: float) -> None:
        """Erases the chats and drafts that nobody has used since then."""
        for chat, used in list(self._used.items()):
            if used < before:
                del self._used[chat]
        for store in self.stores:
            self._expired.update(dict.fromkeys(store.expire(before, self._used), True))
        self.drafts.expire(before)

    def note_use(self, chat: str) -> None:
        if self.public:
            self._used[chat] = time.time()

    def store(self, visit: Visit) -> ChatStore:
        return self._temporary if visit.temporary else self.kept

    def chat(self, visit: Visit) -> Chat | None:
        return self.store(visit).chat(visit.owner, visit.chat)

    def latest(self, owner: str, chat: str) -> Chat | None:
        """A kept chat, with what its reply has gained since it was last saved."""
        live = self.replies.of(chat)  # before the store is read: an ended reply is saved, and then let go
        if not (found := self.kept.chat(owner, chat)) or not live:
            return found
        turns = tuple(live.turn if turn.id == live.before.id else turn for turn in found.turns)
        return found.model_copy(update={"turns": turns})

    def attachments(self, visit: Visit, turn: Turn) -> list[Attachment]:
        return [_attachment(self.store(visit).files.path(own.digest), own.name, own.span) for own in turn.files]

    def open(self, visit: Visit, chat: str = "", *, temporary: bool = False) -> None:
        """A kept chat, or else a new one."""
        if visit.temporary:
            self._drop_temporary(visit.owner, visit.chat)
        found = self.kept.chat(visit.owner, chat)
        visit.chat, visit.temporary = chat if found else new_id(), temporary and not found
        visit.last = found.leaf if found else None
        visit.openings += 1
        if chat in self._expired:
            raise RequestError("That chat expired, since it was not used for too long. This is a new one.")
        if chat and not found:
            raise RequestError(
                "There is no chat at this address; it may have been deleted, or be another's. This is a new one."
            )

    def hear_from(self, visit: Visit) -> None:
        """Gradio cannot tell a closed page from a lost connection, so one with a temporary chat keeps calling."""
        if visit.temporary:
            self._heard[visit.owner, visit.chat] = time.monotonic()

    def _drop_temporary(self, owner: str, chat: str) -> None:
        self.replies.end(chat)
        self._temporary.set_deleted(owner, chat, deleted=True)
        self._heard.pop((owner, chat), None)

    def delete(self, visit: Visit, chat: str) -> None:
        if not self.kept.chat(visit.owner, chat):
            raise RequestError("That chat is gone already.")
        self.replies.end(chat)
        self.kept.set_deleted(visit.owner, chat, deleted=True)

    def undelete(self, visit: Visit, chats: Sequence[str]) -> None:
        back = [self.kept.set_deleted(visit.owner, chat, deleted=False) for chat in chats]
        if not all(back):
            raise RequestError("Undo came too late: the chat has been erased.")

    def has_gone_on(self, visit: Visit) -> bool:
        """Whether another window has added to the branch that this page shows."""
        chat = self.chat(visit)
        return bool(chat and visit.last and any(turn.parent == visit.last for turn in chat.turns))

    def ask(self, visit: Visit, settings: Settings, text: str, attachments: Sequence[Attachment]) -> None:
        """A question that is refused changes nothing."""
        if (live := self.replies.of(visit.chat)) and live.busy and not live.stopped:
            raise RequestError("The model is still replying: wait for it, or press Stop, and then send this.")
        self._add(visit, settings, [] if visit.last is None else self._branch(visit, visit.last), text, attachments)

    def ask_again(
        self, visit: Visit, settings: Settings, turn: int, text: str | None = None, added: Sequence[Attachment] = ()
    ) -> None:
        """Make a branch beside a turn: with another text and more files for its question, or the same."""
        *earlier, old = self._branch(visit, turn, ending=False)
        files = [*self.attachments(visit, old), *added]
        if text is not None and not text.strip() and not files:
            raise RequestError("The edited message is empty: write something, or cancel.")
        self._add(visit, settings, earlier, old.question if text is None else text, files)

    def carry_on(self, visit: Visit, settings: Settings, turn: int) -> None:
        if (chat := self.chat(visit)) and chat.leaf != turn:
            raise RequestError("This chat has gone on in another window. This is how it stands now.")
        *earlier, last = self._branch(visit, turn)
        ask = self._ask(visit, settings, earlier, last)
        self.replies.keep(visit.chat, LiveReply(self.store(visit), last, ask, self.replies.started(ask)))

    def show(self, visit: Visit, turn: int) -> None:
        self.replies.end(visit.chat)
        if chat := self.chat(visit):
            self.store(visit).show(chat, turn)

    def reveal(self, visit: Visit, turn: int) -> None:
        """Shows a branch that has this turn, unless that would stop a reply."""
        chat, live = self.chat(visit), self.replies.of(visit.chat)
        if chat and not (live and live.busy) and all(shown.id != turn for shown in chat.branch):
            self.show(visit, turn)

    def draw_on(self, visit: Visit, turn: int, picture: int) -> None:
        """Has a reply's boxes drawn on another of the branch's pictures."""
        if (live := self.replies.of(visit.chat)) and live.before.id == turn:
            self.replies.end(visit.chat)
        marked = self._branch(visit, turn, ending=False)[-1]
        reply = marked.reply.model_copy(update={"boxes_on": max(picture, 0)})
        self.store(visit).save(marked.model_copy(update={"reply": reply}))

    def save_case(self, visit: Visit, turn: int, expected: str) -> None:
        """The case keeps the earlier turns that the model was shown with this question."""
        *earlier, last = self._branch(visit, turn, ending=False)
        shown = [before for before in earlier[last.reply.left_out :] if before.reply.state != "refused"]
        turns = [(before.question, self.attachments(visit, before), before.reply.answer) for before in shown]
        try:
            workshop = workshop_of(visit.owner, self._folder)
            workshop.add_case(CASES, [*turns, (last.question, self.attachments(visit, last), expected)])
        except (ValueError, OSError) as error:
            raise RequestError(f"{error}.") from error

    def _branch(self, visit: Visit, until: int, *, ending: bool = True) -> list[Turn]:
        """A reply that still runs is ended first, so that it enters the history as it ended."""
        if ending:
            self.replies.end(visit.chat)
        if not (chat := self.chat(visit)) or not (branch := chat.branch_to(until)):
            expired = visit.chat in self._expired
            cause = "expired, since it was not used for too long" if expired else "was deleted in another window"
            raise RequestError(f"This chat {cause}. Send again to start a new one.")
        return branch

    def _add(
        self, visit: Visit, settings: Settings, earlier: Sequence[Turn], text: str, files: Sequence[Attachment]
    ) -> None:
        self.replies.end(visit.chat)
        store = self.store(visit)
        if not earlier and not self.chat(visit):
            visit.chat = new_id()  # the one before may have been deleted in another window
        with contextlib.ExitStack() as unsaved:
            history = self._exchanges(visit, earlier)
            if started := self.replies.started(_asking(visit, settings, history, Exchange(text, files))):
                unsaved.enter_context(started.stream)
            turn = store.add(visit.owner, visit.chat, earlier[-1].id if earlier else None, text, files)
            unsaved.pop_all()
        self.replies.keep(visit.chat, LiveReply(store, turn, self._ask(visit, settings, earlier, turn), started))

    def _exchanges(self, visit: Visit, turns: Sequence[Turn]) -> list[Exchange]:
        return [Exchange(turn.question, self.attachments(visit, turn), turn.reply) for turn in turns]

    def _ask(self, visit: Visit, settings: Settings, earlier: Sequence[Turn], last: Turn) -> Ask:
        return _asking(visit, settings, self._exchanges(visit, earlier), self._exchanges(visit, [last])[0])

    def _keep_up(self) -> None:
        while not self._closing.wait(SAVE_SECONDS):
            for chat in self.replies.chats():
                self.note_use(chat)
            self.replies.tend()
            self._purge(UNDO_SECONDS)

    def _purge(self, undo_seconds: float) -> None:
        try:
            for (owner, chat), heard in list(self._heard.items()):
                if time.monotonic() - heard > SILENT_SECONDS:
                    self._drop_temporary(owner, chat)
                    self._expired[chat] = True
            for store in self.stores:
                for chat in store.purge(time.time() - undo_seconds * (store is not self._temporary)):
                    self._host.forget(chat)
                    self.drafts.erase_of_chat(chat)
        except MullError as error:
            log.warning(error)


def _asking(visit: Visit, settings: Settings, history: Sequence[Exchange], last: Exchange) -> Ask:
    whose: dict[str, Any] = {"owner": visit.owner, "chat": visit.chat, "temporary": visit.temporary}
    return partial(asked, lambda model, messages: replace(settings(model, messages), **whose), history, last)
