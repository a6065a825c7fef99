"""Hand out a checkpoint's tensors in a backend's form. Each is made once, however many adapters are laid over it."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, TypeVar

import numpy as np
import torch
from torch import Tensor

from core.kernels.backend import Backend, Linear, Matrix, Norm
from core.weights.lora import LowRank
from core.weights.stored import Stored

T = TypeVar("T")


@dataclass(frozen=True)
class Adapted:
    """A matrix with a low-rank change beside it: packed weights cannot take it in. Experts and embeddings have none."""

    base: Any
    down: Matrix
    up: Matrix

    def __call__(self, x: Tensor) -> Tensor:
        return self.base(x) + self.up(self.down(x))

    def first_rows(self, count: int, *, fine: bool = False) -> Linear:
        base = self.base.first_rows(count, fine=fine)
        up = self.up.first_rows(count)
        return lambda x: base(x) + up(self.down(x))


@dataclass(frozen=True)
class Weights:
    """The tensors under one prefix."""

    tensors: Mapping[str, Stored]
    main_backend: Backend
    loaded: Callable[[int], None]  # told how many more weights are in place
    prefix: str = ""
    changes: Mapping[str, LowRank] = field(default_factory=dict)
    spilled: Mapping[str, Backend] = field(default_factory=dict)  # by prefix: what did not fit on the card
    _made: dict[object, Any] = field(default_factory=dict)

    def __truediv__(self, name: str | int) -> "Weights":
        return replace(self, prefix=f"{self.prefix}{name}.")

    def __contains__(self, name: str) -> bool:
        return self.prefix + name in self.tensors

    @property
    def backend(self) -> Backend:
        return self._backend_of("")

    def adapted(self, changes: Mapping[str, LowRank]) -> "Weights":
        return replace(self, changes=changes)

    def matrix(self, *modules: str) -> Matrix:
        """The modules' weights and biases as one matrix."""
        stored_as = (
            ("embed_tokens",) if modules == ("lm_head",) and "lm_head.weight" not in self else modules
        )  # a tied head
        backend = self._backend_of(f"{stored_as[0]}.")
        base = self._once(stored_as, lambda: backend.matrix(*map(self._taken, stored_as), bias=self._bias(stored_as)))
        return self._with_changes(base, modules, [self._stored(module) for module in stored_as])

    def bulk_matrix(self, *modules: str) -> Linear:
        def make() -> Linear:
            return self.backend.bulk_matrix(Stored.stacked(list(map(self._taken, modules))), self._bias(modules))

        return self._with_changes(self._once(modules, make), modules, list(map(self._stored, modules)))

    def table(self, name: str) -> Tensor:
        """A small tensor, as float32."""
        stored = self.tensors[self.prefix + name]
        return self._once(name, lambda: torch.from_numpy(stored.floats()).to(self.backend.device))

    def vector(self, name: str) -> Tensor:
        return self.table(name).flatten()

    def norm(self, module: str, eps: float) -> Norm:
        return Norm(self.vector(f"{module}.weight"), eps)

    def _backend_of(self, name: str) -> Backend:
        for prefix, backend in self.spilled.items():
            if (self.prefix + name).startswith(prefix):
                return backend
        return self.main_backend

    def _once(self, key: object, make: Callable[[], T]) -> T:
        if (self.prefix, key) not in self._made:
            self._made[self.prefix, key] = make()
        return self._made[self.prefix, key]

    def _stored(self, module: str) -> Stored:
        return self.tensors[f"{self.prefix}{module}.weight"]

    def _taken(self, module: str) -> Stored:
        self.loaded(self._stored(module).size)
        return self._stored(module)

    def _bias(self, modules: Sequence[str]) -> Tensor | None:
        """With zeros for a module that has none beside one that has."""
        if not any(f"{module}.bias" in self for module in modules):
            return None
        biases = [
            self.vector(f"{module}.bias")
            if f"{module}.bias" in self
            else torch.zeros(self._stored(module).rows, device=self.backend.device)
            for module in modules
        ]
        return torch.cat(biases)

    def _with_changes(self, base: Any, modules: Sequence[str], parts: Sequence[Stored]) -> Any:
        changes = [self.changes.get(self.prefix + module) for module in modules]
        if not any(changes):
            return base
        down = np.vstack([change.down for change in changes if change])
        ups = [
            change.up if change else np.zeros((part.rows, 0), np.float32)
            for change, part in zip(changes, parts, strict=True)
        ]
        up = torch.block_diag(*map(torch.from_numpy, ups)).numpy()
        return Adapted(base, self.backend.matrix(Stored.of(down)), self.backend.matrix(Stored.of(up)))
