"""A tiled matrix on the GPU, and the launches of its matmuls."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from gguf import GGMLQuantizationType as Kind
from torch import Tensor

from core.kernels.gpu import inputs, matmul, tuning
from core.kernels.gpu.launching import count_tiles, launch
from core.kernels.layout import BLOCK, LANES, Tiles
from core.weights.forms import Form
from core.weights.stored import Stored

_FLOAT_TYPES = {Kind.F16: torch.float16, Kind.BF16: torch.bfloat16, Kind.F32: torch.float32}
LOOKUP_ROWS = 16
LOOKUP_COLUMNS = 256


@dataclass(frozen=True)
class GpuTiles:
    """Rows of one layout."""

    tiles: Tensor
    table: Tensor | None
    rows: int
    form: dict[str, Any]  # as the kernels take it

    @classmethod
    def of(cls, tiled: Tiles, device: str) -> "GpuTiles":
        tiles = torch.from_numpy(tiled.tiles).to(device)
        layout = tiled.layout
        if not isinstance(layout, Form):
            dtype = _FLOAT_TYPES[layout]
            return cls(tiles.view(dtype), None, tiled.rows, {"BITS": 8 * dtype.itemsize, "GROUPS": 0, "OFFSETS": False})
        table = (torch.tensor(layout.table) + 128).to(device, torch.uint8) if layout.table else None
        form = {"BITS": layout.bits, "GROUPS": BLOCK // layout.group, "OFFSETS": layout.offsets}
        return cls(tiles, table, tiled.rows, form)


@dataclass(frozen=True)
class GpuMatrix:
    runs: list[GpuTiles]
    columns: int
    bias: Tensor  # zeros, if it has none
    biased: bool

    @classmethod
    def of(cls, parts: Sequence[Stored], bias: np.ndarray | None, device: str) -> "GpuMatrix":
        runs = [GpuTiles.of(tiled, device) for tiled in Tiles.runs(parts, factored=False)]
        start = np.zeros(sum(run.rows for run in runs), np.float32) if bias is None else bias
        return cls(runs, parts[0].columns, torch.from_numpy(start).to(device), bias is not None)

    def times(self, given: inputs.Input, rows: int, residual: Tensor | None) -> Tensor:
        """With its first `rows`. The residual takes the place of a bias."""
        assert given.x.shape[1] == self.columns and given.x.dtype == torch.float32  # no bounds are checked
        out = given.x.new_empty(len(given.x), rows)
        start = self.bias[:rows].expand_as(out) if residual is None else residual
        prepared = (inputs.rounded if tuning.are_few(out, tuning.MAX_FEW_TOKENS) else inputs.narrowed)(given)
        first = 0
        for whole in self.runs:
            run = replace(whole, rows=min(whole.rows, rows - first))
            own = slice(first, first + run.rows)
            if isinstance(prepared, inputs.Rounded):
                self._times_few(run, prepared, None, start[:, own], out[:, own])
            else:
                self._times_many(run, prepared, None, start[:, own], out[:, own])
            first += run.rows
        return out

    def by_experts(self, given: inputs.Input, rows: int, chosen: Tensor) -> Tensor:
        """The routes never reach the host, so a step with experts can be a graph too."""
        (stack,) = self.runs
        assert rows % LANES == 0 and given.x.shape == (len(chosen), self.columns)
        run = replace(stack, rows=rows)
        out = given.x.new_empty(len(chosen), rows)
        start = self.bias[:rows].expand_as(out)
        if tuning.are_few(out, tuning.MAX_FEW_ROUTED):
            self._times_few(run, inputs.rounded(given), chosen, start, out)
        else:
            experts = torch.arange(stack.rows // rows + 1, device=out.device)
            self._times_many(
                run, inputs.narrowed(given), torch.searchsorted(chosen, experts, out_int32=True), start, out
            )
        return out

    def lookup(self, rows: Sequence[int]) -> Tensor:
        (run,) = self.runs
        if not 0 <= min(rows) <= max(rows) < run.rows:
            raise IndexError("a token is outside the embedding")
        wanted = torch.tensor(rows, dtype=torch.int32).to(run.tiles.device, non_blocking=True)
        out = self.bias.new_empty(len(rows), self.columns)
        grid = (count_tiles(len(rows), LOOKUP_ROWS), count_tiles(self.columns, LOOKUP_COLUMNS))
        launch(
            matmul.look_up,
            grid,
            *(run.tiles, run.table, run.rows, self.columns),
            *(wanted, len(rows), out),
            **run.form,
            ROWS=LOOKUP_ROWS,
            COLUMNS=LOOKUP_COLUMNS,
        )
        return out

    def _times_few(self, run: GpuTiles, x: inputs.Rounded, chosen: Tensor | None, start: Tensor, out: Tensor) -> None:
        tokens = len(out)
        tiles = tuning.tiles_for_few(tokens if chosen is None else 1, floats=not run.form["GROUPS"])
        launch(
            matmul.times_few,
            (count_tiles(tokens, tiles["TOKENS"]), count_tiles(run.rows, tiles["ROWS"])),
            *(run.tiles, run.table, run.rows, self.columns),
            *(*x, tokens, chosen),
            *(start, start.stride(0), out, out.stride(0)),
            **run.form,
            **tiles,
        )

    def _times_many(self, run: GpuTiles, x: inputs.Narrowed, bounds: Tensor | None, start: Tensor, out: Tensor) -> None:
        experts = 1 if bounds is None else len(bounds) - 1
        usual_tokens = count_tiles(len(out), experts)  # an expert that gets more goes round again
        tiles = tuning.tiles_for_many(usual_tokens)
        launch(
            matmul.times_many,
            (count_tiles(usual_tokens, tiles["TOKENS"]), count_tiles(run.rows, tiles["ROWS"]), experts),
            *(run.tiles, run.table, run.rows, self.columns),
            *(*x, len(out), bounds),
            *(start, start.stride(0), out, out.stride(0)),
            **run.form,
            **tiles,
        )
