"""What a request remembers, in MLX's arrays. An update is made in place if nothing else holds their memory."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import mlx.core as mx
import numpy as np

from core.kernels.ops import KvCache
from core.kernels.state import Array, DeltaState

PAGE = 256  # tokens


class MlxKvState:
    """Keys and values as [1, heads, tokens, size], which is what MLX's attention takes."""

    def __init__(self, kind: KvCache, dtype: mx.Dtype) -> None:
        self._window = kind.window
        self._dtype = dtype
        self.keys = self.values = mx.zeros((1, kind.heads, 0, kind.size), dtype)
        self.length = 0

    def extend(self, tokens: int, rewindable: bool) -> None:
        if self.length + tokens > self.keys.shape[2]:
            kept = self._kept(self.length)
            self.length -= kept.start
            room = [(0, 0), (0, 0), (0, tokens + max(self.length // 2, PAGE)), (0, 0)]
            self.keys, self.values = (mx.pad(old[:, :, kept], room) for old in (self.keys, self.values))
        self.length += tokens

    def write(self, keys: mx.array, values: mx.array) -> None:
        """The step's own."""
        new = slice(self.length - keys.shape[2], self.length)
        self.keys[:, :, new], self.values[:, :, new] = keys, values

    def slot(self) -> tuple[int, ...]:
        raise NotImplementedError("MLX's arrays have no addresses")

    def save(self, back: int) -> dict[str, Array]:
        """A copy, since a view would keep the next step from writing in place."""
        kept = self._kept(self.length - back)
        saved = {"keys": mx.contiguous(self.keys[:, :, kept]), "values": mx.contiguous(self.values[:, :, kept])}
        mx.async_eval(saved)
        return saved

    def restore(self, saved: Mapping[str, Array]) -> None:
        self.keys, self.values = (mx.array(saved[name], self._dtype) for name in ("keys", "values"))
        self.length = self.keys.shape[2]

    def rewind(self, back: int) -> None:
        self.length -= back

    def _kept(self, length: int) -> slice:
        return slice(max(length + 1 - self._window, 0) if self._window else 0, length)


@dataclass
class MlxDeltaState(DeltaState):
    """`recent` and `matrix` begin with an axis of one, and the matrix has values along its rows."""

    dtype: Any = None

    def extend(self, tokens: int, rewindable: bool) -> None:
        kind = self.kind
        if self.matrix is None:
            self.recent = mx.zeros((1, kind.taps - 1, kind.channels), self.dtype)
            self.matrix = mx.zeros((1, kind.value_heads, kind.value_size, kind.key_size))
        elif isinstance(self.matrix, np.ndarray):
            self.recent, self.matrix = mx.array(self.recent, self.dtype), mx.array(self.matrix)
        self.before = self.trail = None
        if rewindable:
            self.before = replace(self)

    def save(self, back: int) -> dict[str, Array]:
        saved = super().save(back)
        mx.async_eval([x for x in saved.values() if isinstance(x, mx.array)])
        return saved
