"""What a layer does to each token alone: one SwiGLU, or a few chosen from many."""

import torch
from torch import Tensor

from core.kernels.backend import Linear, MlpWeights
from core.models.layers.config import TextConfig
from core.models.layers.weights import Weights


def mlp_block(config: TextConfig, layer: Weights) -> Linear:
    """The second half of a layer: x + mlp(norm(x))."""
    ops = layer.backend
    mlp = layer / "mlp"
    norm = layer.norm("post_attention_layernorm", config.rms_norm_eps)
    if not config.num_experts:
        return ops.mlp_block(MlpWeights(norm, mlp.matrix("gate_proj", "up_proj"), mlp.matrix("down_proj")))
    experts = Experts(config, mlp)
    return lambda x: x + experts(ops.rms_norm(x, *norm))


class SharedExpert:
    def __init__(self, weights: Weights) -> None:
        self.ops = weights.backend
        self.gate_up_proj = weights.matrix("gate_proj", "up_proj")
        self.down_proj = weights.matrix("down_proj")

    def __call__(self, x: Tensor) -> Tensor:
        return self.down_proj(self.ops.swiglu(self.gate_up_proj(x)))


class Experts:
    """Each token goes to the experts that the router likes best, and to a shared one behind a gate if there is one."""

    def __init__(self, config: TextConfig, weights: Weights) -> None:
        self.ops = weights.backend
        self.count = config.num_experts
        self.active = config.num_experts_per_tok
        self.shares_add_up = config.norm_topk_prob
        self.shared_expert = SharedExpert(weights / "shared_expert") if config.shared_expert_intermediate_size else None
        self.router = weights.matrix("gate", "shared_expert_gate") if self.shared_expert else weights.matrix("gate")
        self.gate_proj, self.up_proj, self.down_proj = (
            weights.matrix(*(f"experts.{number}.{name}_proj" for number in range(self.count)))
            for name in ("gate", "up", "down")
        )

    def __call__(self, x: Tensor) -> Tensor:
        scores, shared_gate = self.router(x).tensor_split([self.count], 1)
        shares, chosen = scores.float().softmax(-1).topk(self.active)  # [tokens, active]
        if self.shares_add_up:
            shares = shares / shares.sum(-1, keepdim=True)
        chosen, order = chosen.flatten().sort(stable=True)  # so that each expert runs once, on all of its tokens
        inputs = x[order // self.active]
        routes = (self.count, chosen)
        gate_up = torch.cat([matrix.by_experts(inputs, *routes) for matrix in (self.gate_proj, self.up_proj)], 1)
        results = torch.empty_like(inputs)
        results[order] = self.down_proj.by_experts(self.ops.swiglu(gate_up), *routes)
        mixed = (results.view(len(x), self.active, -1) * shares.to(x.dtype)[..., None]).sum(1)
        return mixed + shared_gate.sigmoid() * self.shared_expert(x) if self.shared_expert else mixed
