"""Qwen3.5, dense or with experts: three layers in four are a gated delta rule, and the fourth is gated attention."""

from collections.abc import Callable, Mapping
from typing import Any, Literal

import numpy as np
from pydantic import PositiveInt

from core.kernels import ops
from core.kernels.backend import Span
from core.kernels.graph import Value
from core.kernels.state import Array, LayerState, to_numpy
from core.models import formats, qwen_files, qwen_vision
from core.models.family import (
    CHATML_ENDS,
    Checkpoint,
    Family,
    Sixteens,
    TextConfig,
)
from core.models.layers import feed_forward
from core.models.weights import Weights
from core.request.groups import THINKING_LEVELS, Thinking
from core.sampling.defaults import QWEN, Defaults, card_row
from core.system.paths import ASSETS
from core.weights.folder import Folder
from core.weights.gguf_file import GgufFile
from core.weights.lora import LowRank
from core.weights.stored import Stored


class Qwen35Config(qwen_vision.MropeConfig, frozen=True):
    layer_types: tuple[Literal["linear_attention", "full_attention"], ...]

    linear_num_key_heads: PositiveInt
    linear_num_value_heads: PositiveInt
    linear_key_head_dim: Sixteens
    linear_value_head_dim: Sixteens
    linear_conv_kernel_dim: PositiveInt
    tiled_value_heads: bool = False
    """A GGUF orders value heads so that head h pairs with key head h mod K. A checkpoint groups them by key head."""

    def in_own_order(self, module: str, change: LowRank) -> LowRank:
        """A GGUF lists value heads by their place in a key head's group first."""
        keys = self.linear_num_key_heads
        down, up = change

        def reordered(rows: np.ndarray) -> np.ndarray:
            by_head = rows.reshape(keys, self.linear_num_value_heads // keys, -1, rows.shape[1])
            return by_head.swapaxes(0, 1).reshape(rows.shape)

        match module.partition(".linear_attn.")[2] if self.tiled_value_heads else "":
            case "in_proj_qkv":
                first = 2 * keys * self.linear_key_head_dim
                return LowRank(down, np.vstack([up[:first], reordered(up[first:])]))
            case "in_proj_z" | "in_proj_a" | "in_proj_b":
                return LowRank(down, reordered(up))
            case "out_proj":
                return LowRank(reordered(down.T).T, up)
        return change


def forward(config: Qwen35Config, weights: Weights, x: Value) -> Value:
    for number, kind in enumerate(config.layer_types):
        x = layer(config, weights / "layers" / number, x, kind)
    return weights.rms_norm("norm", x)


def layer(config: Qwen35Config, weights: Weights, x: Value, kind: str) -> Value:
    mixer, module = (delta_net, "linear_attn") if kind == "linear_attention" else (attention, "self_attn")
    x = x + mixer(config, weights / module, weights.rms_norm("input_layernorm", x))
    return x + feed_forward(config, weights / "mlp", weights.rms_norm("post_attention_layernorm", x))


def attention(config: Qwen35Config, weights: Weights, x: Value) -> Value:
    q, gate, k, v, cache = attention_heads(config, weights, x)
    return weights.linear("o_proj", (ops.attention(q, k, v, cache) * ops.sigmoid(gate)).flatten(), x.width)


def attention_heads(config: Qwen35Config, weights: Weights, x: Value) -> tuple[Value, Value, Value, Value, ops.KvCache]:
    """`q_proj` has double rows: each head's query, and then a gate for its output."""
    rows = config.qkv_rows | {"q_proj": 2 * config.qkv_rows["q_proj"]}
    queries, k, v = (y.heads(config.head_dim) for y in weights.linears(x, rows))
    q = ops.rope(weights.rms_norm("q_norm", queries[0::2]), config.rotary)
    k = ops.rope(weights.rms_norm("k_norm", k), config.rotary)
    return q, queries[1::2], k, v, ops.KvCache.of(weights.prefix, k)


def delta_net(config: Qwen35Config, weights: Weights, x: Value, gate: Callable[[Value], Value] = ops.silu) -> Value:
    memory = ops.DeltaMemory(
        name=weights.prefix,
        key_heads=config.linear_num_key_heads,
        key_size=config.linear_key_head_dim,
        value_heads=(heads := config.linear_num_value_heads),
        value_size=config.linear_value_head_dim,
        taps=config.linear_conv_kernel_dim,
        tiled=config.tiled_value_heads,
    )
    rows = {"qkv": memory.channels, "z": heads * memory.value_size, "b": heads, "a": heads}
    qkv, z, b, a = weights.linears(x, {f"in_proj_{name}": count for name, count in rows.items()})
    conv = weights.transposed("conv1d.weight", memory.channels, memory.taps)
    decay_rate, dt_bias = weights.vector("decay_rate", heads), weights.vector("dt_bias", heads)
    recalled = weights.rms_norm("norm", ops.gated_delta(qkv, b, a, conv, decay_rate, dt_bias, memory))
    return weights.linear("out_proj", gate(z) * recalled.flatten(), x.width)


class MultiTokenHead:
    """Multi-token prediction: one more layer, which guesses the token after next."""

    COMMON_TOKENS = 32768  # the lowest ids. The whole output head would cost a third of a step for each draft.
    SURE_ENOUGH = 0.6
    LONGEST = 4

    def __init__(self, config: Qwen35Config, weights: Weights, vocabulary: int) -> None:
        mtp, width = weights / "mtp", config.hidden_size
        own = mtp / "layers" / 0

        def joined(embedding: Value, hidden: Value) -> Value:
            normed = mtp.rms_norm("pre_fc_norm_embedding", embedding), mtp.rms_norm("pre_fc_norm_hidden", hidden)
            return mtp.linear("fc", ops.concat(*normed), width)

        def guess(embedding: Value, hidden: Value) -> tuple[Value, Value]:
            hidden = mtp.rms_norm("norm", layer(config, own, joined(embedding, hidden), "full_attention"))
            return hidden, weights.head(hidden, config.vocab_size, min(self.COMMON_TOKENS, vocabulary))

        def remember(embedding: Value, hidden: Value) -> Value:
            x = own.rms_norm("input_layernorm", joined(embedding, hidden))
            return ops.store(*attention_heads(config, own / "self_attn", x)[2:])

        self._embedding = weights.embedding("embed_tokens", config.vocab_size, width)
        self._cache = (own / "self_attn").prefix
        self._guess = weights.record(guess, width, width)
        self.remember = weights.record(remember, width, width)

    def draft(
        self, states: Mapping[str, LayerState], hidden: Array, position: int, token: int, count: int
    ) -> list[int]:
        """For as long as the head is sure of them."""
        tokens = [token]
        for ahead in range(min(count, self.LONGEST)):
            embedding, positions = self._embedding.lookup(tokens[-1:]), np.full((1, 3), position + ahead)
            hidden, logits = self._guess(embedding, hidden, positions=positions, spans=[Span(1, states)])
            scores = to_numpy(logits)[0].astype(np.float32)
            if 1 / np.exp(scores - scores.max()).sum() < self.SURE_ENOUGH:
                break
            tokens.append(int(scores.argmax()))
        states[self._cache].rewind(min(len(tokens), count, self.LONGEST))
        return tokens[1:]


# Safetensors

_IMPLEMENTED: formats.Implemented = {
    "mrope_interleaved": [True],
    "attention_bias": [False],
    "attn_output_gate": [True],
    "output_gate_type": ["swish", "silu"],
}


def read_folder(folder: Folder) -> Checkpoint:
    text = _folder_text_config(formats.folder_settings(folder.config, _IMPLEMENTED))
    found = formats.folder_tensors(folder, text.num_experts)
    # A conversion for MLX has turned the convolutions, and added the 1 to the norms.
    turned = {
        name: x.reshaped(text.linear_conv_kernel_dim)
        for name, x in found.items()
        if "conv1d" in name and x.columns == 1
    }
    tensors = dict((name, x) if turned and "norm" in name else settled(name, x) for name, x in (found | turned).items())
    return qwen_files.from_folder(folder, text, tensors)


def _folder_text_config(settings: formats.Settings) -> Qwen35Config:
    interval = settings.get("full_attention_interval", 4)
    kinds = settings.get("layer_types") or _layer_types(settings.get("num_hidden_layers", 0), interval)
    rotary_dim = int(settings.get("head_dim", 0) * settings.get("partial_rotary_factor", 0.25))
    derived = {"layer_types": kinds, "num_hidden_layers": len(kinds), "rotary_dim": rotary_dim}
    return Qwen35Config.model_validate({**settings, **derived})


def settled(name: str, tensor: Stored) -> tuple[str, Stored]:
    """The checkpoint's norms scale by 1 + weight, except the delta rule's and the vision tower's."""
    if name.endswith("A_log"):
        return name.replace("A_log", "decay_rate"), Stored.of(-np.exp(tensor.floats()))
    if "norm" in name and not name.startswith("visual.") and not name.endswith("linear_attn.norm.weight"):
        return name, Stored.of(1 + tensor.floats())
    return name, tensor


def _layer_types(count: int, interval: int) -> list[str]:
    layers = range(min(count, 1025))  # past what a config may have, so that a damaged count costs no memory
    return ["linear_attention" if (number + 1) % max(interval, 1) else "full_attention" for number in layers]


# GGUF

_DELTA = "layers.{}.linear_attn"
_TEXT_NAMES = {
    **formats.TEXT_NAMES,
    **formats.modules(
        {
            "blk.{}.post_attention_norm": "layers.{}.post_attention_layernorm",
            "blk.{}.attn_qkv": f"{_DELTA}.in_proj_qkv",
            "blk.{}.attn_gate": f"{_DELTA}.in_proj_z",
            "blk.{}.ssm_alpha": f"{_DELTA}.in_proj_a",
            "blk.{}.ssm_beta": f"{_DELTA}.in_proj_b",
            "blk.{}.ssm_conv1d": f"{_DELTA}.conv1d",
            "blk.{}.ssm_norm": f"{_DELTA}.norm",
            "blk.{}.ssm_out": f"{_DELTA}.out_proj",
            "blk.{}.nextn.eh_proj": "mtp.fc",
            "blk.{}.nextn.enorm": "mtp.pre_fc_norm_embedding",
            "blk.{}.nextn.hnorm": "mtp.pre_fc_norm_hidden",
            "blk.{}.nextn.shared_head_norm": "mtp.norm",
        }
    ),
    "blk.{}.ssm_a": f"{_DELTA}.decay_rate",
    "blk.{}.ssm_dt.bias": f"{_DELTA}.dt_bias",
    "blk.{}.ssm_dt": f"{_DELTA}.dt_bias",  # as Ollama calls it
}
_DELTA_SETTINGS = {
    "linear_num_key_heads": "ssm.group_count",
    "linear_num_value_heads": "ssm.time_step_rank",
    "linear_key_head_dim": "ssm.state_size",
    "linear_conv_kernel_dim": "ssm.conv_kernel",
}
_OTHER_KEYS = (
    "ssm.inner_size",
    "ssm.v_head_reordered",
    "rope.dimension_sections",
    "nextn_predict_layers",
    "full_attention_interval",
    "attention.recurrent_layers",
)


def read_gguf(file: GgufFile, mmproj: GgufFile | None) -> Checkpoint:
    language = qwen_files.language_part(file)
    text = _gguf_text_config(language)
    tensors = _with_draft_head(formats.renamed(language.tensors, _TEXT_NAMES), text.num_hidden_layers)
    return qwen_files.from_gguf(file, mmproj, text, tensors)


def _gguf_text_config(file: GgufFile) -> Qwen35Config:
    architecture = file.architecture
    metadata = file.under(f"{file.architecture}.")
    settings = formats.gguf_settings(file, [*_DELTA_SETTINGS.values(), *_OTHER_KEYS])
    settings |= {name: file.need(f"{architecture}.{key}") for name, key in _DELTA_SETTINGS.items()}
    layers = settings["num_hidden_layers"] - metadata.get("nextn_predict_layers", 0)
    kinds = _layer_types(layers, metadata.get("full_attention_interval", 4))
    if recurrent := metadata.get("attention.recurrent_layers"):
        kinds = ["linear_attention" if flag else "full_attention" for flag in recurrent[:layers]]
    values = file.need(f"{architecture}.ssm.inner_size")
    derived = {
        "layer_types": kinds,
        "num_hidden_layers": len(kinds),
        "mrope_section": file.need(f"{architecture}.rope.dimension_sections")[:3],
        "linear_value_head_dim": values // max(settings["linear_num_value_heads"], 1),
        "tiled_value_heads": metadata.get("ssm.v_head_reordered", True),
    }
    return Qwen35Config.model_validate(settings | derived)


def _with_draft_head(tensors: Mapping[str, Stored], layers: int) -> dict[str, Stored]:
    """The block after the last layer is the draft head's. Its other tensors, if any, are copies of the model's."""
    return {
        name.replace(f"layers.{layers}.", "mtp.layers.0.", 1): tensor
        for name, tensor in tensors.items()
        if not name.startswith(f"blk.{layers}.nextn.")
    }


# What Qwen's model cards and templates ask of a caller

SMALL = Defaults(
    thinking=card_row(1.0, 0.95, presence_penalty=1.5),
    plain=card_row(1.0, 1.0, presence_penalty=2.0),
    thinking_with_media=card_row(0.6, 0.95),
    plain_with_media=card_row(0.7, 0.8, presence_penalty=1.5),
    thinking_with_tools=QWEN.thinking_with_tools,
    plain_with_tools=QWEN.plain_with_tools,
)
SMALL_SHAPES = {(24, 1024), (24, 2048)}  # layers and width of the 0.8B and the 2B


def sampling(config: TextConfig) -> Defaults:
    return SMALL if (config.num_hidden_layers, config.hidden_size) in SMALL_SHAPES else QWEN


def template_defaults(thinking: Thinking) -> dict[str, Any]:
    """Left alone, Qwen3.8's template keeps every earlier thought and asks for the longest thinking, budget or not."""
    variables: dict[str, Any] = {"preserve_thinking": False}
    budget = thinking.reasoning_budget_tokens
    if budget is not None and budget >= 0:
        variables["reasoning_effort"] = "low" if budget <= (THINKING_LEVELS["Brief"] or 0) else "medium"
    return variables


FAMILY = Family(
    name="Qwen3.5",
    model_types=("qwen3_5", "qwen3_5_text", "qwen3_5_moe", "qwen3_5_moe_text"),
    architectures=("qwen35", "qwen35moe"),
    read_folder=read_folder,
    read_gguf=read_gguf,
    forward=forward,
    end_tokens=CHATML_ENDS,
    sampling=sampling,
    vision=qwen_vision.VISION,
    draft_head=MultiTokenHead,
    spare_template=str(ASSETS / "templates" / "qwen3_5.jinja"),
    template_defaults=template_defaults,
)
