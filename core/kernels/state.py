"""What one request remembers in one layer. The order of the numbers inside is the backend's own."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any, Protocol, TypeAlias

import numpy as np

from core.kernels.ops import DeltaMemory, KvCache

Array: TypeAlias = Any
"""A NumPy array, or a backend's own."""


def to_numpy(x: Array) -> np.ndarray:
    """NumPy has no bfloat16, so that is widened."""
    if isinstance(x, np.ndarray):
        return x
    is_bfloat = "bfloat16" in str(x.dtype)
    if _is_of_torch(x):
        return np.asarray((x.float() if is_bfloat else x).cpu())
    return np.array(x.astype(x.__array_namespace__().float32) if is_bfloat else x)


def _is_of_torch(x: Array) -> bool:
    return hasattr(x, "untyped_storage")


def buffer_of(x: Array) -> tuple[int, int]:
    """The address and size of the memory that an array is a view of."""
    if isinstance(x, np.ndarray):
        owner = x.base if isinstance(x.base, np.ndarray) else x
        return owner.ctypes.data, owner.nbytes
    return (x.untyped_storage().data_ptr(), x.untyped_storage().nbytes()) if _is_of_torch(x) else (id(x), x.nbytes)


class Memory(Protocol):
    """What these states need of a backend."""

    def empty_cache(self, cache: KvCache) -> tuple[Array, Array, int]:
        """Keys and values of no pages, in the backend's layout, and the tokens that a page holds."""

    def empty(self, shape: tuple[int, ...], like: Array | None = None) -> Array:
        """Of float32, unless it is to be `like` another array."""

    def array(self, values: Array, like: Array) -> Array:
        """Values from anywhere, as an array `like` another. It may share their memory."""

    def address(self, x: Array) -> int: ...

    def clear(self, keys: Array, values: Array, first: int) -> None:
        """Zeroes one page of a KV cache, from this token on."""


class LayerState(Protocol):
    def extend(self, tokens: int, rewindable: bool) -> None:
        """Gets ready for a step of so many tokens."""

    def slot(self) -> tuple[int, ...]:
        """For kernels: how many tokens it holds, and four addresses."""

    def save(self, back: int) -> dict[str, Array]:
        """As it was `back` tokens ago, within the latest step, in arrays that later tokens cannot change."""

    def restore(self, saved: Mapping[str, Array]) -> None: ...

    def rewind(self, back: int) -> None:
        """Takes back tokens of the latest step."""


@dataclass
class KvState:
    """Keys and values, in pages along the first axis. They grow as they are used.

    A request only appends, so its snapshots share its memory. Whoever restores one copies it before writing.
    A snapshot has whole pages and may go to disk, so a page holds only this request's tokens, and zeros.
    """

    memory: Memory
    keys: Array
    values: Array
    page: int  # tokens
    length: int = 0
    shared: bool = False

    def extend(self, tokens: int, rewindable: bool) -> None:
        new_page = self.shared or self._pages(self.length + tokens) > self._pages(self.length)
        if self.shared or self._pages(self.length + tokens) > len(self.keys):
            kept = self._kept(self.length)
            self.length -= kept.start * self.page
            pages = self._pages(self.length + tokens) + (kept.stop - kept.start) // 2
            self.keys, self.values = (self._moved(old[kept], pages) for old in (self.keys, self.values))
            self.shared = False
        self.length += tokens
        page, used = divmod(self.length, self.page)
        if new_page and used:
            self.memory.clear(self.keys[page], self.values[page], used)

    def slot(self) -> tuple[int, ...]:
        return self.length, self.memory.address(self.keys), self.memory.address(self.values), 0, 0

    def save(self, back: int) -> dict[str, Array]:
        if self.shared:
            self.extend(0, rewindable=False)
        kept = self._kept(self.length - back)
        length = self.length - back - kept.start * self.page
        return {"keys": self.keys[kept], "values": self.values[kept], "length": np.array([length])}

    def restore(self, saved: Mapping[str, Array]) -> None:
        self.keys, self.values = (self.memory.array(saved[name], self.keys) for name in ("keys", "values"))
        self.length = int(saved["length"][0])
        self.shared = True

    def rewind(self, back: int) -> None:
        self.length -= back

    def _pages(self, tokens: int) -> int:
        return -(-tokens // self.page)

    def _kept(self, length: int) -> slice:
        """The pages that the token after so many can see."""
        return slice(0, self._pages(length))

    def _moved(self, old: Array, pages: int) -> Array:
        new = self.memory.empty((pages, *old.shape[1:]), old)
        new[: len(old)] = old
        return new


@dataclass
class WindowState(KvState):
    """For a sliding window. Pages that have left it are dropped whenever the memory is full."""

    window: int = 0

    def _kept(self, length: int) -> slice:
        return slice(max(length + 1 - self.window, 0) // self.page, self._pages(length))


@dataclass
class DeltaState:
    """A recurrent state cannot be cut back. A rewindable step leaves a trail of its inputs, to replay on what it was.

    Snapshots share its memory until the next step, which then reads their matrix and writes a new one.
    """

    memory: Memory
    kind: DeltaMemory
    replay: Callable[[Array, "DeltaState"], None]
    recent: Array = None  # [taps - 1, channels], the convolution's latest inputs
    matrix: Array = None  # [value heads, key size, value size]. Both are None until they are needed.
    source: Array = None  # the matrix that the step starts from
    shared: bool = False
    trail: Array = None  # [tokens, qkv + b + a], which the step fills
    before: "DeltaState | None" = None

    def extend(self, tokens: int, rewindable: bool) -> None:
        kind = self.kind
        self.before = self.trail = None
        self.source = self.matrix
        if rewindable:
            self.before = replace(self)
            self.trail = self.memory.empty((tokens, kind.channels + 2 * kind.value_heads))
        if rewindable or self.shared or self.matrix is None:
            self.recent = self._copy(self.recent, (kind.taps - 1, kind.channels))
            new = self.memory.empty(shape := (kind.value_heads, kind.key_size, kind.value_size))
            self.source = self._copy(None, shape) if self.matrix is None else self.memory.array(self.matrix, new)
            self.matrix = self.source if self.matrix is None else new
            assert self.source.shape == shape
            self.shared = False

    def slot(self) -> tuple[int, ...]:
        address = self.memory.address
        trail = 0 if self.trail is None else address(self.trail)
        return 0, address(self.recent), address(self.matrix), trail, address(self.source)

    def save(self, back: int) -> dict[str, Array]:
        state = self._earlier(back, shared=True) if back else self
        if state.matrix is None:
            state.extend(0, rewindable=False)
        state.shared = True
        return {"recent": state.recent, "matrix": state.matrix}

    def restore(self, saved: Mapping[str, Array]) -> None:
        self.recent, self.matrix = saved["recent"], saved["matrix"]
        self.shared = True

    def rewind(self, back: int) -> None:
        earlier = self._earlier(back, shared=False)
        self.recent, self.matrix = earlier.recent, earlier.matrix
        self.before = self.trail = None

    def _earlier(self, back: int, *, shared: bool) -> "DeltaState":
        assert self.before, "the latest step was not rewindable"
        state = replace(self.before, shared=shared or self.before.shared)
        self.replay(self.trail[:-back], state)
        return state

    def _copy(self, old: Array, shape: tuple[int, ...]) -> Array:
        new = self.memory.empty(shape)
        new[:] = 0 if old is None else self.memory.array(old, new)
        return new
