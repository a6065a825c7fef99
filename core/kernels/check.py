"""Hold a backend to the twins on this machine, before a model is trusted to it."""

import contextlib
import math
from collections.abc import Callable, Collection
from functools import partial
from pathlib import Path

import torch
from gguf import GGMLQuantizationType as Kind
from torch import Tensor

from core.kernels.backend import (
    AttentionWeights,
    Backend,
    DeltaBlockWeights,
    DeltaWeights,
    HeadShapes,
    Layer,
    MlpWeights,
    Norm,
)
from core.kernels.batch import Batch
from core.kernels.threads import dismiss_threads, turn_at_kernels
from core.kernels.twins import TorchBackend
from core.request.progress import Progress, Report, silent
from core.system.logs import log
from core.weights.random import random_matrix

TWINS = TorchBackend(torch.device("cpu"), torch.float32)
TOLERANCE = 0.03  # of the result's length. Rounding inputs to bytes costs a third of it, and a fault far more.
WIDTH = 256

Trial = Callable[[Backend], list[Tensor]]
"""Computes the same results on any backend."""


class _Numbers:
    """Seeded random tensors on a backend's device."""

    def __init__(self, backend: Backend) -> None:
        self._generator = torch.Generator().manual_seed(0)
        self._device = backend.device

    def __call__(self, *shape: int) -> Tensor:
        return torch.randn(shape, generator=self._generator).to(self._device)


def _products(kind: Kind, backend: Backend) -> list[Tensor]:
    numbers = _Numbers(backend)
    matrix = backend.matrix(random_matrix(kind, 32, WIDTH))
    return [matrix.lookup([31, 2]), *(matrix(numbers(tokens, WIDTH)) for tokens in (1, 3, 20, 150))]


def _layers(shapes: HeadShapes, backend: Backend) -> list[Tensor]:
    """A delta layer and an attention layer. The last shape comes three times, so that a card makes a graph of it."""
    numbers = _Numbers(backend)

    def matrix(rows: int, columns: int) -> Callable[[Tensor], Tensor]:
        return backend.matrix(random_matrix(Kind.F16, rows, columns))

    norm = Norm(numbers(WIDTH) / 16, 1e-6)  # which undoes the size of the random weights
    value_heads = shapes.delta_value_heads
    values = value_heads * shapes.delta_value_size
    channels = 2 * shapes.delta_key_heads * shapes.delta_key_size + values
    rule = DeltaWeights(
        conv=numbers(4, channels),
        decay_rate=-numbers(value_heads).abs(),
        dt_bias=numbers(value_heads),
        norm=numbers(shapes.delta_value_size) / 16,
        key_head_of=torch.arange(value_heads, device=backend.device) % shapes.delta_key_heads,
        key_heads=shapes.delta_key_heads,
        key_size=shapes.delta_key_size,
        eps=1e-6,
    )
    attention = AttentionWeights(
        norm=norm,
        qkv_proj=matrix((shapes.heads * (1 + shapes.gated) + 2 * shapes.key_heads) * shapes.size, WIDTH),
        o_proj=matrix(WIDTH, shapes.heads * shapes.size),
        head_norms=numbers(2, shapes.size),
        heads=shapes.heads,
        key_heads=shapes.key_heads,
        head_size=shapes.size,
        gated=shapes.gated,
        rotates=True,
    )
    delta = DeltaBlockWeights(norm, matrix(channels + values + 2 * value_heads, WIDTH), matrix(WIDTH, values), rule)
    mlp = backend.mlp_block(MlpWeights(Norm(norm.weight / 4, 1e-6), matrix(128, WIDTH), matrix(WIDTH, 64)))
    layers = [Layer(backend.delta_block(delta), mlp), Layer(backend.attention_block(attention), mlp)]
    stack = backend.stack(layers)
    states = [[layer.mixer.new_state() for _ in range(2)] for layer in layers]
    results = []
    for lengths in ([140, 3], [1, 1], [1, 1], [1, 1]):
        angles = numbers(sum(lengths), 8).cpu()
        batch = Batch(lengths, angles.cos(), angles.sin())
        results.append(stack(numbers(sum(lengths), WIDTH), batch, states).clone())
    return results


def _vision(backend: Backend) -> list[Tensor]:
    numbers = _Numbers(backend)
    x = backend.layer_norm(numbers(150, WIDTH), numbers(WIDTH) / 16, numbers(WIDTH) / 16, 1e-6)
    x = backend.bulk_matrix(random_matrix(Kind.F16, 192, WIDTH), numbers(192))(x)
    q, k, v = backend.gelu_tanh(x).view(150, 3, 2, 32).unbind(1)
    angles = numbers(150, 16)
    return [backend.attend(backend.rotary(q, angles.cos(), angles.sin()), k, v, None)]


def _experts(backend: Backend) -> list[Tensor]:
    numbers = _Numbers(backend)
    matrix = backend.matrix(random_matrix(Kind.Q4_K, 4 * 16, WIDTH))
    routes = (torch.tensor(chosen, device=backend.device) for chosen in ([0, 3], [1] * 140 + [2, 3]))
    return [matrix.by_experts(numbers(len(chosen), WIDTH), 4, chosen) for chosen in routes]


def _candidates(backend: Backend) -> list[Tensor]:
    """The ids of the likeliest tokens."""
    logits = _Numbers(backend)(1, 20_000)
    found = backend.candidates(logits)
    if found is None:
        return [logits[0].topk(8).indices.float()]
    return [torch.from_numpy(found.ids[0, (-found.logits[0]).argsort()[:8]]).float()]


def trials_for(kinds: Collection[Kind], shapes: HeadShapes | None = None) -> dict[str, Trial]:
    """By name, for a model whose weights are of these types, and whose heads have these shapes."""
    products: dict[str, Trial] = {f"{kind.name} products": partial(_products, kind) for kind in sorted(kinds)}
    return products | {
        "layers": partial(_layers, HeadShapes()),
        **({f"layers with heads of {tuple(shapes)}": partial(_layers, shapes)} if shapes else {}),
        "experts": _experts,
        "candidates": _candidates,
        "vision tower's steps": _vision,
    }


@torch.inference_mode()
def distance(backend: Backend, trial: Trial) -> float:
    """Returns the largest distance of a result from the twin's, as a share of that one's length."""
    pairs = zip(trial(backend), trial(TWINS), strict=True)
    return float(torch.stack([(ours.cpu() - twin).norm() / twin.norm() for ours, twin in pairs]).max())


def fault_of(
    backend: Backend,
    kinds: Collection[Kind],
    record: Path | None,
    report: Report = silent,
    shapes: HeadShapes | None = None,
) -> str | None:
    """Says what is wrong with the backend, if anything. Trials that the `record` lists as passed are skipped."""
    passed = set(record.read_text(errors="replace").splitlines()) if record and record.is_file() else set()
    trials = {name: trial for name, trial in trials_for(kinds, shapes).items() if name not in passed}
    for done, (name, trial) in enumerate(trials.items()):
        report(Progress(f"Checking {backend.name}, once", done / len(trials)))
        try:
            with turn_at_kernels():
                found = distance(backend, trial)
        except Exception as error:  # whatever a compiler or a driver raises
            log.warning("%s failed on the %s", backend.name, name, exc_info=error)
            return f"the {name} could not run ({_last_line(error)})"
        finally:
            dismiss_threads()
        if not found < TOLERANCE:
            return f"the {name} came out wrong" + (f" by {found:.0%}" if math.isfinite(found) else "")
        if record:
            with contextlib.suppress(OSError):  # then it is checked again at the next start
                record.parent.mkdir(parents=True, exist_ok=True)
                with record.open("a") as file:
                    print(name, file=file)
    return None


def _last_line(error: Exception) -> str:
    lines = str(error).strip().splitlines()
    return lines[-1].rstrip(".")[:200] if lines else type(error).__name__
