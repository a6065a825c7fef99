"""The models in memory. One is loaded when it is asked for, and the least recently used makes room once it is idle."""

import math
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from core.engine.base import STOPPING, SWITCHING, Engine, Stream
from core.models.placement import release_memory
from core.request.errors import LoadError, UnavailableError
from core.request.events import Progress, Report
from core.system.in_use import Claim

if TYPE_CHECKING:
    from core.models.base import Fits, MakeRoom

WAIT_SECONDS = 0.1  # between reports, while a load waits
MAX_WAIT_SECONDS = 600  # for another model's replies, one of which may be waiting for an approval
WAITING = Progress("Waiting for the replies under way, since both models do not fit in memory")
Start = Callable[["MakeRoom"], Engine]


@dataclass(eq=False)
class Slot:
    source: str
    engine: Engine
    keep_seconds: float  # once it is idle
    leases: set["Lease"] = field(default_factory=set)
    used: float = field(default_factory=time.monotonic)
    is_leaving: bool = False

    @property
    def under_way(self) -> list[Stream]:
        """Empty for a model on another server."""
        return getattr(self.engine, "under_way", [])

    @property
    def is_idle(self) -> bool:
        return not self.leases and not self.under_way

    @property
    def seconds_left(self) -> float:
        return self.keep_seconds - (time.monotonic() - self.used if self.is_idle else 0)


class Lease:
    """A model stays in memory while anyone holds one. As a context manager, it gives the engine."""

    def __init__(self, slot: Slot, engine: Engine, changed: threading.Condition) -> None:
        self.source = slot.source
        self.engine = engine
        self.on_switch: Callable[[], object] = lambda: None  # called if the user puts another model in its place
        self._slot: Slot | None = slot
        self._changed = changed
        slot.leases.add(self)

    def release(self) -> None:
        with self._changed:
            if self._slot:
                self._slot.leases.remove(self)
                self._slot.used = time.monotonic()
                self._slot = None
                self.on_switch = lambda: None
                del self.engine
                self._changed.notify_all()

    def __enter__(self) -> Engine:
        return self.engine

    def __exit__(self, *_: object) -> None:
        self.release()


class Pool:
    def __init__(self, max_models: int, keep_seconds: float) -> None:
        self.wrap: Callable[[Engine], Engine] = lambda engine: engine  # a server adds its metrics and quotas
        self.default = ""  # the source of the one that is never unloaded for being idle
        self.closed = False
        self._max_models = max_models
        self._keep_seconds = keep_seconds
        self._slots: dict[str, Slot] = {}
        self._coming = set[str]()
        self._turns = deque[object]()  # one load at a time takes memory
        self._changed = threading.Condition()
        self._files_in_use = Claim()

    @property
    def slots(self) -> list[Slot]:
        return list(self._slots.values())

    def loaded(self, source: str) -> Engine | None:
        return slot.engine if (slot := self._slots.get(source)) else None

    def lease_now(self, source: str) -> Lease | None:
        with self._changed:
            slot = self._slots.get(source)
            return Lease(slot, self.wrap(slot.engine), self._changed) if slot and not slot.is_leaving else None

    def lease(self, source: str, start: Start, report: Report, beside: str = "") -> Lease:
        """Waits for the model, or loads it. `beside` names one that the caller holds, and so must stay."""
        found: list[Lease | None] = []

        def is_settled() -> bool:
            lease = self.lease_now(source)
            if lease or (source not in self._slots and source not in self._coming):
                self._coming.update([] if lease else [source])
                found.append(lease)
            return bool(found)

        self._wait(is_settled, report, Progress("Waiting for the model to load"), beside)
        if found[0]:
            return found[0]
        try:
            with self._loading(start, report, beside=beside) as engine, self._changed:
                slot = self._add(source, engine)
                return Lease(slot, self.wrap(engine), self._changed)
        finally:
            with self._changed:
                self._coming.remove(source)
                self._changed.notify_all()

    def switch(self, source: str, start: Start, report: Report, on_change: Callable[[Engine | None], None]) -> None:
        """Makes it the default. The old one answers until then, if both fit, and its replies are then stopped."""
        old = self.default
        with ExitStack() as loading:
            if not (lease := self.lease_now(source) if source != old else None):
                engine = loading.enter_context(self._loading(start, report, put_away=lambda: on_change(None)))
            with self._changed:
                leaving = [self._slots.pop(own, None) for own in ({old} if lease else {old, source})]
                self.default = source
                if lease:
                    self._slots[source].keep_seconds = math.inf
                    engine = self._slots[source].engine
                    lease.release()
                else:
                    self._add(source, engine)
            on_change(engine)
            while leaving:
                self._close(leaving.pop(), SWITCHING)
                release_memory()

    def keep(self, source: str, seconds: float) -> None:
        """For so long after it is next idle."""
        with self._changed:
            if source != self.default and (slot := self._slots.get(source)):
                slot.keep_seconds = seconds

    def unload(self, source: str) -> None:
        """If it is idle, and not the default."""
        with self._changed:
            slot = self._slots.get(source)
            if not slot or source == self.default or not slot.is_idle or slot.is_leaving:
                return
            slot.is_leaving = True
        self._close(slot, SWITCHING)
        del slot
        release_memory()

    def close(self) -> None:
        with self._changed:
            self.closed = True
            self._changed.notify_all()
        for slot in self.slots:
            self._close(slot, STOPPING)

    def _add(self, source: str, engine: Engine) -> Slot:
        slot = self._slots[source] = Slot(source, engine, math.inf if source == self.default else self._keep_seconds)
        self._account()
        if source != self.default:
            threading.Thread(target=self._unload_when_idle, args=([slot],), name="idle", daemon=True).start()
        return slot

    def _account(self) -> None:
        """The prompt caches together take what the latest plan left for one."""
        engines = [slot.engine for slot in self.slots]
        self._files_in_use.set(path for engine in engines for path, _, _ in engine.info.files)
        stores = [engine.store for engine in engines if hasattr(engine, "store")]
        for store in stores:
            store.budget = min(own.planned for own in stores) // len(stores)

    def _unload_when_idle(self, held: list[Slot]) -> None:
        """The slot comes in a list, so that this thread can let go of it."""
        with self._changed:
            while not held[0].is_leaving and not (held[0].is_idle and held[0].seconds_left <= 0):
                self._changed.wait(min(max(held[0].seconds_left, WAIT_SECONDS), 60))
            if held[0].is_leaving:
                return held.clear()
            held[0].is_leaving = True
        self._close(held.pop(), SWITCHING)
        return release_memory()

    @contextmanager
    def _loading(
        self, start: Start, report: Report, *, beside: str = "", put_away: Callable[[], None] | None = None
    ) -> Iterator[Engine]:
        """The turn is taken only after any download. With `put_away`, the default model is the first to go."""
        turn = object()

        def make_room(fits: "Fits") -> None:
            self._turns.append(turn)
            self._wait(lambda: self._turns[0] is turn, report, Progress("Waiting for another model to load"), beside)
            while self._free_some(fits, report, beside, put_away):
                release_memory()

        try:
            engine = start(make_room)
            try:
                report(Progress("Starting"))  # which raises if the model is no longer wanted
                if self.closed:
                    raise UnavailableError(STOPPING)
            except BaseException:
                engine.close(STOPPING)
                raise
            yield engine
        finally:
            with self._changed:
                if turn in self._turns:
                    self._turns.remove(turn)
                self._changed.notify_all()

    def _free_some(self, fits: "Fits", report: Report, beside: str, put_away: Callable[[], None] | None) -> bool:
        """Unloads one model, if that is needed."""
        with self._changed:
            local = [slot for slot in self.slots if slot.engine.info.backend != "remote"]
            outgoing = self._slots.get(self.default) if put_away else None
            has_memory = fits(sum(slot.engine.info.reserved_bytes for slot in local if slot is not outgoing))
            if not local or (has_memory and len(local) - (outgoing in local) < self._max_models):
                return False
            others = [slot for slot in local if slot.source != beside and not slot.is_leaving]
            if not others and not any(slot.is_leaving for slot in local):
                raise LoadError("The two models do not fit in memory together: choose a smaller one.")
            slot = min(others, key=lambda own: (not own.is_idle, own.used), default=None)
            slot = outgoing if outgoing in others and not has_memory else slot
            if not slot:
                return self._changed.wait(WAIT_SECONDS) or True
            slot.is_leaving = slot is not outgoing
        try:
            self._wait(lambda: not slot.under_way if slot is outgoing else slot.is_idle, report, WAITING, beside)
        except BaseException:
            slot.is_leaving = False
            raise
        if put_away and slot is outgoing:
            put_away()
        self._close(slot, SWITCHING)
        return True

    def _close(self, slot: Slot | None, reason: str) -> None:
        if not slot:
            return
        slot.is_leaving = True
        for lease in list(slot.leases) if reason == SWITCHING else ():
            lease.on_switch()
        slot.engine.close(reason)
        with self._changed:
            if self._slots.get(slot.source) is slot:
                del self._slots[slot.source]
            self._account()
            self._changed.notify_all()

    def _wait(self, is_met: Callable[[], bool], report: Report, progress: Progress, beside: str) -> None:
        deadline = time.monotonic() + MAX_WAIT_SECONDS
        while True:
            with self._changed:
                if self.closed:
                    raise UnavailableError(STOPPING)
                if self._changed.wait_for(is_met, WAIT_SECONDS):
                    return
                is_in_the_way = beside in self._slots and self._slots[beside].is_leaving  # of a load that waits for us
            if is_in_the_way or (progress is WAITING and time.monotonic() > deadline):
                raise UnavailableError("Memory is taken by another model's replies: send this again in a moment.")
            report(progress)
