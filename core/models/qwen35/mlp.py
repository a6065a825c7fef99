"""What a layer does to each token alone: one SwiGLU, or a few chosen from many."""

import torch
from torch import Tensor

from core.models.qwen35.checkpoint import Weights
from core.models.qwen35.config import TextConfig


class Mlp:
    def __init__(self, weights: Weights) -> None:
        self.ops = weights.backend
        self.gate_up_proj, self.down_proj = weights.matrix("gate_proj", "up_proj"), weights.matrix("down_proj")

    def __call__(self, x: Tensor) -> Tensor:
        return self.down_proj(self.ops.swiglu(self.gate_up_proj(x)))


class Experts:
    """Each token goes to the experts that the router likes best, and to a shared one behind a gate."""

    def __init__(self, config: TextConfig, weights: Weights) -> None:
        self.active = config.num_experts_per_tok
        self.router = weights.matrix("gate", "shared_expert_gate")
        self.experts = [Mlp(weights / "experts" / number) for number in range(config.num_experts)]
        self.shared_expert = Mlp(weights / "shared_expert")

    def __call__(self, x: Tensor) -> Tensor:
        scores, shared_gate = self.router(x).tensor_split([-1], 1)
        best, chosen = scores.float().topk(self.active)  # [tokens, active]
        chosen, order = chosen.flatten().sort(stable=True)  # so that each expert runs once, on all of its tokens
        used, counts = (found.tolist() for found in chosen.unique_consecutive(return_counts=True))
        inputs = x[order // self.active].split_with_sizes(counts)
        results = x.new_empty(len(order), x.shape[1])
        results[order] = torch.cat([self.experts[expert](rows) for expert, rows in zip(used, inputs, strict=True)])
        mixed = (results.view(len(x), self.active, -1) * best.softmax(-1).to(x.dtype)[..., None]).sum(1)
        return mixed + shared_gate.sigmoid() * self.shared_expert(x)
