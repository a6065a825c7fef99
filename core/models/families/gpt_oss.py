"""gpt-oss: every other layer sees only a short window, attention has sinks, and the experts have biases and clamps."""

from typing import Any

from pydantic import PositiveFloat, PositiveInt

from core.kernels import ops
from core.kernels.graph import Value
from core.models import formats
from core.models.family import Checkpoint, Family, TextConfig
from core.models.weights import Weights
from core.request.groups import THINKING_LEVELS, Thinking
from core.sampling.defaults import NEUTRAL, Defaults
from core.weights.folder import Folder
from core.weights.gguf_file import GgufFile
from core.weights.stored import Stored


class GptOssConfig(TextConfig, frozen=True):
    biased: frozenset[str] = frozenset({"q_proj", "k_proj", "v_proj", "o_proj", "gate"})
    sliding_layers: frozenset[int]
    sliding_window: PositiveInt = 128
    swiglu_alpha: PositiveFloat = 1.702
    swiglu_limit: PositiveFloat = 7


def forward(config: GptOssConfig, weights: Weights, x: Value) -> Value:
    for number in range(config.num_hidden_layers):
        layer = weights / "layers" / number
        window = config.sliding_window if number in config.sliding_layers else 0
        x = x + attention(config, layer / "self_attn", layer.rms_norm("input_layernorm", x), window)
        x = x + experts(config, layer / "mlp", layer.rms_norm("post_attention_layernorm", x))
    return weights.rms_norm("norm", x)


def attention(config: GptOssConfig, weights: Weights, x: Value, window: int) -> Value:
    q, k, v = (y.heads(config.head_dim) for y in weights.linears(x, config.qkv_rows))
    cache = ops.KvCache(weights.prefix, config.num_key_value_heads, config.head_dim, window)
    sinks = weights.vector("sinks", config.num_attention_heads)
    attended = ops.attention(ops.rope(q, config.rotary), ops.rope(k, config.rotary), v, cache, sinks=sinks)
    return weights.linear("o_proj", attended.flatten(), x.width)


def experts(config: GptOssConfig, weights: Weights, x: Value) -> Value:
    count, limit, alpha = config.num_experts, config.swiglu_limit, config.swiglu_alpha
    routes = ops.route(weights.linear("gate", x, count), config.num_experts_per_tok, normalize=True)
    own = weights / "experts"

    def linear(module: str, y: Value, rows: int) -> Value:
        return own.expert_rows(f"{module}_bias", rows, count, routes) + own.experts(module, y, rows, count, routes)

    copies = ops.dispatch(x, routes)
    gate, up = (linear(module, copies, config.moe_intermediate_size) for module in ("gate_proj", "up_proj"))
    hidden = ops.silu(ops.clamp(gate, high=limit) * alpha) * ((ops.clamp(up, -limit, limit) + 1) * (1 / alpha))
    return ops.combine(linear("down_proj", hidden, x.width), routes)


# Files

_TEXT_NAMES = {
    **formats.TEXT_NAMES,
    "blk.{}.post_attention_norm.weight": "layers.{}.post_attention_layernorm.weight",
    "blk.{}.attn_sinks.weight": "layers.{}.self_attn.sinks",
    **{f"blk.{{}}.ffn_{x}_exps.bias": f"layers.{{}}.mlp.experts.{x}_proj_bias" for x in ("gate", "up", "down")},
}


def read_folder(folder: Folder) -> Checkpoint:
    settings = {"rope_theta": 150_000} | formats.folder_settings(folder.config, {"attention_bias": [True]})
    derived = {"num_experts": settings["num_local_experts"], "moe_intermediate_size": settings["intermediate_size"]}
    text = _config(settings | derived)
    tensors: dict[str, Stored] = {}
    found = {name.replace(".mlp.router.", ".mlp.gate."): x for name, x in formats.folder_tensors(folder).items()}
    is_settled = "layers.0.mlp.experts.gate_proj" in found  # as in a conversion for MLX
    for name, tensor in found.items():
        tensors |= {name: tensor} if is_settled else _settled(name, tensor, text.num_experts)
    return Checkpoint(text, None, formats.split_experts(tensors, text.num_experts))


def _settled(name: str, tensor: Stored, experts: int) -> dict[str, Stored]:
    """A checkpoint interleaves the gates' rows with the others, and keeps experts that are not quantized transposed."""
    if name.endswith("_proj") and tensor.kind.name != "MXFP4":
        tensor = tensor.transposed(experts)
    if "gate_up_proj" not in name:
        return {name: tensor}
    if name.endswith("_bias"):
        halves = [Stored.of(tensor.floats()[:, first::2]) for first in (0, 1)]
    else:
        halves = [tensor.every_other(first) for first in (0, 1)]
    return {name.replace("gate_up", kind): half for kind, half in zip(("gate", "up"), halves, strict=True)}


def read_gguf(file: GgufFile, mmproj: GgufFile | None) -> Checkpoint:
    """No key says that YaRN's ramp is not rounded, as the published configs do."""
    settings = formats.gguf_settings(file, ["attention.sliding_window"])
    text = _config(settings | {"sliding_window": file.need("gpt-oss.attention.sliding_window"), "truncate": False})
    return Checkpoint(text, None, formats.split_experts(formats.renamed(file.tensors, _TEXT_NAMES), text.num_experts))


def _config(settings: dict[str, Any]) -> GptOssConfig:
    kinds = settings.get("layer_types") or ["sliding_attention", "full_attention"] * 512
    sliding = [number for number, kind in enumerate(kinds) if kind == "sliding_attention"]
    return GptOssConfig.model_validate(settings | {"sliding_layers": sliding, "rotary_dim": settings["head_dim"]})


def template_defaults(thinking: Thinking) -> dict[str, Any]:
    """The model is told how hard to think, so that a thought tends to end within its budget."""
    budget = thinking.reasoning_budget_tokens
    if thinking.enable_thinking is False or (budget is not None and 0 <= budget <= (THINKING_LEVELS["Brief"] or 0)):
        return {"reasoning_effort": "low"}
    return {"reasoning_effort": "high"} if budget == THINKING_LEVELS["Long"] else {}


FAMILY = Family(
    name="gpt-oss",
    model_types=("gpt_oss",),
    architectures=("gpt-oss",),
    read_folder=read_folder,
    read_gguf=read_gguf,
    forward=forward,
    end_tokens=("<|return|>", "<|call|>"),
    sampling=lambda config: Defaults(thinking=NEUTRAL, plain=NEUTRAL),
    template_defaults=template_defaults,
    overflows_float16=True,
)
