"""Llama's layers, and the models that vary them: SmolLM2 and 3, Llama 3, Qwen2.5, and Qwen3 dense or with experts."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from core.kernels import ops
from core.kernels.graph import Value
from core.models import formats
from core.models.family import CHATML_ENDS, Checkpoint, Family, TextConfig
from core.models.layers import feed_forward
from core.models.weights import Weights
from core.reply.format import BARE_JSON_CALLS, JSON_CALLS
from core.request.errors import NotNativeError
from core.sampling.defaults import Defaults, card_row
from core.weights.folder import Folder
from core.weights.gguf_file import GgufFile


class LlamaConfig(TextConfig, frozen=True):
    norms_queries_and_keys: bool = False
    layers_without_rotary: frozenset[int] = frozenset()


def forward(config: LlamaConfig, weights: Weights, x: Value) -> Value:
    for number in range(config.num_hidden_layers):
        layer = weights / "layers" / number
        rotates = number not in config.layers_without_rotary
        x = x + attention(config, layer / "self_attn", layer.rms_norm("input_layernorm", x), rotates=rotates)
        x = x + feed_forward(config, layer / "mlp", layer.rms_norm("post_attention_layernorm", x))
    return weights.rms_norm("norm", x)


def attention(config: LlamaConfig, weights: Weights, x: Value, *, rotates: bool) -> Value:
    q, k, v = (y.heads(config.head_dim) for y in weights.linears(x, config.qkv_rows))
    if config.norms_queries_and_keys:
        q, k = weights.rms_norm("q_norm", q), weights.rms_norm("k_norm", k)
    if rotates:
        q, k = ops.rope(q, config.rotary), ops.rope(k, config.rotary)
    attended = ops.attention(q, k, v, ops.KvCache.of(weights.prefix, k))
    return weights.linear("o_proj", attended.flatten(), x.width)


# Files

_IMPLEMENTED: formats.Implemented = {
    "rope_interleaved": [False],
    "partial_rotary_factor": [1],
    "use_sliding_window": [False],
}
_ATTENTION = ("q_proj", "k_proj", "v_proj", "o_proj")
_MLP = ("gate_proj", "up_proj", "down_proj")


@dataclass(frozen=True)
class Readers:
    """The fields are what a family's files leave unsaid."""

    defaults: Mapping[str, Any] = field(default_factory=dict)
    """What transformers takes for a key that a config.json leaves out."""
    always_biased: tuple[str, ...] = ()
    norms_queries_and_keys: bool = False
    has_layers_without_rotary: bool = False
    permuted_in_gguf: bool = False
    """Whether llama.cpp's converter interleaves the halves of each query and key."""

    def read_folder(self, folder: Folder) -> Checkpoint:
        config = self.folder_config(folder)
        tied = self.defaults.get("tie_word_embeddings", False)
        return Checkpoint(config, None, formats.folder_tensors(folder, config.num_experts, tied_by_default=tied))

    def folder_config(self, folder: Folder) -> LlamaConfig:
        settings = {**self.defaults, **formats.folder_settings(folder.config, _IMPLEMENTED)}
        if other := set(settings.get("layer_types", ())) - {"full_attention"}:
            raise NotNativeError(f"layer_types has {min(other)}")
        if settings.get("sliding_window") and settings.get("use_sliding_window", True):
            raise NotNativeError(f"sliding_window is {settings['sliding_window']}")
        if "num_local_experts" in settings:
            settings["num_experts"] = settings["num_local_experts"]
        biased = list(self.always_biased)
        biased += _ATTENTION if settings.get("attention_bias") else ()
        biased += _MLP if settings.get("mlp_bias") else ()
        return self._config(settings | {"biased": biased})

    def read_gguf(self, file: GgufFile, mmproj: GgufFile | None = None) -> Checkpoint:
        tensors = formats.renamed(file.tensors, formats.TEXT_NAMES)
        settings = {"rope_theta": 10000} | formats.gguf_settings(file)
        settings["biased"] = {name.split(".")[-2] for name in tensors if name.endswith("_proj.bias")}
        if "expert_feed_forward_length" not in file.under(f"{file.architecture}.") and settings.get("num_experts"):
            settings["moe_intermediate_size"] = settings.get("intermediate_size")
        if factors := tensors.pop("rope_freqs.weight", None):
            settings["rope_factors"] = factors.floats().ravel().tolist()
        config = self._config(settings)
        if self.permuted_in_gguf:
            tensors = formats.unpermuted(tensors, config.head_dim)
        return Checkpoint(config, None, formats.split_experts(tensors, config.num_experts))

    def _config(self, settings: dict[str, Any]) -> LlamaConfig:
        heads = settings.get("num_attention_heads") or 1
        settings.setdefault("num_key_value_heads", heads)
        settings.setdefault("head_dim", settings.get("hidden_size", 0) // heads)
        settings.setdefault("rotary_dim", settings["head_dim"])
        config = LlamaConfig.model_validate(settings | {"norms_queries_and_keys": self.norms_queries_and_keys})
        if not self.has_layers_without_rotary:
            return config
        interval = settings.get("no_rope_layer_interval", 4)
        layers = range(config.num_hidden_layers)
        rotates = settings.get("no_rope_layers") or [(number + 1) % interval for number in layers]  # 0 means none
        return config.model_copy(update={"layers_without_rotary": {n for n, flag in enumerate(rotates) if not flag}})

    def family(self, name: str, model_type: str, end_tokens: tuple[str, ...], **others: Any) -> Family:
        """A GGUF's architecture is the model type without its underscores."""
        types = (model_type,), (model_type.replace("_", ""),)
        others.setdefault("reply_format", JSON_CALLS)
        return Family(name, *types, self.read_folder, self.read_gguf, forward, end_tokens, **others)


LLAMA = Readers({"num_attention_heads": 32, "rms_norm_eps": 1e-6, "rope_theta": 10000}, permuted_in_gguf=True)


_FULL_ATTENTION = {"use_sliding_window": False}
_QWEN3_SAMPLING = Defaults(thinking=card_row(0.6, 0.95), plain=card_row(0.7, 0.8))
_SMOLLM3_SAMPLING = Defaults(thinking=card_row(0.6, 0.95), plain=card_row(0.6, 0.95))
_SMOLLM3 = Readers(
    _FULL_ATTENTION | {"tie_word_embeddings": True}, has_layers_without_rotary=True, permuted_in_gguf=True
)
_QWEN2 = Readers(_FULL_ATTENTION, always_biased=("q_proj", "k_proj", "v_proj"))
_QWEN3 = Readers(_FULL_ATTENTION | {"head_dim": 128}, norms_queries_and_keys=True)
_QWEN3_MOE = Readers(_FULL_ATTENTION | {"norm_topk_prob": False}, norms_queries_and_keys=True)

FAMILIES = (
    LLAMA.family("Llama", "llama", ("<|eot_id|>", "<|eom_id|>", "<|im_end|>"), reply_format=BARE_JSON_CALLS),
    _SMOLLM3.family("SmolLM3", "smollm3", ("<|im_end|>",), sampling=lambda _: _SMOLLM3_SAMPLING),
    _QWEN2.family("Qwen2.5", "qwen2", CHATML_ENDS),
    _QWEN3.family("Qwen3", "qwen3", CHATML_ENDS, sampling=lambda _: _QWEN3_SAMPLING),
    _QWEN3_MOE.family("Qwen3 MoE", "qwen3_moe", CHATML_ENDS, sampling=lambda _: _QWEN3_SAMPLING),
)
