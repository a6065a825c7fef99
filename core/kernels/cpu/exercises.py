"""Tiny inputs that make Numba compile every kernel."""

from collections.abc import Callable

import numpy as np
import torch
from gguf import GGMLQuantizationType as Kind

from core.kernels.backend import AttentionWeights, DeltaWeights, Norm
from core.kernels.batch import Batch
from core.kernels.cpu.backend import CpuBackend
from core.kernels.state import DeltaState
from core.weights.stored import Stored

_OPS = CpuBackend()
_ROWS = torch.ones(2, 32)
_ANGLES = torch.ones(2, 8)
_VECTOR = torch.ones(32)


def _weights(kind: Kind) -> Stored:
    return Stored.of(np.ones((16, 32))).converted(kind)


def _small_steps() -> None:
    _OPS.rms_norm(_ROWS, _VECTOR, 1e-6)
    _OPS.layer_norm(_ROWS, _VECTOR, _VECTOR, 1e-6)
    _OPS.swiglu(_ROWS)
    _OPS.gelu_tanh(_ROWS.clone())
    _OPS.rotary(torch.ones(2, 2, 16), _ANGLES, _ANGLES)


def _attention() -> None:
    """Its projections are left out, and its input stands for a query, a gate, a key and a value."""
    norm = Norm(torch.ones(64), 1e-6)
    weights = AttentionWeights(norm, torch.clone, lambda x: x.tile(4), torch.ones(2, 16), 1, 1, 16, True, True)
    block = _OPS.attention_block(weights)
    block(torch.ones(2, 64), Batch([2], _ANGLES, _ANGLES), [block.new_state()])


def _delta_rule() -> None:
    one = torch.ones(1)
    weights = DeltaWeights(torch.ones(4, 48), one, one, torch.ones(16), torch.arange(1), 1, 16, 1e-6)
    _OPS.gated_delta(torch.ones(2, 66), weights, DeltaState(torch.zeros(3, 48), torch.zeros(1, 16, 16)))


EXERCISES: list[tuple[Callable[[], object], int]] = [
    (_small_steps, 5),
    (lambda: _OPS.matrix(_weights(Kind.F16))(_ROWS), 7),
    (lambda: _OPS.matrix(_weights(Kind.Q8_0))(_ROWS), 18),
    (lambda: _OPS.bulk_matrix(_weights(Kind.F16), None)(_ROWS), 5),
    (_attention, 18),
    (_delta_rule, 6),
]
"""Each with the seconds that its compiling roughly takes."""
