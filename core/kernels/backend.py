"""The operations that a model is written in. `TorchBackend` is their definition in code."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple, Protocol

import numpy as np
import torch
from torch import Tensor

from core.kernels.batch import Batch
from core.kernels.state import AttentionState, DeltaState
from core.weights.stored import Stored

Linear = Callable[[Tensor], Tensor]


class Matrix(Protocol):
    """A weight matrix, in whatever form its backend keeps it."""

    def __call__(self, x: Tensor) -> Tensor:
        """[tokens, columns] to [tokens, rows]."""

    def by_experts(self, x: Tensor, experts: int, chosen: Tensor) -> Tensor:
        """For a stack of `experts` equal matrices: token i goes through number `chosen[i]`, which is sorted."""

    def lookup(self, rows: Sequence[int]) -> Tensor:
        """The given rows themselves: an embedding."""

    def first_rows(self, count: int, *, fine: bool = False) -> Linear:
        """A smaller matrix in the same memory. One that is `fine` may take longer, to round its input less."""


class HeadShapes(NamedTuple):
    """Of a model's attention and delta layers. The defaults are small, for a quick check."""

    heads: int = 2
    key_heads: int = 1
    size: int = 64
    gated: bool = True
    delta_key_heads: int = 1
    delta_value_heads: int = 2
    delta_key_size: int = 64
    delta_value_size: int = 64


class Norm(NamedTuple):
    """An RMS norm."""

    weight: Tensor
    eps: float


@dataclass(frozen=True)
class MlpWeights:
    norm: Norm
    gate_up_proj: Linear
    down_proj: Linear


@dataclass(frozen=True)
class AttentionWeights:
    norm: Norm
    qkv_proj: Linear  # its rows are queries, then keys, then values
    o_proj: Linear
    head_norms: Tensor  # float32 [2, head size] for queries and keys; [0, head size] if they are not normed
    heads: int
    key_heads: int
    head_size: int
    gated: bool  # each head's query is followed by a gate for its output
    rotates: bool

    @property
    def projected_heads(self) -> int:
        return (2 * self.heads if self.gated else self.heads) + 2 * self.key_heads


class Mixer(Protocol):
    """The half of a layer that lets tokens see each other. It takes a whole batch, with one state for each request."""

    def new_state(self) -> AttentionState | DeltaState: ...

    def __call__(self, x: Tensor, batch: Batch, states: Sequence[Any]) -> Tensor:
        """x + mix(norm(x))."""


class AttentionBlock(Mixer, Protocol):
    def new_state(self) -> AttentionState: ...

    def remember(self, x: Tensor, batch: Batch, states: Sequence[AttentionState]) -> None:
        """Only add these tokens' keys and values to the states."""


@dataclass(frozen=True)
class DeltaWeights:
    """What a gated delta layer holds besides its projections. All are float32 but `key_head_of`."""

    conv: Tensor  # [taps, channels], the channels being queries, keys, values
    decay_rate: Tensor  # [value heads], -exp(A_log)
    dt_bias: Tensor  # [value heads]
    norm: Tensor  # [value size]
    key_head_of: Tensor  # [value heads], the key head that each one pairs with
    key_heads: int
    key_size: int
    eps: float

    @cached_property
    def arrays(self) -> tuple[np.ndarray, ...]:
        """Its tensors, in order, for the CPU kernels."""
        return tuple(x.numpy() for x in (self.conv, self.decay_rate, self.dt_bias, self.norm, self.key_head_of))

    def new_state(self) -> DeltaState:
        taps, channels = self.conv.shape
        return DeltaState(
            window=self.conv.new_zeros(taps - 1, channels),
            matrix=self.conv.new_zeros(len(self.decay_rate), self.key_size, len(self.norm)),
        )


@dataclass(frozen=True)
class DeltaBlockWeights:
    norm: Norm
    in_proj: Linear  # its rows are (q, k, v, z, b, a)
    out_proj: Linear
    rule: DeltaWeights


class Layer(NamedTuple):
    """Each half norms its input and adds its result to it, so that a backend can do all of a half in one go."""

    mixer: Mixer
    mlp: Linear


class Stack(Protocol):
    """Layers that follow each other on one device."""

    def __call__(self, x: Tensor, batch: Batch, states: Sequence[Sequence[Any]]) -> Tensor:
        """`states` is [layers][requests]. The inputs may lie on any device. The next call may overwrite the result."""


class Candidates(NamedTuple):
    """The likeliest tokens of each row of logits. No other token's logit is above the row's `floor`."""

    ids: np.ndarray  # [rows, candidates]
    logits: np.ndarray  # [rows, candidates]
    floor: np.ndarray  # [rows]


class Backend(Protocol):
    """Activations have the backend's `device` and `dtype`; norm weights and angles are float32."""

    @property
    def name(self) -> str:
        """As users are told it."""

    @property
    def device(self) -> torch.device: ...

    @property
    def dtype(self) -> torch.dtype: ...

    def matrix(self, *parts: Stored, bias: Tensor | None = None) -> Matrix:
        """The parts' rows stacked into one matrix: projections that share an input cost one call."""

    def bulk_matrix(self, stored: Stored, bias: Tensor | None) -> Linear:
        """A matrix that always meets many tokens at once, so that arithmetic bounds it rather than memory."""

    def bytes_for(self, stored: Stored) -> int:
        """The memory that `matrix` needs for this tensor."""

    def rms_norm(self, x: Tensor, weight: Tensor, eps: float) -> Tensor: ...

    def layer_norm(self, x: Tensor, weight: Tensor, bias: Tensor, eps: float) -> Tensor: ...

    def swiglu(self, gate_up: Tensor) -> Tensor:
        """SiLU of each row's first half, times its second half."""

    def gelu_tanh(self, x: Tensor) -> Tensor:
        """May overwrite `x`."""

    def rotary(self, x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        """Turn dimensions i and i + r of [tokens, heads, size] by the angles [tokens, r]; leave the rest."""

    def attention_state(self, heads: int, size: int) -> AttentionState: ...

    def attend(self, q: Tensor, k: Tensor, v: Tensor, state: AttentionState | None) -> Tensor:
        """Attention over [tokens, heads, size]: causal and appended to `state`, or all to all without one."""

    def attention_block(self, weights: AttentionWeights) -> AttentionBlock: ...

    def delta_block(self, weights: DeltaBlockWeights) -> Mixer: ...

    def mlp_block(self, weights: MlpWeights) -> Linear:
        """Computes x + down(swiglu(gate_up(norm(x))))."""

    def gated_delta(self, projected: Tensor, weights: DeltaWeights, state: DeltaState) -> Tensor:
        """Convolution, delta rule and gated norm over rows of (q, k, v, z, b, a). Advances `state`."""

    def stack(self, layers: Sequence[Layer]) -> Stack:
        """Of this backend's own blocks."""

    def candidates(self, logits: Tensor) -> Candidates | None:
        """Cuts logits down where they lie. None if the host may as well read them all."""
