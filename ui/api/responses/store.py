"""The responses that `previous_response_id` can name. They are kept in memory only, and for each owner apart."""

import threading
from collections import Counter, defaultdict
from collections.abc import Mapping
from dataclasses import dataclass
from time import monotonic

from core.request.errors import SettingError
from core.request.request import Attachment, Message
from ui.api.wire import Json, encoded

MAX_BYTES = 512_000_000
MAX_BYTES_PER_OWNER = 128_000_000
MIN_BYTES = 100_000  # that a response counts as, which also bounds their number
KEPT_SECONDS = 24 * 3600


class NotStoredError(SettingError):
    pass


@dataclass(frozen=True)
class StoredResponse:
    response: Json
    messages: list[Message]  # the whole conversation, with this response
    sizes: Mapping[object, int]  # of the things that it holds on to. The responses of a chain share most of theirs.
    expires: float


class _Tally:
    """Counts bytes. What several responses hold counts once."""

    def __init__(self) -> None:
        self.nbytes = 0
        self._holders = Counter[object]()

    def add(self, stored: StoredResponse) -> None:
        self.nbytes += sum(size for key, size in stored.sizes.items() if key not in self._holders)
        self._holders.update(stored.sizes.keys())

    def remove(self, stored: StoredResponse) -> None:
        self._holders.subtract(stored.sizes.keys())
        for key, size in stored.sizes.items():
            if not self._holders[key]:
                del self._holders[key]
                self.nbytes -= size


class ResponseStore:
    def __init__(self, seconds: float | None = None) -> None:
        self._seconds = seconds or KEPT_SECONDS
        self._stored: dict[tuple[str, str], StoredResponse] = {}  # by owner and id, oldest first
        self._tallies = defaultdict[str, _Tally](_Tally)  # by owner
        self._lock = threading.RLock()

    def of(self, owner: str) -> "OwnResponses":
        return OwnResponses(self, owner)

    def keep(self, owner: str, response: Json, messages: list[Message]) -> bool:
        """The owner's oldest make room. Returns False for one that is too large even so."""
        sizes: dict[object, int] = {response["id"]: max(len(encoded(response)), MIN_BYTES)}
        for message in messages:
            sizes |= _sizes_of(message)
        if sum(sizes.values()) > MAX_BYTES_PER_OWNER:
            return False
        with self._lock:
            self._expire()
            stored = self._stored[owner, response["id"]] = StoredResponse(
                response, messages, sizes, monotonic() + self._seconds
            )
            self._tallies[owner].add(stored)
            while self._tallies[owner].nbytes > MAX_BYTES_PER_OWNER:
                self.remove(*next(key for key in self._stored if key[0] == owner))
            while sum(tally.nbytes for tally in self._tallies.values()) > MAX_BYTES:
                self.remove(*next(iter(self._stored)))
        return True

    def all_of(self, owner: str) -> dict[str, StoredResponse]:
        with self._lock:
            self._expire()
            return {name: stored for (whose, name), stored in self._stored.items() if whose == owner}

    def remove(self, owner: str, response_id: str) -> None:
        with self._lock:
            if stored := self._stored.pop((owner, response_id), None):
                self._tallies[owner].remove(stored)
                if not self._tallies[owner].nbytes:
                    del self._tallies[owner]

    def _expire(self) -> None:
        for key in [key for key, stored in self._stored.items() if stored.expires < monotonic()]:
            self.remove(*key)


@dataclass(frozen=True)
class OwnResponses:
    """One owner's part of the store."""

    _store: ResponseStore
    _owner: str

    def keep(self, response: Json, messages: list[Message]) -> bool:
        return self._store.keep(self._owner, response, messages)

    def response(self, response_id: str) -> StoredResponse:
        if stored := self._store.all_of(self._owner).get(response_id):
            return stored
        problem = f"there is no response {response_id[:80]!r}. It has expired, or was not stored: send the whole input."
        raise NotStoredError("previous_response_id", problem)

    def delete(self, response_id: str) -> None:
        self.response(response_id)
        self._store.remove(self._owner, response_id)

    def item(self, item_id: str) -> Json:
        for stored in self._store.all_of(self._owner).values():
            for item in stored.response["output"]:
                if item["id"] == item_id:
                    return dict(item)
        raise NotStoredError("input", f"there is no item {item_id[:80]!r}: send the item itself.")


def _sizes_of(message: Message) -> dict[object, int]:
    """By the address of each thing in memory, which no other can have while a response holds it."""
    media = (part.source for part in message.parts if isinstance(part, Attachment))
    calls = sum(len(encoded(call.arguments)) for call in message.tool_calls)
    words = len(message.text) + len(message.reasoning or "") + calls
    return {id(message): words, **{id(source): len(source) for source in media if isinstance(source, bytes)}}
