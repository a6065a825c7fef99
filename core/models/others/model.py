"""A transformers model behind the engine's `Model` protocol."""

import contextlib
import copy
import inspect
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor
from transformers import DynamicCache, DynamicLayer

from core.kernels.state import Array
from core.models.base import Chunk, Output, Run
from core.prompt.segments import Media
from core.weights.lora import LowRank


@dataclass
class TransformersState:
    cache: Any = None
    length: int = 0
    position: int = 0  # behind `length` in models that give a picture two-dimensional positions


class _AbandonedError(Exception):
    pass


def _add_low_rank(change: Sequence[Tensor], _: Any, inputs: Sequence[Tensor], output: Tensor) -> Tensor:
    down, up = change
    return output + F.linear(F.linear(inputs[0], down), up)


class TransformersModel:
    rewinds = False

    def __init__(self, module: Any, vocabulary: int) -> None:
        self._module = module
        self._vocabulary = vocabulary
        self._takes = inspect.signature(module.forward).parameters
        self._current: list[Run] = []  # shared with the adapted copies of this model
        self._adapter: Mapping[torch.nn.Module, tuple[Tensor, ...]] = {}
        for layers in module.modules():  # a picture is read in one call, so Stop is checked between the layers
            for layer in layers if isinstance(layers, torch.nn.ModuleList) else ():
                layer.register_forward_pre_hook(self._check)

    def _check(self, *_: Any) -> None:
        if any(run.abandoned() for run in self._current):
            raise _AbandonedError

    def adapted(self, changes: Mapping[str, LowRank]) -> "TransformersModel":
        model = copy.copy(self)
        module = self._module
        model._adapter = {
            module.get_submodule(name): tuple(torch.from_numpy(x).to(module.device, module.dtype) for x in change)
            for name, change in changes.items()
        }
        return model

    def warm_up(self) -> None:
        self.step([Run(Chunk([0]), TransformersState())])

    def finish_loading(self) -> None:
        pass

    def new_state(self) -> TransformersState:
        return TransformersState()

    def save(self, state: TransformersState, back: int = 0) -> Mapping[str, Array] | None:
        """Only plain keys and values are safe to keep: a step replaces those tensors, but changes others in place."""
        layers = getattr(state.cache, "layers", None)
        if not layers or any(type(layer) is not DynamicLayer or layer.keys is None for layer in layers):
            return None
        saved = {f"{name}.{n}": getattr(layer, name) for n, layer in enumerate(layers) for name in ("keys", "values")}
        return saved | {"counts": np.array([state.length, state.position])}

    def restore(self, saved: Mapping[str, Array]) -> TransformersState:
        cache = DynamicCache()
        module = self._module
        for number in range(len(saved) // 2):
            keys, values = (torch.as_tensor(saved[f"{name}.{number}"]) for name in ("keys", "values"))
            cache.update(keys.to(module.device, module.dtype), values.to(module.device, module.dtype), number)
        return TransformersState(cache, *saved["counts"].tolist())

    def fork(self, state: TransformersState) -> TransformersState:
        return copy.deepcopy(state)

    def rewind(self, state: TransformersState, back: int) -> None:
        raise AssertionError("this model does not rewind")

    def draft(self, state: TransformersState, token: int, count: int) -> Sequence[int]:
        return ()

    def look(self, media: Media) -> Iterator[float | Tensor]:
        return iter(())  # the pixels go in with their tokens

    def chunks(self, media: Media, seen: Tensor | None, size: int) -> Iterator[Chunk]:
        yield Chunk(media.tokens, media.inputs)

    @torch.inference_mode()
    def step(self, runs: Sequence[Run]) -> list[Output]:
        with contextlib.ExitStack() as hooks:
            hooks.callback(self._current.clear)
            for layer, change in self._adapter.items():
                hooks.enter_context(layer.register_forward_hook(partial(_add_low_rank, change)))
            return [self._output(run) for run in runs]

    def _output(self, run: Run) -> Output:
        state = run.state
        module = self._module
        self._current[:] = [run]
        inputs = {"input_ids": torch.tensor([run.chunk.tokens]), **(run.chunk.media or {})}
        inputs |= self._positions(inputs, state)
        for name in inputs.keys() & {"token_type_ids", "mm_token_type_ids"}:  # attention masks read these by position
            inputs[name] = F.pad(inputs[name], (state.length, 0))
        placed = {
            name: x.to(module.device, module.dtype if x.is_floating_point() else None) for name, x in inputs.items()
        }
        wanted = {"logits_to_keep": max(run.logits, 1)} if "logits_to_keep" in self._takes else {}
        try:
            output = module(**placed, **wanted, cache=state.cache, use_cache=True, output_hidden_states=run.hidden)
        except _AbandonedError:
            return Output(np.empty((0, self._vocabulary), np.float32))
        state.cache = output.cache
        state.length = state.length + len(run.chunk.tokens)
        logits = output.logits[0, output.logits.shape[1] - run.logits :, : self._vocabulary]
        hidden = np.asarray(output.hidden_states[-1][0].float().cpu()) if run.hidden else None
        return Output(np.asarray(logits.float().cpu()), hidden)

    def _positions(self, inputs: dict[str, Any], state: TransformersState) -> dict[str, Tensor]:
        """Models with three-axis positions would otherwise keep one request's offset on the shared module."""
        layout = getattr(self._module.base_model, "get_rope_index", None)
        if layout is None:
            return {}
        count = inputs["input_ids"].shape[1]
        positions = state.position + (layout(**inputs)[0] if len(inputs) > 1 else torch.arange(count).expand(3, 1, -1))
        state.position = int(positions.max()) + 1
        return {"position_ids": positions}
