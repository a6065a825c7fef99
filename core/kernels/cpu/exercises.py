"""Tiny inputs that make Numba compile every kernel."""

from collections.abc import Callable

import numpy as np
import torch
from gguf import GGMLQuantizationType as Kind

from core.kernels.backend import AttentionWeights, DeltaWeights
from core.kernels.cpu.backend import CpuBackend
from core.kernels.state import DeltaState
from core.weights.stored import Stored

_OPS = CpuBackend()
_ROWS, _ANGLES, _VECTOR = torch.ones(2, 32), torch.ones(2, 8), torch.ones(32)


def _weights(kind: Kind) -> Stored:
    return Stored.of(np.ones((16, 32))).converted(kind)


def _small_steps() -> None:
    _OPS.rms_norm(_ROWS, _VECTOR, 1e-6)
    _OPS.layer_norm(_ROWS, _VECTOR, _VECTOR, 1e-6)
    _OPS.swiglu(_ROWS)
    _OPS.gelu_tanh(_ROWS.clone())
    _OPS.rotary(torch.ones(2, 2, 16), _ANGLES, _ANGLES)


def _attention() -> None:
    weights = AttentionWeights(1, 1, 16, gated=True, rotates=True, norms=torch.ones(2, 16), eps=1e-6)
    _OPS.self_attention(torch.ones(2, 64), _ANGLES, _ANGLES, _OPS.attention_state(1, 16), weights)


def _delta_rule() -> None:
    one = torch.ones(1)
    weights = DeltaWeights(torch.ones(4, 48), one, one, torch.ones(16), torch.arange(1), 1, 16, 1e-6)
    _OPS.gated_delta(torch.ones(2, 66), weights, DeltaState(torch.zeros(3, 48), torch.zeros(1, 16, 16)))


EXERCISES: list[tuple[Callable[[], object], int]] = [
    (_small_steps, 5),
    (lambda: _OPS.matrix(_weights(Kind.F16))(_ROWS), 5),
    (lambda: _OPS.matrix(_weights(Kind.Q8_0))(_ROWS), 15),
    (lambda: _OPS.bulk_matrix(_weights(Kind.F16), None)(_ROWS), 5),
    (_attention, 10),
    (_delta_rule, 10),
]
"""Each with the seconds that its compiling roughly takes."""
