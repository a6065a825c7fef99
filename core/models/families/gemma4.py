"""Gemma 4: Gemma 3's sliding layers, with wider heads in the others, and by its size more.

The small sizes give each layer an embedding of its own, and their later layers read the earlier ones' keys and values.
The large ones use keys as values, and one has experts beside its MLP. The unified one sees without a tower.
"""

import math
import re
from collections.abc import Generator, Mapping, Sequence
from dataclasses import replace
from functools import cached_property, partial
from typing import Any, Literal, Self

import numpy as np
from pydantic import BaseModel, NonNegativeInt, PositiveFloat, PositiveInt, model_validator

from core.kernels import ops
from core.kernels.graph import Value
from core.kernels.state import Array, to_numpy
from core.media.pixels import Size
from core.models import formats, rope_scaling
from core.models.family import Checkpoint, Embedded, Family, Lookup, SideInput, TextConfig, Vision
from core.models.frames import ResizingProcessor, require_tokens
from core.models.layers import gated_mlp
from core.models.weights import Weights
from core.prompt.segments import Media
from core.prompt.tokenizer import Tokenizer
from core.request.errors import NotNativeError
from core.request.groups import Sampling
from core.sampling.defaults import NEUTRAL, Defaults
from core.weights.folder import Folder
from core.weights.gguf_file import GgufFile
from core.weights.mmproj import projector_type
from core.weights.stored import Stored

SLIDING, FULL = "sliding_attention", "full_attention"
gelu = partial(ops.gelu, tanh=True)


class Gemma4Config(TextConfig, frozen=True):
    """The heads and the rotary settings that all families have are those of the layers that see everything."""

    layer_types: tuple[Literal["sliding_attention", "full_attention"], ...]
    sliding_window: PositiveInt
    local_head_dim: PositiveInt
    local_key_value_heads: PositiveInt
    local_rope_theta: PositiveFloat
    attention_k_eq_v: bool = False  # in the layers that see everything
    num_kv_shared_layers: NonNegativeInt = 0
    use_double_wide_mlp: bool = False  # in those layers
    hidden_size_per_layer_input: NonNegativeInt = 0
    vocab_size_per_layer_input: NonNegativeInt = 0
    final_logit_softcapping: PositiveFloat | None = None

    @model_validator(mode="after")
    def _layers_are_consistent(self) -> Self:
        if self.num_attention_heads % self.local_key_value_heads or self.local_head_dim % 2:
            raise ValueError("the sliding layers' heads do not divide evenly")
        if len(self.layer_types) != self.num_hidden_layers or not 0 < self.first_shared <= self.num_hidden_layers:
            raise ValueError("layer_types or num_kv_shared_layers does not fit num_hidden_layers")
        if set(self.layer_types[: self.first_shared]) != set(self.layer_types):
            raise ValueError("a layer shares keys and values that no earlier one makes")
        return self

    @property
    def first_shared(self) -> int:
        return self.num_hidden_layers - self.num_kv_shared_layers

    @cached_property
    def local_rotary(self) -> ops.Rotary:
        return ops.Rotary(ops.frequencies(self.local_rope_theta, self.local_head_dim))

    def cache_of(self, number: int) -> ops.KvCache:
        """A layer that makes none reads that of the last one of its kind that does."""
        kind = self.layer_types[number]
        maker = max(n for n in range(min(number + 1, self.first_shared)) if self.layer_types[n] == kind)
        name = f"layers.{maker}.self_attn."
        if kind == SLIDING:
            return ops.KvCache(name, self.local_key_value_heads, self.local_head_dim, self.sliding_window)
        return ops.KvCache(name, self.num_key_value_heads, self.head_dim, strictly_causal=True)

    def logits(self, x: Value) -> Value:
        return ops.tanh(x * (1 / cap)) * cap if (cap := self.final_logit_softcapping) else x


def forward(config: Gemma4Config, weights: Weights, x: Value, per_layer: Value | None = None) -> Value:
    x = x * math.sqrt(x.width)
    size = config.hidden_size_per_layer_input
    if per_layer:
        projected = weights.linear("per_layer_model_projection", x, per_layer.width) * x.width**-0.5
        projected = weights.rms_norm("per_layer_projection_norm", projected.heads(size)).flatten()
        per_layer = (projected + per_layer * math.sqrt(size)) * math.sqrt(0.5)
    for number in range(config.num_hidden_layers):
        layer = weights / "layers" / number
        y = attention(config, layer / "self_attn", layer.rms_norm("input_layernorm", x), number)
        x = x + layer.rms_norm("post_attention_layernorm", y)
        x = x + layer.rms_norm("post_feedforward_layernorm", feed_forward(config, layer, x, number))
        if per_layer:
            y = gelu(layer.linear("per_layer_input_gate", x, size)) * per_layer[number * size : (number + 1) * size]
            x = x + layer.rms_norm("post_per_layer_input_norm", layer.linear("per_layer_projection", y, x.width))
        x = x * layer.number("layer_scalar")
    return weights.rms_norm("norm", x)


def attention(config: Gemma4Config, weights: Weights, x: Value, number: int) -> Value:
    cache = config.cache_of(number)
    rotary = config.local_rotary if cache.window else config.rotary
    rows = {"q_proj": config.num_attention_heads * cache.size}
    if number < config.first_shared:
        modules = ["k_proj"] if config.attention_k_eq_v and not cache.window else ["k_proj", "v_proj"]
        rows |= dict.fromkeys(modules, cache.heads * cache.size)
    q, *others = (y.heads(cache.size) for y in weights.linears(x, rows))
    q = ops.rope(weights.rms_norm("q_norm", q), rotary)
    if others:
        k, v = ops.rope(weights.rms_norm("k_norm", others[0]), rotary), weights.plain_norm(others[-1])
        attended = ops.attention(q, k, v, cache, scale=1)
    else:
        attended = ops.shared_attention(q, cache, scale=1)
    return weights.linear("o_proj", attended.flatten(), x.width)


def feed_forward(config: Gemma4Config, layer: Weights, x: Value, number: int) -> Value:
    inner = config.intermediate_size * (2 if config.use_double_wide_mlp and number >= config.first_shared else 1)
    dense = gated_mlp(layer / "mlp", layer.rms_norm("pre_feedforward_layernorm", x), inner, gelu)
    if not (count := config.num_experts):
        return dense
    scores = layer.linear("mlp.gate", layer.rms_norm("mlp.gate_norm", x) * x.width**-0.5, count)
    routes = ops.route(scores, config.num_experts_per_tok, normalize=True)
    own, copies = layer / "mlp.experts", ops.dispatch(layer.rms_norm("pre_feedforward_layernorm_2", x), routes)
    gate, up = (
        own.experts(f"{name}_proj", copies, config.moe_intermediate_size, count, routes) for name in ("gate", "up")
    )
    results = own.experts("down_proj", gelu(gate) * up, x.width, count, routes)
    mixed = ops.combine(results * own.expert_rows("scale", 1, count, routes), routes)
    return layer.rms_norm("post_feedforward_layernorm_1", dense) + layer.rms_norm("post_feedforward_layernorm_2", mixed)


def side_input(config: Gemma4Config, weights: Weights) -> SideInput | None:
    if not (width := config.num_hidden_layers * config.hidden_size_per_layer_input):
        return None
    rows = config.vocab_size_per_layer_input
    lookup = weights.embedding_on_disk("embed_tokens_per_layer", rows, width)
    return SideInput(width, lambda tokens: lookup([token if token < rows else PADDING for token in tokens]))


# Vision

START, PLACEHOLDER, END = "<|image>", "<|image|>", "<image|>"
PADDING = 0  # the token whose per-layer embedding an image's tokens get
TRAINED_BUDGETS, USUAL_BUDGET = (70, 140, 280, 560, 1120), 280
_PROJECTION = "embedding_projection"


class VisionConfig(BaseModel, frozen=True):
    """With transformers' defaults. The unified model's has no layers."""

    num_hidden_layers: NonNegativeInt = 16
    hidden_size: PositiveInt = 768
    intermediate_size: NonNegativeInt = 3072
    num_attention_heads: PositiveInt = 12
    head_dim: PositiveInt = 64
    hidden_activation: Literal["gelu_pytorch_tanh"] = "gelu_pytorch_tanh"
    rms_norm_eps: float = 1e-6
    rope_theta: PositiveFloat = 100
    patch_size: PositiveInt = 16
    pooling_kernel_size: PositiveInt = 3
    position_embedding_size: PositiveInt = 10240  # patches along a side
    use_clipped_linears: bool = False
    standardize: bool = False
    out_hidden_size: PositiveInt
    mutual: bool  # whether an image's tokens see each other both ways in the sliding layers

    @property
    def unit(self) -> int:
        return self.patch_size * self.pooling_kernel_size


class Gemma4Tower:
    """An image of any shape in, and one embedding for each 3 by 3 block of patches out."""

    def __init__(self, config: VisionConfig, weights: Weights, tokenizer: Tokenizer) -> None:
        self.config = config
        weights = replace(weights, eps=config.rms_norm_eps, biased=(), bulk=True)
        self._places = weights.table("places", 2 * config.position_embedding_size, config.hidden_size)
        self._record(weights)
        out = config.out_hidden_size  # the forward pass scales its input, which is meant for text alone
        self._project = weights.record(
            lambda x: weights.linear(_PROJECTION, weights.plain_norm(x), out) * out**-0.5, config.hidden_size
        )

    def _record(self, weights: Weights) -> None:
        config, width = self.config, self.config.hidden_size
        frequencies = ops.frequencies(config.rope_theta, config.head_dim // 2)
        self._rotary = ops.Rotary(np.tile(frequencies, 2), np.repeat([0, 1], len(frequencies)))
        self._embed = weights.record(
            lambda patches, places: weights.linear("patch_embedder.input_proj", patches, width) + places,
            *(3 * config.patch_size**2, width),
        )
        layers = (weights / "encoder.layers" / number for number in range(config.num_hidden_layers))
        self._layers = [weights.record(partial(self._layer, layer), width) for layer in layers]
        self._standard = [weights.table(name, 1, width) for name in ("std_bias", "std_scale") if config.standardize]

    def _layer(self, weights: Weights, x: Value) -> Value:
        config = self.config

        def linear(module: str, y: Value, rows: int) -> Value:
            if not config.use_clipped_linears:
                return weights.linear(module, y, rows)
            bounds = [
                weights.number(f"{module}.{side}_{end}") for side in ("input", "output") for end in ("min", "max")
            ]
            return ops.clamp(weights.linear(module, ops.clamp(y, *bounds[:2]), rows), *bounds[2:])

        y, size = weights.rms_norm("input_layernorm", x), config.head_dim
        q, k, v = (linear(f"self_attn.{name}_proj", y, config.num_attention_heads * size).heads(size) for name in "qkv")
        q = ops.rope(weights.rms_norm("self_attn.q_norm", q), self._rotary) * math.sqrt(size)  # scores are not scaled
        k = ops.rope(weights.rms_norm("self_attn.k_norm", k), self._rotary)
        y = linear("self_attn.o_proj", ops.full_attention(q, k, weights.plain_norm(v)).flatten(), x.width)
        x = x + weights.rms_norm("post_attention_layernorm", y)
        y = weights.rms_norm("pre_feedforward_layernorm", x)
        gate, up = (linear(f"mlp.{name}_proj", y, config.intermediate_size) for name in ("gate", "up"))
        return x + weights.rms_norm("post_feedforward_layernorm", linear("mlp.down_proj", gelu(gate) * up, x.width))

    def __call__(self, frames: np.ndarray) -> Generator[float, None, Array]:
        patches, positions, places = self._patches(frames[0], self.config.patch_size)
        (x,) = self._embed(2 * patches - 1, places)
        for done, layer in enumerate(self._layers, 1):
            (x,) = layer(x, positions=positions)
            yield done / len(self._layers)
        pool, (rows, columns) = self.config.pooling_kernel_size, np.array(frames.shape[1:3]) // self.config.unit
        pooled = to_numpy(x).reshape(rows, pool, columns, pool, -1).mean((1, 3), np.float32).reshape(rows * columns, -1)
        pooled *= math.sqrt(self.config.hidden_size)
        return self._project((pooled - self._standard[0]) * self._standard[1] if self._standard else pooled)[0]

    def _patches(self, pixels: np.ndarray, size: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Rows of (y, x, channel) from 0 to 1; each one's column and row; and the embedding of those."""
        rows, columns = (side // size for side in pixels.shape[:2])
        patches = pixels.reshape(rows, size, columns, -1).swapaxes(1, 2).reshape(rows * columns, -1) / np.float32(255)
        y, x = np.indices((rows, columns)).reshape(2, -1)
        return patches, np.stack([x, y], 1), self._places[x] + self._places[self.config.position_embedding_size + y]

    def embed(self, media: Media, seen: Array, lookup: Lookup) -> Embedded:
        return Embedded.in_line(seen, mutual=self.config.mutual)


class UnifiedTower(Gemma4Tower):
    """Each token is one large patch, projected."""

    def _record(self, weights: Weights) -> None:
        own, width = weights.of_encoder(1e-5), self.config.hidden_size

        def embed(patches: Value, places: Value) -> Value:
            x = own.layer_norm("patch_ln2", own.linear("patch_dense", own.layer_norm("patch_ln1", patches), width))
            return own.layer_norm("pos_norm", x + places)

        self._embed = weights.record(embed, 3 * self.config.unit**2, width)

    def __call__(self, frames: np.ndarray) -> Generator[float, None, Array]:
        patches, _, places = self._patches(frames[0], self.config.unit)
        (x,) = self._embed(patches, places)
        yield 1.0
        return self._project(x)[0]


def tower(config: VisionConfig, weights: Weights, tokenizer: Tokenizer) -> Gemma4Tower:
    return (Gemma4Tower if config.num_hidden_layers else UnifiedTower)(config, weights, tokenizer)


class Gemma4Processor(ResizingProcessor):
    """An image keeps its shape, and is scaled up or down to fill one of the budgets that the model was trained on."""

    FRAME_TOKENS = TRAINED_BUDGETS[0]

    def __init__(self, config: VisionConfig, tokenizer: Tokenizer) -> None:
        require_tokens(tokenizer, START, PLACEHOLDER, END)
        super().__init__(tokenizer, PLACEHOLDER, unit=config.unit, around=(START, END))
        self._longest = config.position_embedding_size // (
            config.pooling_kernel_size if config.num_hidden_layers else 1
        )

    def _grid(self, size: Size, budget: int) -> Size:
        budget = min(budget, max(size.width * size.height // self._unit**2, USUAL_BUDGET))
        budget = max((tokens for tokens in TRAINED_BUDGETS if tokens <= budget), default=budget)
        scale = math.sqrt(budget * self._unit**2 / (size.width * size.height))
        return Size(*(min(max(int(side * scale / self._unit), 1), budget, self._longest) for side in size))

    def _tokens(self, grid: Size) -> Sequence[int]:
        return [PADDING] * (grid.width * grid.height)


def _in_our_order(vision: VisionConfig, tower: Mapping[str, Stored]) -> dict[str, Stored]:
    """A head of the tower has its rotary pairs by axis. We have the first halves of both axes first."""
    return formats.with_heads_in_order(tower, np.arange(vision.head_dim).reshape(4, -1)[[0, 2, 1, 3]].ravel())


def _in_use(text: Gemma4Config, tensors: Mapping[str, Stored]) -> dict[str, Stored]:
    """Files also have keys and values for the layers that make none."""
    unused = tuple(
        f"layers.{number}.self_attn.{x}_" for number in range(text.first_shared, text.num_hidden_layers) for x in "kv"
    )
    return formats.split_experts(
        {name: x for name, x in tensors.items() if not name.startswith(unused)}, text.num_experts
    )


# Safetensors

_IMPLEMENTED: formats.Implemented = {
    "hidden_activation": ["gelu_pytorch_tanh"],
    "attention_bias": [False],
    "use_bidirectional_attention": ["vision"],
}
_RENAMED = {
    r"\.router\.proj\.": ".mlp.gate.",
    r"\.router\.scale": ".mlp.gate_norm.weight",
    r"\.router\.per_expert_scale": ".experts.scale",
    r"\.experts\.": ".mlp.experts.",
    r"\.linear\.weight": ".weight",
    r"^(embed_vision|vision_embedder)\.(multimodal_embedder\.)?": "visual.",
    r"patch_embedder\.position_embedding_table|pos_embedding": "places",
}
_SOUND = ("audio_tower.", "embed_audio.")  # Whisper does the hearing
_NEVER_TURNS = 1e30  # as a frequency's factor


def read_folder(folder: Folder) -> Checkpoint:
    settings = formats.folder_settings(folder.config, _IMPLEMENTED)
    tensors = {}
    for name, tensor in formats.folder_tensors(folder, tied_by_default=True).items():
        for pattern, replacement in _RENAMED.items():
            name = re.sub(pattern, replacement, name)
        tensors[name] = tensor
    text = _folder_config(settings, is_unified="unified" in folder.architecture)
    own = _in_use(text, {name: x for name, x in tensors.items() if not name.startswith(("visual.", *_SOUND))})
    if not (given := folder.config.get("vision_config")) or formats.is_without_tower(folder, tensors):
        return Checkpoint(text, None, own)
    formats.processor_settings(folder, {"do_normalize": [True, False], "image_mean": [[0] * 3], "image_std": [[1] * 3]})
    seeing = {name: tensor for name, tensor in tensors.items() if name.startswith("visual.")}
    given = given | (given.get("rope_parameters") or {}) | {"out_hidden_size": text.hidden_size}
    if "unified" in folder.architecture:
        given |= {"num_hidden_layers": 0, "hidden_size": given["mm_embed_dim"]}
        given["position_embedding_size"] = given["mm_posemb_size"]
        seeing["visual.places"] = (places := seeing["visual.places"]).reordered(
            np.arange(places.rows).reshape(-1, 2).T.ravel()
        )
    vision = VisionConfig(**given, mutual="use_bidirectional_attention" in settings)
    return Checkpoint(text, vision, own | _in_our_order(vision, seeing))


def _folder_config(settings: dict[str, Any], *, is_unified: bool) -> Gemma4Config:
    """The full layers' heads stand under keys of their own, or in newer configs under each such layer's number."""
    local, full = settings[SLIDING], settings[FULL]
    formats.check_implemented(local, {"rope_type": ["default"], "partial_rotary_factor": [1]})
    formats.check_implemented(full, {"rope_type": ["proportional", *rope_scaling.KINDS]})
    heads = {"head_dim": settings.get("global_head_dim", 512), "num_key_value_heads": settings["num_key_value_heads"]}
    if settings.get("attention_k_eq_v") and "num_global_key_value_heads" in settings:
        heads["num_key_value_heads"] = settings["num_global_key_value_heads"]
    if overrides := list(settings.get("per_layer_config", {}).values()):
        if any(own != overrides[0] or own.keys() - heads.keys() for own in overrides):
            raise NotNativeError("per_layer_config changes more than the heads of the full layers")
        heads |= overrides[0]
    derived = heads | full | {"rotary_dim": (size := heads["head_dim"])}
    if full["rope_type"] == "proportional":
        turning = int(full.get("partial_rotary_factor", 1) * size // 2)
        factors = [full.get("factor", 1) if pair < turning else _NEVER_TURNS for pair in range(min(size // 2, 4096))]
        derived |= {"rope_type": "default", "rope_factors": factors}
    derived |= {
        "local_head_dim": settings["head_dim"],
        "local_key_value_heads": settings["num_key_value_heads"],
        "local_rope_theta": local["rope_theta"],
        "num_experts": settings["num_experts"] if settings.get("enable_moe_block") else 0,
        "num_experts_per_tok": settings.get("top_k_experts", 0),
        "moe_intermediate_size": settings.get("moe_intermediate_size")
        or settings.get("expert_intermediate_size")
        or 16,
        "hidden_size_per_layer_input": 0 if is_unified else settings.get("hidden_size_per_layer_input", 256),
    }
    return Gemma4Config.model_validate(settings | derived)


# GGUF

_NORMS = {
    "post_attention_norm": "post_attention_layernorm",
    "ffn_norm": "pre_feedforward_layernorm",
    "post_ffw_norm": "post_feedforward_layernorm",
    "pre_ffw_norm_2": "pre_feedforward_layernorm_2",
    "post_ffw_norm_1": "post_feedforward_layernorm_1",
    "post_ffw_norm_2": "post_feedforward_layernorm_2",
    "post_norm": "post_per_layer_input_norm",
}
_TEXT_NAMES = {
    **formats.TEXT_NAMES,
    **formats.modules(
        {
            **{f"blk.{{}}.{theirs}": f"layers.{{}}.{ours}" for theirs, ours in _NORMS.items()},
            "blk.{}.inp_gate": "layers.{}.per_layer_input_gate",
            "blk.{}.proj": "layers.{}.per_layer_projection",
            "per_layer_token_embd": "embed_tokens_per_layer",
            "per_layer_model_proj": "per_layer_model_projection",
            "per_layer_proj_norm": "per_layer_projection_norm",
        }
    ),
    "blk.{}.layer_output_scale.weight": "layers.{}.layer_scalar",
    "blk.{}.ffn_gate_inp.scale": "layers.{}.mlp.gate_norm.weight",
    "blk.{}.ffn_down_exps.scale": "layers.{}.mlp.experts.scale",
}
_OWN_SETTINGS = {
    "sliding_window": "attention.sliding_window",
    "local_head_dim": "attention.key_length_swa",
    "local_rope_theta": "rope.freq_base_swa",
    "num_kv_shared_layers": "attention.shared_kv_layers",
    "hidden_size_per_layer_input": "embedding_length_per_layer_input",
    "final_logit_softcapping": "final_logit_softcapping",
}
_OTHER_KEYS = ("attention.sliding_window_pattern", "attention.value_length_swa", "rope.dimension_count_swa")
_VISION_MODULES = {
    "ln1": "input_layernorm",
    "attn_post_norm": "post_attention_layernorm",
    "ln2": "pre_feedforward_layernorm",
    "ffn_post_norm": "post_feedforward_layernorm",
    **{f"attn_{x}": f"self_attn.{x[0]}_proj" for x in ("q", "k", "v", "out")},
    **{f"attn_{x}_norm": f"self_attn.{x}_norm" for x in "qk"},
    **{f"ffn_{x}": f"mlp.{x}_proj" for x in ("gate", "up", "down")},
}
_VISION_NAMES = {
    **{
        f"v.blk.{{}}.{theirs}.{end}": f"visual.encoder.layers.{{}}.{ours}.{end}"
        for theirs, ours in _VISION_MODULES.items()
        for end in ("weight", "input_min", "input_max", "output_min", "output_max")
    },
    **formats.modules(
        {f"v.patch_norm.{n}": f"visual.{x}" for n, x in enumerate(["patch_ln1", "patch_ln2", "pos_norm"], 1)}
    ),
    "v.position_embd.weight": "visual.places",
    "v.std_bias": "visual.std_bias",
    "v.std_scale": "visual.std_scale",
    "mm.input_projection.weight": f"visual.{_PROJECTION}.weight",
}


def read_gguf(file: GgufFile, mmproj: GgufFile | None) -> Checkpoint:
    tensors = formats.renamed(file.tensors, _TEXT_NAMES)
    text = _gguf_config(file, tensors, tensors.pop("rope_freqs.weight", None))
    if not mmproj:
        return Checkpoint(text, None, _in_use(text, tensors))
    vision, seeing = _read_mmproj(mmproj, text)
    return Checkpoint(text, vision, _in_use(text, tensors) | _in_our_order(vision, seeing))


def _gguf_config(file: GgufFile, tensors: Mapping[str, Stored], factors: Stored | None) -> Gemma4Config:
    own = file.under("gemma4.")
    settings = formats.gguf_settings(file, [*_OWN_SETTINGS.values(), *_OTHER_KEYS])
    settings |= {name: own[key] for name, key in _OWN_SETTINGS.items() if key in own}
    if own.get("rope.dimension_count_swa", settings["local_head_dim"]) != settings["local_head_dim"]:
        raise formats.unimplemented(file, "gemma4.rope.dimension_count_swa")
    slides = list(map(bool, file.need("gemma4.attention.sliding_window_pattern")))
    heads, inner = (
        np.broadcast_to(own[key], len(slides)) for key in ("attention.head_count_kv", "feed_forward_length")
    )
    per_layer = tensors.get("embed_tokens_per_layer.weight")
    derived = {
        "layer_types": [SLIDING if flag else FULL for flag in slides],
        "num_key_value_heads": int(heads[slides.index(False)]),
        "local_key_value_heads": int(heads[slides.index(True)]),
        "intermediate_size": int(inner[0]),
        "use_double_wide_mlp": bool(inner[-1] > inner[0]),
        "attention_k_eq_v": f"layers.{slides.index(False)}.self_attn.v_proj.weight" not in tensors,
        "vocab_size_per_layer_input": per_layer.rows if per_layer else 0,
        "rope_factors": factors.floats().ravel().tolist() if factors else (),
    }
    return Gemma4Config.model_validate(settings | derived)


def _read_mmproj(mmproj: GgufFile, text: Gemma4Config) -> tuple[VisionConfig, dict[str, Stored]]:
    """No key says whether an image's tokens see each other, which they do in the sizes without per-layer embeddings."""
    given = {name: tensor for name, tensor in mmproj.tensors.items() if not name.startswith(("a.", "mm.a."))}
    is_unified = projector_type(mmproj) == "gemma4uv"
    keys = {"hidden_size": "embedding_length", "patch_size": "patch_size", "out_hidden_size": "projection_dim"}
    if not is_unified:
        keys |= {"intermediate_size": "feed_forward_length", "num_attention_heads": "attention.head_count"}
    settings = formats.gguf_vision_settings(mmproj, keys | {"num_hidden_layers": "block_count"})
    if not is_unified:
        settings["head_dim"] = given["v.blk.0.attn_q_norm.weight"].columns
    vision = VisionConfig(
        **settings,
        pooling_kernel_size=mmproj.metadata.get("clip.vision.projector.scale_factor", 3),
        position_embedding_size=given["v.position_embd.weight"].rows // 2,
        use_clipped_linears="v.blk.0.attn_q.input_min" in given,
        standardize="v.std_bias" in given,
        mutual=not text.hidden_size_per_layer_input,
    )
    area = (vision.unit if is_unified else vision.patch_size) ** 2
    for name in {"v.patch_embd.weight", "v.patch_norm.1.weight", "v.patch_norm.1.bias"} & given.keys():
        by_channel = given[name].floats().reshape(-1, 3, area)  # as the converter orders a patch
        given[name] = Stored.of(by_channel.swapaxes(1, 2).reshape(-1, 3 * area)).converted(given[name].kind)
    patches = {"v.patch_embd": "visual.patch_dense" if is_unified else "visual.patch_embedder.input_proj"}
    return vision, formats.renamed(given, _VISION_NAMES | formats.modules(patches))


_SAMPLING = Sampling(temperature=1, top_k=64, top_p=0.95).over(NEUTRAL)

FAMILY = Family(
    name="Gemma 4",
    model_types=("gemma4", "gemma4_text", "gemma4_unified", "gemma4_unified_text"),
    architectures=("gemma4",),
    read_folder=read_folder,
    read_gguf=read_gguf,
    forward=forward,
    end_tokens=("<turn|>", "<|tool_response>"),
    sampling=lambda config: Defaults(thinking=_SAMPLING, plain=_SAMPLING),
    vision=Vision(("gemma4v", "gemma4uv"), Gemma4Processor, tower),
    side_input=side_input,
    overflows_float16=True,
)
