"""Named sets of tensors under a memory budget, with a disk behind it. The least recently used go first."""

from collections import Counter, OrderedDict
from collections.abc import Mapping

from core.engine.cache.disk import DiskCache
from core.kernels.state import Array, buffer_of

Tensors = Mapping[str, Array]


class Store:
    """Nobody changes a tensor once it is here. Only the engine's thread calls this."""

    def __init__(self, budget: int, disk: DiskCache) -> None:
        self.planned = budget
        self.budget = budget  # less, while other models are loaded too
        self._disk = disk
        self._entries = OrderedDict[str, Tensors]()
        self._buffers: dict[str, dict[int, int]] = {}  # for each entry, the size of the memory at each address
        self._sharers = Counter[int]()  # of each address
        self._unwritten: dict[str, bool] = {}  # for each, whether it is quick to make again
        self.nbytes = 0  # memory that several entries share counts once

    @property
    def keys(self) -> set[str]:
        return self._entries.keys() | self._disk.keys

    @property
    def unwritten(self) -> bool:
        return bool(self._unwritten)

    def get(self, key: str) -> Tensors | None:
        if (tensors := self._entries.get(key) or self._disk.get(key)) is not None:
            self.put(key, tensors, lasting=False)
        return tensors

    def touch(self, key: str) -> None:
        self._disk.touch(key)
        if key in self._entries:
            self._entries.move_to_end(key)

    def put(self, key: str, tensors: Tensors, *, lasting: bool, quick: bool = False) -> None:
        """A `lasting` entry goes to disk too: when `write_one` comes to it, or when it leaves memory.

        Replies wait while it is written on leaving, so one that is `quick` to make again is dropped then.
        """
        self._release(key)
        self._entries[key] = tensors
        self._buffers[key] = dict(map(buffer_of, tensors.values()))
        self.nbytes += sum(size for address, size in self._buffers[key].items() if address not in self._sharers)
        self._sharers.update(self._buffers[key].keys())
        self.touch(key)
        if lasting:
            self._unwritten[key] = quick
        if sum(self._buffers[key].values()) > self.budget:
            self._evict(key)  # rather than everything else first
        self.trim()

    def trim(self) -> None:
        while self.nbytes > self.budget:
            oldest = next(iter(self._entries))
            if self._unwritten.get(oldest):
                del self._unwritten[oldest]
            self._evict(oldest)

    def forget(self, ending: str) -> None:
        """Drop from memory the entries whose keys have this ending, or another after it."""
        for key in [key for key in self._entries if ending in key]:
            self._unwritten.pop(key, None)
            self._evict(key)

    def write_one(self) -> None:
        self._write(next(iter(self._unwritten)))

    def _write(self, key: str) -> None:
        del self._unwritten[key]
        self._disk.put(key, self._entries[key])

    def _evict(self, key: str) -> None:
        if key in self._unwritten:
            self._write(key)
        self._release(key)
        del self._entries[key]

    def _release(self, key: str) -> None:
        for address, size in self._buffers.pop(key, {}).items():
            self._sharers[address] -= 1
            if not self._sharers[address]:
                del self._sharers[address]
                self.nbytes -= size
