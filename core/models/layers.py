"""The parts of a forward pass that several families share."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from core.kernels import ops
from core.kernels.graph import Value
from core.kernels.ops import Rotary
from core.models.family import Colour, TextConfig
from core.models.weights import Weights


def gated_mlp(weights: Weights, x: Value, inner: int, activation: Callable[[Value], Value] = ops.silu) -> Value:
    gate, up = weights.linears(x, {"gate_proj": inner, "up_proj": inner})
    return weights.linear("down_proj", activation(gate) * up, x.width)


def feed_forward(config: TextConfig, weights: Weights, x: Value) -> Value:
    """One SwiGLU; or the experts that the router likes best, and a shared one behind a gate if there is one."""
    count, inner, shared = config.num_experts, config.moe_intermediate_size, config.shared_expert_intermediate_size
    if not count:
        return gated_mlp(weights, x, config.intermediate_size)
    scores, *shared_gate = weights.linears(x, {"gate": count} | ({"shared_expert_gate": 1} if shared else {}))
    routes = ops.route(scores, config.num_experts_per_tok, normalize=config.norm_topk_prob)
    experts, copies = weights / "experts", ops.dispatch(x, routes)
    gate, up = (experts.experts(name, copies, inner, count, routes) for name in ("gate_proj", "up_proj"))
    mixed = ops.combine(experts.experts("down_proj", ops.silu(gate) * up, x.width, count, routes), routes)
    return mixed + gated_mlp(weights / "shared_expert", x, shared) * ops.sigmoid(*shared_gate) if shared else mixed


@dataclass(frozen=True)
class EncoderLayer:
    """A layer in which every token sees every other. The fields are what a checkpoint calls its modules."""

    norm1: str
    qkv: tuple[str, ...]  # one fused projection, or three
    out: str
    norm2: str
    up: str
    down: str
    tanh: bool = True  # whether its GELU is the approximate one

    def __call__(self, weights: Weights, x: Value, *, heads: int, inner: int, rotary: Rotary | None = None) -> Value:
        projections = dict.fromkeys(self.qkv, 3 * x.width // len(self.qkv))
        parts = [y.heads(x.width // heads) for y in weights.linears(weights.layer_norm(self.norm1, x), projections)]
        q, k, v = parts if len(parts) == 3 else (parts[0][n * heads : (n + 1) * heads] for n in range(3))
        if rotary:
            q, k = ops.rope(q, rotary), ops.rope(k, rotary)
        x = x + weights.linear(self.out, ops.full_attention(q, k, v).flatten(), x.width)
        hidden = ops.gelu(weights.linear(self.up, weights.layer_norm(self.norm2, x), inner), tanh=self.tanh)
        return x + weights.linear(self.down, hidden, x.width)


def normalized(frames: np.ndarray, mean: Colour, deviation: Colour) -> np.ndarray:
    """Bytes [..., 3] as the numbers that a tower was trained on."""
    return (frames - 255 * np.array(mean, np.float32)) / (255 * np.array(deviation, np.float32))
