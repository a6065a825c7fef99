"""A packed matrix on the card."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from gguf import GGMLQuantizationType as Kind
from torch import Tensor

from core.kernels.backend import Linear, Norm
from core.kernels.gpu import inputs, products, tuning
from core.kernels.gpu.launching import count_tiles, launch
from core.kernels.packing import BLOCK, LANES, Packed
from core.kernels.twins import TorchBackend
from core.weights.codes import Form
from core.weights.stored import Stored

_FLOAT_TYPES = {Kind.F16: torch.float16, Kind.BF16: torch.bfloat16, Kind.F32: torch.float32}
LOOKUP_ROWS = 16
LOOKUP_COLUMNS = 256


@dataclass(frozen=True)
class Run:
    """Rows of one layout."""

    tiles: Tensor
    table: Tensor | None
    rows: int
    form: dict[str, Any]  # as the kernels take it

    @classmethod
    def of(cls, packed: Packed, device: torch.device) -> "Run":
        tiles = torch.from_numpy(packed.tiles).to(device)
        layout = packed.layout
        if not isinstance(layout, Form):
            dtype = _FLOAT_TYPES[layout]
            return cls(
                tiles.view(dtype), None, packed.rows, {"BITS": 8 * dtype.itemsize, "GROUPS": 0, "OFFSETS": False}
            )
        table = (torch.tensor(layout.table) + 128).to(device, torch.uint8) if layout.table else None
        form = {"BITS": layout.bits, "GROUPS": BLOCK // layout.group, "OFFSETS": layout.offsets}
        return cls(tiles, table, packed.rows, form)


@dataclass(frozen=True)
class CardMatrix:
    runs: list[Run]
    columns: int
    bias: Tensor  # zeros, if it has none
    biased: bool

    @classmethod
    def of(cls, parts: Sequence[Stored], bias: Tensor | None, device: torch.device) -> "CardMatrix":
        runs = [Run.of(packed, device) for packed in Packed.runs(parts)]
        if bias is not None:
            return cls(runs, parts[0].columns, bias.to(device), biased=True)
        return cls(runs, parts[0].columns, torch.zeros(sum(run.rows for run in runs), device=device), biased=False)

    def __call__(
        self, x: Tensor, *, norm: Norm | None = None, swiglu: bool = False, residual: Tensor | None = None
    ) -> Tensor:
        """The product, with a norm or a SwiGLU before it and an addition after it."""
        assert x.shape[1] == self.columns * (2 if swiglu else 1) and x.dtype == torch.float32  # no bounds are checked
        out = x.new_empty(len(x), len(self.bias))
        if not len(x):
            return out
        if residual is None:
            start = self.bias.expand_as(out)
        else:
            start = residual + self.bias if self.biased else residual.contiguous()
        prepare = inputs.rounded if tuning.are_few(x, tuning.MOST_FEW_TOKENS) else inputs.narrowed
        prepared = prepare(x.contiguous(), self.columns, norm, swiglu)
        first = 0
        for run in self.runs:
            own = slice(first, first + run.rows)
            if isinstance(prepared, inputs.Rounded):
                self._times_few(run, prepared, None, start[:, own], out[:, own])
            else:
                self._times_many(run, prepared, None, start[:, own], out[:, own])
            first += run.rows
        return out

    def by_experts(self, x: Tensor, experts: int, chosen: Tensor) -> Tensor:
        """The routes never reach the host, so a step with experts can be a graph too."""
        (stack,) = self.runs
        assert stack.rows % (experts * LANES) == 0 and x.shape == (len(chosen), self.columns)
        run = replace(stack, rows=stack.rows // experts)
        out = x.new_empty(len(x), run.rows)
        start = self.bias[: run.rows].expand_as(out)
        if tuning.are_few(x, tuning.MOST_FEW_ROUTED):
            self._times_few(run, inputs.rounded(x.contiguous(), self.columns, None, False), chosen, start, out)
        else:
            bounds = torch.searchsorted(chosen, torch.arange(experts + 1, device=x.device), out_int32=True)
            self._times_many(run, inputs.narrowed(x.contiguous(), self.columns, None, False), bounds, start, out)
        return out

    def lookup(self, rows: Sequence[int]) -> Tensor:
        (run,) = self.runs
        if not 0 <= min(rows) <= max(rows) < run.rows:
            raise IndexError("a token is outside the embedding")
        wanted = torch.tensor(rows, dtype=torch.int32).to(run.tiles.device, non_blocking=True)
        out = self.bias.new_empty(len(rows), self.columns)
        grid = (count_tiles(len(rows), LOOKUP_ROWS), count_tiles(self.columns, LOOKUP_COLUMNS))
        launch(
            products.look_up,
            grid,
            *(run.tiles, run.table, run.rows, self.columns),
            *(wanted, len(rows), out),
            **run.form,
            ROWS=LOOKUP_ROWS,
            COLUMNS=LOOKUP_COLUMNS,
        )
        return out

    def first_rows(self, count: int, *, fine: bool = False) -> "CardMatrix":
        """Inputs keep 11 bits or more, so every matrix is `fine`."""
        (run,) = self.runs
        return replace(self, runs=[replace(run, rows=count)], bias=self.bias[:count])

    def _times_few(self, run: Run, x: inputs.Rounded, chosen: Tensor | None, start: Tensor, out: Tensor) -> None:
        tokens = len(out)
        tiles = tuning.tiles_for_few(tokens if chosen is None else 1, floats=not run.form["GROUPS"])
        launch(
            products.times_few,
            (count_tiles(tokens, tiles["TOKENS"]), count_tiles(run.rows, tiles["ROWS"])),
            *(run.tiles, run.table, run.rows, self.columns),
            *(*x, tokens, chosen),
            *(start, start.stride(0), out, out.stride(0)),
            **run.form,
            **tiles,
        )

    def _times_many(self, run: Run, x: inputs.Narrowed, bounds: Tensor | None, start: Tensor, out: Tensor) -> None:
        experts = 1 if bounds is None else len(bounds) - 1
        usual_tokens = count_tiles(len(out), experts)  # an expert that gets more goes round again
        tiles = tuning.tiles_for_many(usual_tokens)
        launch(
            products.times_many,
            (count_tiles(usual_tokens, tiles["TOKENS"]), count_tiles(run.rows, tiles["ROWS"]), experts),
            *(run.tiles, run.table, run.rows, self.columns),
            *(*x, len(out), bounds),
            *(start, start.stride(0), out, out.stride(0)),
            **run.form,
            **tiles,
        )


def product(
    matrix: Linear, x: Tensor, *, norm: Norm | None = None, swiglu: bool = False, residual: Tensor | None = None
) -> Tensor:
    """As `CardMatrix.__call__`, also for a matrix that has an adapter beside it."""
    if isinstance(matrix, CardMatrix):
        return matrix(x, norm=norm, swiglu=swiglu, residual=residual)
    twins = TorchBackend(x.device, x.dtype)
    if norm:
        x = twins.rms_norm(x, *norm)
    if swiglu:
        x = twins.swiglu(x)
    return matrix(x) if residual is None else residual + matrix(x)
