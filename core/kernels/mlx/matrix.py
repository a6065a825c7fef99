"""Weights in MLX's forms. A GGUF's codes move in unchanged where they fit, and the others take 8 bits."""

from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from itertools import groupby
from typing import Any

import mlx.core as mx
import numpy as np
from gguf import GGMLQuantizationType as Kind

from core.kernels.threads import available_cores
from core.weights.affine import Affine, Groups, pack
from core.weights.forms import FLOAT_KINDS, fields, form_of, read_codes
from core.weights.stored import Stored

BLOCK = 32
ROW_MULTIPLE = 64  # for which MLX has its quickest kernels
_BITS = {Kind.Q4_0: 4, Kind.Q4_1: 4, Kind.Q4_K: 4, Kind.Q5_0: 5, Kind.Q5_1: 5, Kind.Q5_K: 5, Kind.Q8_0: 8}
Scheme = dict[str, Any]
"""The arguments by which MLX is told a quantization. It is empty for floats."""


def scheme_of(kind: Kind | Affine) -> Scheme:
    if isinstance(kind, Affine):
        return {"mode": "affine", "bits": kind.bits, "group_size": kind.group}
    if kind == Kind.MXFP4:
        return {"mode": "mxfp4", "bits": 4, "group_size": BLOCK}
    return {} if kind in FLOAT_KINDS else scheme_of(Affine(_BITS.get(kind, 8), BLOCK))


def bytes_for(stored: Stored, dtype: mx.Dtype) -> int:
    if not (scheme := scheme_of(stored.kind)):
        return stored.size * dtype.size
    for_each_group = 1 if scheme["mode"] == "mxfp4" else 2 * dtype.size
    return stored.size * scheme["bits"] // 8 + stored.size // scheme["group_size"] * for_each_group


def _read(stored: Stored, start: int, stop: int) -> Sequence[np.ndarray]:
    """Some rows: their floats, or their packed codes with what scales them."""
    kind, rows = stored.kind, stop - start
    if isinstance(kind, Affine):
        return kind.groups(stored.read(start, stop))
    if kind in FLOAT_KINDS:
        return [stored.floats(start, stop)]
    if kind == Kind.MXFP4:
        blocks = stored.read(start, stop).reshape(-1, 1 + BLOCK // 2)
        return pack(fields(blocks[:, 1:], 4, 16).reshape(rows, -1), 4), blocks[:, 0].reshape(rows, -1)
    form, bits = form_of(kind), _BITS.get(kind, 8)
    if kind not in _BITS and not (form.table and form.group == BLOCK):
        return Affine(bits, BLOCK).quantized(stored.floats(start, stop))
    codes, scales, offsets, _ = read_codes(stored, start, stop).multiplied_out()
    if offsets is None:
        zero = 1 << (bits - 1)
        codes = (np.array(form.table) + zero).astype(np.uint8)[codes] if form.table else codes - (form.zero - zero)
        offsets = -zero * scales
    return Groups(pack(codes.reshape(rows, -1), bits), scales.reshape(rows, -1), offsets.reshape(rows, -1))


@dataclass(frozen=True)
class Rows:
    """Rows of one scheme."""

    arrays: Sequence[mx.array]
    scheme: Scheme

    @classmethod
    def of(cls, parts: Sequence[Stored], dtype: mx.Dtype) -> "Rows":
        def placed(part: Stored, start: int, stop: int) -> list[mx.array]:
            first, *others = map(np.ascontiguousarray, _read(part, start, stop))
            each = [first.view(np.uint32) if others else first, *others]
            return [mx.array(x, dtype if x.dtype.kind == "f" else None) for x in each]  # which needs no stream

        slices = [(part, *span) for part in parts for span in part.spans()]
        with ThreadPoolExecutor(available_cores()) as workers:
            pieces = list(workers.map(placed, *zip(*slices, strict=True)))
        arrays = [mx.concatenate(list(own)) for own in zip(*pieces, strict=True)]
        return cls(arrays, scheme_of(parts[0].kind))

    def __len__(self) -> int:
        return len(self.arrays[0])

    def times(self, x: mx.array, **experts: Any) -> mx.array:
        weights, *scaling = self.arrays
        if not self.scheme:
            return mx.gather_mm(x, weights.swapaxes(-1, -2), **experts) if experts else x @ weights.T
        multiply: Any = mx.gather_qmm if experts else mx.quantized_matmul
        return multiply(x, weights, *scaling, **self.scheme, **experts)

    def lookup(self, rows: mx.array, dtype: mx.Dtype) -> mx.array:
        weights, *scaling = (mx.take(x, rows, 0) for x in self.arrays)
        return mx.dequantize(weights, *scaling, **self.scheme, dtype=dtype) if self.scheme else weights  # type: ignore[arg-type,misc]


@dataclass(frozen=True)
class MlxMatrix:
    """It is evaluated when it is made, since a lazy array can only be evaluated by the thread that made it."""

    runs: Sequence[Rows]
    bias: mx.array | None
    dtype: mx.Dtype

    def __post_init__(self) -> None:
        mx.eval([run.arrays for run in self.runs], self.bias)

    @classmethod
    def of(cls, parts: Sequence[Stored], bias: np.ndarray | None, dtype: mx.Dtype) -> "MlxMatrix":
        runs = [Rows.of(list(same), dtype) for _, same in groupby(parts, lambda part: scheme_of(part.kind))]
        return cls(runs, None if bias is None else mx.array(bias, dtype), dtype)

    @property
    def biased(self) -> bool:
        return self.bias is not None

    def lookup(self, rows: Sequence[int]) -> mx.array:
        (run,) = self.runs
        if not 0 <= min(rows) <= max(rows) < len(run):  # MLX checks no index
            raise IndexError("a token lies outside the embedding")
        return run.lookup(mx.array(list(rows)), self.dtype)

    def first(self, rows: int) -> "MlxMatrix":
        """At least so many rows, in the same memory."""
        if len(self.runs) > 1 or self.biased:
            return self
        return self._viewed(lambda x: x[: rows + -rows % ROW_MULTIPLE])

    def stack(self, rows: int) -> "MlxMatrix":
        """As experts of so many rows each."""
        assert len(self.runs) == 1
        return self._viewed(lambda x: x.reshape(-1, rows, x.shape[1]))

    def _viewed(self, view: Any) -> "MlxMatrix":
        return replace(self, runs=[replace(run, arrays=list(map(view, run.arrays))) for run in self.runs])
