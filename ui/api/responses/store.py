"""The responses that `previous_response_id` can name. They are kept in memory only, and for each owner apart."""

import threading
from dataclasses import dataclass

from cachetools import TTLCache

from core.request.attachment import Attachment
from core.request.errors import SettingError
from core.request.messages import Message
from ui.api.wire import Json, encoded

MOST_BYTES = 512_000_000
MOST_OF_AN_OWNER = 128_000_000
LEAST_BYTES = 100_000  # that a response counts as, which also bounds their number
KEPT_SECONDS = 24 * 3600


class NotStoredError(SettingError):
    pass


@dataclass(frozen=True)
class Stored:
    response: Json
    messages: list[Message]  # the whole conversation, with this response
    nbytes: int


class ResponseStore:
    def __init__(self, seconds: float | None = None) -> None:
        self._stored: TTLCache[tuple[str, str], Stored] = TTLCache(MOST_BYTES, seconds or KEPT_SECONDS, getsizeof=_size)
        self._lock = threading.Lock()

    def of(self, owner: str) -> "Shelf":
        return Shelf(self._stored, self._lock, owner)


def _size(stored: Stored) -> int:
    return stored.nbytes


@dataclass(frozen=True)
class Shelf:
    """One owner's part of the store."""

    _stored: TTLCache[tuple[str, str], Stored]
    _lock: threading.Lock
    _owner: str

    def keep(self, response: Json, messages: list[Message]) -> bool:
        """The owner's oldest make room. Returns False for one that is too large even so."""
        nbytes = max(len(encoded(response)) + sum(map(_bytes_of, messages)), LEAST_BYTES)
        if nbytes > MOST_OF_AN_OWNER:
            return False
        with self._lock:
            own = self._own()
            while nbytes + sum(stored.nbytes for stored in own) > MOST_OF_AN_OWNER:
                self._stored.pop((self._owner, own.pop(0).response["id"]), None)
            self._stored[self._owner, response["id"]] = Stored(response, messages, nbytes)
        return True

    def response(self, response_id: str) -> Stored:
        with self._lock:
            if stored := self._stored.get((self._owner, response_id)):
                return stored
        problem = f"there is no response {response_id[:80]!r}. It has expired, or was not stored: send the whole input."
        raise NotStoredError("previous_response_id", problem)

    def delete(self, response_id: str) -> None:
        self.response(response_id)
        with self._lock:
            self._stored.pop((self._owner, response_id), None)

    def item(self, item_id: str) -> Json:
        with self._lock:
            items = [item for stored in self._own() for item in stored.response["output"] if item["id"] == item_id]
        if not items:
            raise NotStoredError("input", f"there is no item {item_id[:80]!r}: send the item itself.")
        return items[0]

    def _own(self) -> list[Stored]:
        return [stored for (owner, _), stored in self._stored.items() if owner == self._owner]


def _bytes_of(message: Message) -> int:
    files = {part.digest: part.source for part in message.parts if isinstance(part, Attachment)}
    media = sum(len(source) for source in files.values() if isinstance(source, bytes))
    calls = sum(len(encoded(call.arguments)) for call in message.tool_calls)
    return len(message.text) + len(message.reasoning or "") + calls + media
