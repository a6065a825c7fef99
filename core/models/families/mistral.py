"""Mistral, Ministral and Devstral: Llama's layers, with queries that grow with their position, and Pixtral's tower."""

import math
from collections.abc import Generator, Mapping
from dataclasses import replace
from functools import cached_property, partial
from typing import Any, Literal, Self

import numpy as np
from pydantic import BaseModel, NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt, model_validator

from core.kernels import ops
from core.kernels.graph import Value
from core.kernels.state import Array, to_numpy
from core.media.pixels import Size
from core.models import formats
from core.models.family import Checkpoint, Colour, Depth, Embedded, Family, Lookup, TextConfig, Vision
from core.models.frames import ResizingProcessor, require_tokens
from core.models.layers import feed_forward, gated_mlp, normalized
from core.models.weights import Weights
from core.prompt.segments import Media
from core.prompt.tokenizer import Tokenizer
from core.request.groups import Sampling
from core.sampling.defaults import NEUTRAL, Defaults
from core.weights.folder import Folder
from core.weights.gguf_file import GgufFile
from core.weights.stored import Stored


class MistralConfig(TextConfig, frozen=True):
    sliding_window: NonNegativeInt = 0
    llama_4_scaling_beta: NonNegativeFloat = 0
    original_max_position_embeddings: PositiveInt = 16384

    @cached_property
    def query_rotary(self) -> ops.Rotary:
        """Past the original context, sharper queries keep attention from spreading thin."""
        beta, context = self.llama_4_scaling_beta, self.original_max_position_embeddings
        return replace(self.rotary, growth=lambda at: 1 + beta * np.log1p(at // context)) if beta else self.rotary


def forward(config: MistralConfig, weights: Weights, x: Value) -> Value:
    for number in range(config.num_hidden_layers):
        layer = weights / "layers" / number
        x = x + attention(config, layer / "self_attn", layer.rms_norm("input_layernorm", x))
        x = x + feed_forward(config, layer / "mlp", layer.rms_norm("post_attention_layernorm", x))
    return weights.rms_norm("norm", x)


def attention(config: MistralConfig, weights: Weights, x: Value) -> Value:
    q, k, v = (y.heads(config.head_dim) for y in weights.linears(x, config.qkv_rows))
    cache = ops.KvCache(weights.prefix, config.num_key_value_heads, config.head_dim, config.sliding_window)
    attended = ops.attention(ops.rope(q, config.query_rotary), ops.rope(k, config.rotary), v, cache)
    return weights.linear("o_proj", attended.flatten(), x.width)


# Vision

PAD, ROW_END, END = "[IMG]", "[IMG_BREAK]", "[IMG_END]"
_PATCHES = "visual.patch_conv.weight"


class PixtralConfig(BaseModel, frozen=True):
    """With transformers' defaults."""

    num_hidden_layers: Depth = 24
    hidden_size: PositiveInt = 1024
    intermediate_size: PositiveInt = 4096
    num_attention_heads: PositiveInt = 16
    image_size: PositiveInt = 1024  # the longest side
    patch_size: PositiveInt = 16
    hidden_act: Literal["silu", "gelu"] = "gelu"
    rope_theta: PositiveFloat = 10_000
    image_mean: Colour = (0.48145466, 0.4578275, 0.40821073)
    image_std: Colour = (0.26862954, 0.26130258, 0.27577711)
    spatial_merge_size: PositiveInt  # with 1, as in Pixtral 12B, there is no merger
    projector_is_biased: bool
    out_hidden_size: PositiveInt

    @model_validator(mode="after")
    def _is_consistent(self) -> Self:
        if self.hidden_size % (4 * self.num_attention_heads):
            raise ValueError("the vision tower's heads do not divide its width")
        return self

    @property
    def head_dim(self) -> int:
        return self.hidden_size // self.num_attention_heads


class PixtralTower:
    """An image of any shape in, and one embedding for each square block of patches out."""

    def __init__(self, config: PixtralConfig, weights: Weights, tokenizer: Tokenizer) -> None:
        self.config = config
        self._pad_id = tokenizer.id_of(PAD)
        width, merge = config.hidden_size, config.spatial_merge_size
        biased = ("linear_1", "linear_2") if config.projector_is_biased else ()
        projector = replace(weights, biased=biased, bulk=True) / "multi_modal_projector"
        weights = replace(weights, eps=1e-5, biased=(), bulk=True)
        # The even frequencies follow a patch's row, and the odd ones its column.
        frequencies = ops.frequencies(config.rope_theta, config.head_dim)
        rotary = ops.Rotary(frequencies.reshape(-1, 2).T.ravel(), np.repeat([0, 1], len(frequencies) // 2))
        activation = ops.silu if config.hidden_act == "silu" else ops.gelu

        def embed(patches: Value) -> Value:
            return weights.rms_norm("ln_pre", weights.linear("patch_conv", patches, width))

        def layer(own: Weights, x: Value) -> Value:
            projections = {f"attention.{name}_proj": width for name in "qkv"}
            q, k, v = (y.heads(config.head_dim) for y in own.linears(own.rms_norm("attention_norm", x), projections))
            attended = ops.full_attention(ops.rope(q, rotary), ops.rope(k, rotary), v)
            x = x + own.linear("attention.o_proj", attended.flatten(), width)
            y = own.rms_norm("ffn_norm", x)
            return x + gated_mlp(own / "feed_forward", y, config.intermediate_size, activation)

        def project(x: Value) -> Value:
            x = projector.linear("patch_merger.merging_layer", x, width) if merge > 1 else x
            hidden = ops.gelu(projector.linear("linear_1", x, config.out_hidden_size))
            return projector.linear("linear_2", hidden, config.out_hidden_size)

        layers = (weights / "transformer.layers" / number for number in range(config.num_hidden_layers))
        self._embed = weights.record(embed, 3 * config.patch_size**2)
        self._layers = [weights.record(partial(layer, own), width) for own in layers]
        if merge > 1:
            self._layers.append(weights.record(partial(projector.rms_norm, "norm"), width))
        self._project = weights.record(project, width * merge**2)

    def __call__(self, frames: np.ndarray) -> Generator[float, None, Array]:
        size, merge = self.config.patch_size, self.config.spatial_merge_size
        rows, columns = (side // size for side in frames.shape[1:3])
        (x,) = self._embed(_in_squares(normalized(frames[0], self.config.image_mean, self.config.image_std), size))
        positions = np.indices((rows, columns)).reshape(2, -1).T
        for done, layer in enumerate(self._layers, 1):
            (x,) = layer(x, positions=positions)
            yield done / len(self._layers)
        return self._project(_in_squares(to_numpy(x).reshape(rows, columns, -1), merge))[0]

    def embed(self, media: Media, seen: Array, lookup: Lookup) -> Embedded:
        """An image's tokens are pads, which take what the tower saw, and a mark after each row."""
        embeddings = to_numpy(lookup(media.tokens))
        embeddings[np.array(media.tokens) == self._pad_id] = to_numpy(seen)
        return Embedded.in_line(embeddings)


def _in_squares(grid: np.ndarray, side: int) -> np.ndarray:
    """[rows, columns, channels] as one row of (channel, y, x) for each square."""
    rows, columns, channels = grid.shape
    squares = grid.reshape(rows // side, side, columns // side, side, channels)
    return squares.transpose(0, 2, 4, 1, 3).reshape(-1, channels * side**2)


class PixtralProcessor(ResizingProcessor):
    """An image keeps its shape, and its size too if the budget allows."""

    def __init__(self, config: PixtralConfig, tokenizer: Tokenizer) -> None:
        require_tokens(tokenizer, PAD, ROW_END, END)
        super().__init__(tokenizer, PAD, unit=config.patch_size * config.spatial_merge_size)
        self._longest = config.image_size
        self._pad, self._row_end, self._end = tokenizer.encode(PAD + ROW_END + END)

    def _grid(self, size: Size, budget: int) -> Size:
        longest = min(max(size), self._longest)
        while True:
            grid = Size(*(max(math.ceil(side * longest // max(size) / self._unit), 1) for side in size))
            if (grid.width + 1) * grid.height <= budget or max(grid) == 1:
                return grid
            longest = (max(grid) - 1) * self._unit

    def _tokens(self, grid: Size) -> list[int]:
        rows = ([self._pad] * grid.width + [self._row_end]) * grid.height
        return [*rows[:-1], self._end]


def _with_tower(text: MistralConfig, vision: PixtralConfig, tensors: Mapping[str, Stored]) -> Checkpoint:
    whole = {name: x.reshaped(3 * vision.patch_size**2) if name == _PATCHES else x for name, x in tensors.items()}
    return Checkpoint(text, vision, whole)


def _config(settings: dict[str, Any]) -> MistralConfig:
    size = settings.get("head_dim") or settings["hidden_size"] // settings["num_attention_heads"]
    settings.setdefault("num_key_value_heads", settings["num_attention_heads"])
    return MistralConfig.model_validate({"rope_theta": 10_000} | settings | {"head_dim": size, "rotary_dim": size})


# Safetensors

_IMPLEMENTED: formats.Implemented = {"model_type": ["mistral", "ministral3"], "layer_types": []}
_PROJECTOR: formats.Implemented = {"projector_hidden_act": ["gelu"], "vision_feature_layer": [-1]}


def read_folder(folder: Folder) -> Checkpoint:
    config = folder.config
    settings = formats.folder_settings(config, _IMPLEMENTED)
    if settings.get("model_type", "mistral") == "mistral" and "sliding_window" not in config.get("text_config", config):
        settings["sliding_window"] = 4096  # transformers' default, where the key is not even null
    text = _config(settings)
    tensors = formats.folder_tensors(folder, tied_by_default=folder.architecture == "mistral3")
    if folder.architecture != "mistral3" or formats.is_without_tower(folder, tensors):
        return Checkpoint(text, None, tensors)
    formats.check_implemented(config, _PROJECTOR)
    pictures, _ = formats.processor_settings(folder)
    given = config.get("vision_config") or {}
    vision = PixtralConfig.model_validate(
        given
        | (given.get("rope_parameters") or {})
        | {key: pictures[key] for key in ("image_mean", "image_std") if key in pictures}
        | ({"image_size": pictures["size"]["longest_edge"]} if "size" in pictures else {})
        | {"spatial_merge_size": config.get("spatial_merge_size", 2), "out_hidden_size": text.hidden_size}
        | {"projector_is_biased": config.get("multimodal_projector_bias", False)}
    )
    return _with_tower(text, vision, tensors)


# GGUF

_LAYER = "visual.transformer.layers.{}"
_VISION_NAMES = formats.modules(
    {
        "v.patch_embd": "visual.patch_conv",
        "v.pre_ln": "visual.ln_pre",
        "v.blk.{}.ln1": f"{_LAYER}.attention_norm",
        **{f"v.blk.{{}}.attn_{x}": f"{_LAYER}.attention.{x[0]}_proj" for x in ("q", "k", "v", "out")},
        "v.blk.{}.ln2": f"{_LAYER}.ffn_norm",
        **{f"v.blk.{{}}.ffn_{x}": f"{_LAYER}.feed_forward.{x}_proj" for x in ("gate", "up", "down")},
        "mm.input_norm": "visual.multi_modal_projector.norm",
        "mm.patch_merger": "visual.multi_modal_projector.patch_merger.merging_layer",
        **{f"mm.{n}": f"visual.multi_modal_projector.linear_{n}" for n in (1, 2)},
    }
)
_VISION_SETTINGS = {
    "num_hidden_layers": "block_count",
    "hidden_size": "embedding_length",
    "intermediate_size": "feed_forward_length",
    "num_attention_heads": "attention.head_count",
    "out_hidden_size": "projection_dim",
    **{key: key for key in ("image_size", "patch_size", "image_mean", "image_std")},
}


def read_gguf(file: GgufFile, mmproj: GgufFile | None) -> Checkpoint:
    settings = formats.gguf_settings(file, ["attention.temperature_scale"])
    if settings.get("num_experts"):  # Mixtral
        settings["moe_intermediate_size"] = settings["intermediate_size"]
    beta = file.metadata.get(f"{file.architecture}.attention.temperature_scale", 0)
    text = _config(settings | {"llama_4_scaling_beta": beta})
    tensors = formats.unpermuted(formats.renamed(file.tensors, formats.TEXT_NAMES), text.head_dim)
    tensors = formats.split_experts(tensors, text.num_experts)
    if not mmproj:
        return Checkpoint(text, None, tensors)
    vision = PixtralConfig(
        **{name: mmproj.need(f"clip.vision.{key}") for name, key in _VISION_SETTINGS.items()},
        hidden_act="gelu" if mmproj.metadata.get("clip.use_gelu") else "silu",
        spatial_merge_size=mmproj.metadata.get("clip.vision.spatial_merge_size", 1),
        projector_is_biased="mm.1.bias" in mmproj.tensors,
    )
    own = {name: x for name, x in mmproj.tensors.items() if name != "v.token_embd.img_break"}  # a row of the embedding
    return _with_tower(text, vision, tensors | formats.unpermuted(formats.renamed(own, _VISION_NAMES), vision.head_dim))


_SAMPLING = Defaults(
    thinking=Sampling(temperature=0.7, top_p=0.95).over(NEUTRAL), plain=Sampling(temperature=0.15).over(NEUTRAL)
)

FAMILY = Family(
    name="Mistral",
    model_types=("mistral", "ministral3", "mistral3"),
    architectures=("mistral3", "llama"),
    read_folder=read_folder,
    read_gguf=read_gguf,
    forward=forward,
    end_tokens=("</s>",),
    sampling=lambda config: _SAMPLING,
    vision=Vision(("pixtral",), PixtralProcessor, PixtralTower, lambda model: model.architecture == "mistral3"),
    telling_token="[TOOL_CALLS]",
)
