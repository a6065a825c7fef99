"""The chat service: what a user can do with chats. Prompts are built from the store, never from a page."""

import contextlib
import threading
import time
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import lru_cache, partial
from pathlib import Path
from tempfile import TemporaryDirectory
from weakref import WeakValueDictionary

from cachetools import LRUCache

from core.chats.drafts import Drafts
from core.chats.records import File, StoredChat, Turn
from core.chats.store import ChatStore, new_id
from core.conversation.exchange import Exchange, TurnOptions
from core.conversation.grounding import Grounding
from core.conversation.pending import PendingTurn
from core.conversation.replies import LOOK_SECONDS, LiveReply, Replies
from core.engine.manager import ModelManager
from core.media.formats import document_of
from core.model_store.disk import as_started
from core.projects.indexer import PARTY
from core.projects.service import Projects
from core.projects.store import Project
from core.request.errors import MediaError, MullError, RequestError, TooManyRepliesError
from core.request.events import Progress, Report
from core.request.groups import Stopping
from core.request.request import Attachment
from core.sharing.policy import Policy
from core.speech.listener import Transcripts
from core.system.logs import log
from core.system.paths import scratch
from core.tools.approval import Approval, Decision
from core.tools.servers import Servers

SAVE_SECONDS = 0.5
UNDO_SECONDS = 15
SILENT_SECONDS = 3600  # a temporary chat is erased once its page has been gone for so long
MAX_EXPIRED = 100_000  # ids that are kept, so that a user who comes back can be told that the chat expired
_cached_attachment = lru_cache(256)(Attachment)  # each keeps its file's hash, so a file is hashed only once


@dataclass
class Visit:
    """Where someone is in their chats. A new chat is not in the store until it has a question."""

    owner: str
    chat: str = field(default_factory=new_id)
    temporary: bool = False
    last: int | None = None  # the last turn that is shown; another window may have gone elsewhere in the chat
    takes_default: bool = False  # the user has just chosen the default model, in place of the chat's own
    project: str = ""  # the id of the one that the chat belongs to
    openings: int = 0  # counts the times that the user went to another chat


class ChatService:
    def __init__(self, manager: ModelManager, folder: Path, policy: Policy, servers: Servers | None = None) -> None:
        self.servers = servers or Servers()
        self._manager = manager
        self._policy = policy
        self.folder = folder
        self._scratch = TemporaryDirectory(dir=scratch())
        self._temporary = ChatStore(Path(self._scratch.name), in_memory=True)
        self._temporary_page_seen: dict[tuple[str, str], float] = {}  # by owner and chat
        self._last_used: dict[str, float] = {}  # by chat; filled only on a server that expires chats
        self._expired = LRUCache[str, bool](MAX_EXPIRED)
        self.kept = ChatStore(folder / "chats")
        self.drafts = Drafts(folder / "drafts", may_copy=policy.uploads_may_grow)
        self.replies = Replies(manager)
        self.projects = Projects(manager, policy)
        self.projects.on_indexed = self.read_ahead
        self._latest_options: dict[str, TurnOptions] = {}  # by owner, in a project
        self._chat_locks = WeakValueDictionary[str, threading.Lock]()
        self._chat_locks_guard = threading.Lock()
        self._closing = threading.Event()
        self._saver = threading.Thread(target=self._save_and_purge_until_closed, name="chats", daemon=True)
        self._saver.start()

    @property
    def stores(self) -> tuple[ChatStore, ChatStore]:
        return self.kept, self._temporary

    def close(self) -> None:
        self._closing.set()
        self.projects.close()
        self._saver.join()
        self.replies.end_all()
        self._purge(undo_seconds=0)
        for store in self.stores:
            store.close()
        self._scratch.cleanup()

    def expire(self, before: float) -> None:
        """Erases the chats and drafts that nobody has used since then."""
        for chat, used in list(self._last_used.items()):
            if used < before:
                del self._last_used[chat]
        for store in self.stores:
            self._expired.update(dict.fromkeys(store.expire(before, self._last_used), True))
        self.drafts.expire(before)

    def note_use(self, chat: str) -> None:
        if self._policy.idle_seconds:
            self._last_used[chat] = time.time()

    def store(self, visit: Visit) -> ChatStore:
        return self._temporary if visit.temporary else self.kept

    def chat(self, visit: Visit) -> StoredChat | None:
        return self.store(visit).chat(visit.owner, visit.chat)

    def chat_with_live_reply(self, owner: str, chat: str) -> StoredChat | None:
        """A kept chat, with what its reply has gained since it was last saved."""
        # The live reply is fetched first. If it ends in between, the store already has it.
        live = self.replies.of(chat)
        if not (found := self.kept.chat(owner, chat)) or not live:
            return found
        turns = tuple(live.turn if turn.id == live.turn_at_start.id else turn for turn in found.turns)
        return found.model_copy(update={"turns": turns})

    def attachments(self, visit: Visit, turn: Turn) -> list[Attachment]:
        return [self._attachment(visit, file) for file in turn.files]

    def _attachment(self, visit: Visit, file: File) -> Attachment:
        stored = _cached_attachment(self.store(visit).files.path(file.digest), file.name, **file.chosen)
        with contextlib.suppress(MediaError):  # it is lost, which whoever opens it is told
            if stored.pages and max(stored.pages) > (count := len(document_of(stored).sections)):
                # An earlier version cut it into more parts.
                return stored.but(pages=tuple(sorted({min(number, count) for number in stored.pages})))
        return stored

    def open(self, visit: Visit, chat: str = "", *, temporary: bool = False, project: str = "") -> None:
        """Moves the visit to a kept chat, or to a new one in any `project`. A temporary chat that it leaves is erased.

        If `chat` is not found, it opens a new one and then raises, to tell the user.
        """
        if visit.temporary:
            self._drop_temporary(visit.owner, visit.chat)
        found = self.kept.chat(visit.owner, chat)
        visit.chat = chat if found else new_id()
        visit.temporary = temporary and not found
        visit.last = found.leaf if found else None
        visit.project = found.project if found else getattr(self.projects.find(visit.owner, project), "id", "")
        visit.openings += 1
        visit.takes_default = False
        if chat in self._expired:
            raise RequestError("That chat expired, since it was not used for too long. This is a new one.")
        if chat and not found:
            raise RequestError(
                "There is no chat at this address; it may have been deleted, or be another's. This is a new one."
            )

    def project_of(self, visit: Visit) -> Project | None:
        """The chats of one that has been deleted go on as any others."""
        return self.projects.find(visit.owner, visit.project)

    def read_ahead(self, project: Project, options: TurnOptions | None = None) -> None:
        """Has the project's system prompt read into the cache, as a new chat with these options would have it."""
        chosen = self._latest_options[project.owner] = options or self._latest_options.get(project.owner, TurnOptions())

        def read(report: Report) -> None:
            if not (lease := self._manager.lease_now()):
                return
            with lease as engine:
                if engine.info.backend == "remote":  # the files would leave the machine, and nobody has asked yet
                    return
                pending = self._pending_turn(Visit(project.owner, "", project=project.id), chosen, [], Exchange("."))
                request = pending.made_ready(report).first_request(engine)
                with engine.stream(replace(request, stopping=Stopping(max_tokens=0), party=PARTY)) as stream:
                    while not stream.done:
                        report(Progress(""))
                        time.sleep(LOOK_SECONDS)

        self.projects.when_quiet(project.id, read)

    def delete_project(self, project: Project) -> None:
        for chat in self.kept.of_project(project.owner, project.id):
            self.replies.end(chat.id)  # or it would leave its state in the cache afterwards
        self.projects.delete(project)

    def watch_temporary(self, visit: Visit) -> None:
        """Starts or resets a temporary chat's timer.

        A closed page cannot be told from a lost connection, so the chat ends only after a long silence.
        """
        if visit.temporary:
            self._temporary_page_seen[visit.owner, visit.chat] = time.monotonic()

    def renew_temporary(self, owner: str, chat: str) -> None:
        """Resets a temporary chat's timer, if it is running, because the chat's page is still open."""
        if (owner, chat) in self._temporary_page_seen:
            self._temporary_page_seen[owner, chat] = time.monotonic()

    def _drop_temporary(self, owner: str, chat: str) -> None:
        self.replies.end(chat)
        self._temporary.set_deleted(owner, chat, deleted=True)
        self._temporary_page_seen.pop((owner, chat), None)

    def delete(self, visit: Visit, chat: str) -> None:
        if not (found := self.kept.chat(visit.owner, chat)):
            raise RequestError("That chat is gone already.")
        self.replies.end(chat)
        if found.project and (found.settings or {}).get("system"):  # which is cached with the project's own
            self._manager.forget(found.project)
        self.kept.set_deleted(visit.owner, chat, deleted=True)

    def undelete(self, visit: Visit, chats: Sequence[str]) -> None:
        back = [self.kept.set_deleted(visit.owner, chat, deleted=False) for chat in chats]
        if not all(back):
            raise RequestError("Undo came too late: the chat has been erased.")

    def has_newer_turns(self, visit: Visit) -> bool:
        """Whether another window has added to the branch that this page shows."""
        chat = self.chat(visit)
        return bool(chat and visit.last and any(turn.parent == visit.last for turn in chat.turns))

    def ask(self, visit: Visit, options: TurnOptions, text: str, attachments: Sequence[Attachment]) -> None:
        """A question that is refused changes nothing."""
        with self._lock_of(visit.chat):
            live = self.replies.of(visit.chat)
            if live and live.busy and not live.stopped:
                raise RequestError("The model is still replying: wait for it, or press Stop, and then send this.")
            self.replies.end(visit.chat)  # so that a stopped reply enters the history as it ended
            earlier = [] if visit.last is None else self._branch(visit, visit.last)
            self._add(visit, options, earlier, text, attachments)

    def ask_again(
        self, visit: Visit, options: TurnOptions, turn: int, text: str | None = None, added: Sequence[Attachment] = ()
    ) -> None:
        """Retries a turn on a new branch. `text` replaces its question, and `added` joins its files.

        The chat's running reply ends only once the new one is accepted.
        """
        with self._lock_of(visit.chat):
            *earlier, old = self._branch(visit, turn)
            files = [*self.attachments(visit, old), *added]
            if text is not None and not text.strip() and not files:
                raise RequestError("The edited message is empty: write something, or cancel.")
            question = old.question if text is None else text
            try:
                self._add(visit, options, earlier, question, files)
            except TooManyRepliesError:  # the running reply may be what takes its place
                self.replies.end(visit.chat)
                self._add(visit, options, earlier, question, files)

    def ask_another_model(self, visit: Visit, options: TurnOptions, turn: int, source: str) -> None:
        """Retries the turn with that model, with which the chat then goes on."""
        if not self._policy.own_machine:
            raise RequestError("On a shared server nobody can switch models: press Retry.")
        self.ask_again(visit, replace(options, model=as_started(source, self._manager.settings)), turn)

    def own_model(self, visit: Visit) -> tuple[str, str]:
        """The source and the name of the model that last answered in the chat. Both are empty for the default."""
        chat = None if visit.takes_default else self.chat(visit)
        name = next((turn.reply.model for turn in reversed(chat.branch) if turn.reply.model), "") if chat else ""
        source = self._manager.source_named(name) if self._manager.status.model else ""
        return source, name if source else ""

    def continue_reply(self, visit: Visit, options: TurnOptions, turn: int) -> None:
        with self._lock_of(visit.chat):
            chat = self.chat(visit)
            if chat and chat.leaf != turn:
                raise RequestError("This chat has gone on in another window. This is how it stands now.")
            self.replies.end(visit.chat)
            *earlier, last = self._branch(visit, turn)
            pending = self._pending_turn(visit, options, earlier, self._exchange(visit, last))
            running = self.replies.start(pending)
            self.replies.track(visit.chat, LiveReply(self.store(visit), last, pending, running))

    def decide(self, visit: Visit, call: str, decision: Decision) -> None:
        """Allows or denies the call for which the chat's reply waits."""
        live = self.replies.of(visit.chat) if self.chat(visit) else None
        if not (live and live.running and live.running.decide(call, decision)):
            raise RequestError("That call no longer waits for approval. This is how the reply stands now.")

    def switch_branch(self, visit: Visit, turn: int) -> None:
        """Stops the chat's reply, and shows a branch that has this turn."""
        self.replies.end(visit.chat)
        if chat := self.chat(visit):
            self.store(visit).show(chat, turn)

    def switch_branch_if_idle(self, visit: Visit, turn: int) -> None:
        """Shows a branch that has this turn, unless that would stop a reply."""
        chat = self.chat(visit)
        live = self.replies.of(visit.chat)
        if chat and not (live and live.busy) and all(shown.id != turn for shown in chat.branch):
            self.switch_branch(visit, turn)

    def draw_on(self, visit: Visit, turn: int, picture: int) -> None:
        """Has a reply's boxes drawn on another of the branch's pictures."""
        if (live := self.replies.of(visit.chat)) and live.turn_at_start.id == turn:
            self.replies.end(visit.chat)  # or its next save would overwrite `boxes_on`
        marked = self._branch(visit, turn)[-1]
        reply = marked.reply.model_copy(update={"boxes_on": max(picture, 0)})
        self.store(visit).save(marked.model_copy(update={"reply": reply}))

    def as_asked(self, visit: Visit, turn: int) -> list[Exchange]:
        """Returns the exchanges that the model saw for this turn, ending with the turn itself."""
        *earlier, last = self._branch(visit, turn)
        shown = [before for before in earlier[last.reply.left_out :] if before.reply.state != "refused"]
        return [self._exchange(visit, kept) for kept in (*shown, last)]

    def _lock_of(self, chat: str) -> threading.Lock:
        """Held while a reply starts, so that two windows cannot each start one in the same chat."""
        with self._chat_locks_guard:
            return self._chat_locks.setdefault(chat, threading.Lock())

    def _branch(self, visit: Visit, until: int) -> list[Turn]:
        if not (chat := self.chat(visit)) or not (branch := chat.branch_to(until)):
            expired = visit.chat in self._expired
            cause = "expired, since it was not used for too long" if expired else "was deleted in another window"
            raise RequestError(f"This chat {cause}. Send again to start a new one.")
        return branch

    def _add(
        self, visit: Visit, options: TurnOptions, earlier: Sequence[Turn], text: str, files: Sequence[Attachment]
    ) -> None:
        """Starts a turn and then stores it, so that a question that the engine refuses is never stored."""
        store = self.store(visit)
        target = visit  # `visit` itself changes only at the end, so a refused question leaves it as it was
        if not earlier and not self.chat(visit):
            target = replace(visit, chat=new_id())  # the old id may be that of a chat that another window deleted
        parent = earlier[-1].id if earlier else None
        running = None
        try:
            copies = [store.keep_file(file) for file in files]  # the uploads are deleted while the reply needs them
            pending = self._pending_turn(target, options, earlier, Exchange(text, copies))
            running = self.replies.start(pending)
            self.replies.end(target.chat)
            turn = store.add(target.owner, target.chat, parent, text, files, target.project)
        except BaseException:
            if running:
                running.stop()
            with contextlib.suppress(MullError):
                store.drop_unused([file.digest for file in files])
            raise
        self.replies.track(target.chat, LiveReply(store, turn, pending, running))
        visit.chat = target.chat
        visit.last = turn.id
        visit.takes_default = False

    def _exchange(self, visit: Visit, turn: Turn) -> Exchange:
        result_files = {file.digest: self._attachment(visit, file) for file in turn.reply.files}
        return Exchange(turn.question, self.attachments(visit, turn), turn.reply, result_files)

    def _pending_turn(self, visit: Visit, options: TurnOptions, earlier: Sequence[Turn], last: Exchange) -> PendingTurn:
        request = replace(options.settings, owner=visit.owner, chat=visit.chat, temporary=visit.temporary)
        history = [self._exchange(visit, turn) for turn in earlier]
        transcripts = Transcripts(
            self._manager.listener, visit.owner, options.listen, self.store(visit).files.folder_of
        )
        approval = Approval(self.servers.settings.allow_tool, visit.owner, can_ask=True)
        options = replace(options, settings=request, model=options.model or self.own_model(visit)[0])
        grounding = partial(Grounding, self.projects, project) if (project := self.project_of(visit)) else None
        return PendingTurn(options, history, last, transcripts, self.servers, approval, project=grounding)

    def _save_and_purge_until_closed(self) -> None:
        while not self._closing.wait(SAVE_SECONDS):
            try:
                for chat in self.replies.chats():
                    self.note_use(chat)
                self.replies.save_all()
                self._purge(UNDO_SECONDS)
            except Exception:  # if this thread ended, no reply would be saved again
                log.exception("Chats could not be saved")

    def _purge(self, undo_seconds: float) -> None:
        try:
            for (owner, chat), seen in list(self._temporary_page_seen.items()):
                if time.monotonic() - seen > SILENT_SECONDS:
                    self._drop_temporary(owner, chat)
                    self._expired[chat] = True
            for store in self.stores:
                grace = undo_seconds if store is self.kept else 0
                for chat in store.purge(time.time() - grace):
                    self._manager.forget(chat)
                    self.drafts.erase_of_chat(chat)
        except MullError as error:
            log.warning(error)
