"""Qwen3.5, dense or with experts: three layers in four are a gated delta rule, and the fourth is gated attention."""

import math
import re
from collections.abc import Generator, Mapping, Sequence
from dataclasses import replace
from functools import cached_property, partial
from typing import Any, Literal, Self

import numpy as np
from pydantic import BaseModel, PositiveInt, model_validator

from core.kernels import ops
from core.kernels.backend import Span
from core.kernels.graph import Value
from core.kernels.state import Array, LayerState, to_numpy
from core.media.loader import Clip, open_media
from core.media.picture import Picture
from core.media.sizing import Sizing
from core.media.storyboard import Storyboard
from core.media.timeline import time_label
from core.models import formats
from core.models.family import (
    CHATML_ENDS,
    Checkpoint,
    Colour,
    Depth,
    Embedded,
    Family,
    Lookup,
    Sixteens,
    TextConfig,
    Vision,
)
from core.models.frames import require_tokens
from core.models.layers import EncoderLayer, feed_forward, normalized
from core.models.weights import Weights
from core.prompt.segments import Media, Segment, Shot, View, with_media
from core.prompt.tokenizer import Tokenizer
from core.request.errors import LoadError, MediaError
from core.request.groups import THINKING_LEVELS, Detail, Thinking
from core.request.request import Attachment
from core.sampling.defaults import QWEN, Defaults, card_row
from core.system.paths import ASSETS
from core.weights.folder import Folder
from core.weights.gguf_file import GgufFile
from core.weights.lora import LowRank
from core.weights.stored import Stored


class Qwen35Config(TextConfig, frozen=True):
    layer_types: tuple[Literal["linear_attention", "full_attention"], ...]
    mrope_section: tuple[int, int, int] = (11, 11, 10)  # how many frequencies follow time, height and width

    linear_num_key_heads: PositiveInt
    linear_num_value_heads: PositiveInt
    linear_key_head_dim: Sixteens
    linear_value_head_dim: Sixteens
    linear_conv_kernel_dim: PositiveInt
    tiled_value_heads: bool = False
    """A GGUF orders value heads so that head h pairs with key head h mod K. A checkpoint groups them by key head."""

    @cached_property
    def rotary(self) -> ops.Rotary:
        """M-RoPE: the frequencies take turns among the three axes."""
        pairs = np.arange(self.rotary_dim // 2)
        axes = np.where(pairs // 3 < np.array(self.mrope_section)[pairs % 3], pairs % 3, 0)
        return ops.Rotary(ops.frequencies(self.rope_theta, self.rotary_dim), axes)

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
    q, gate, k, v, cache = _attention_heads(config, weights, x)
    return weights.linear("o_proj", (ops.attention(q, k, v, cache) * ops.sigmoid(gate)).flatten(), x.width)


def _attention_heads(
    config: Qwen35Config, weights: Weights, x: Value
) -> tuple[Value, Value, Value, Value, ops.KvCache]:
    """`q_proj` has double rows: each head's query, and then a gate for its output."""
    rows = config.qkv_rows | {"q_proj": 2 * config.qkv_rows["q_proj"]}
    queries, k, v = (y.heads(config.head_dim) for y in weights.linears(x, rows))
    q = ops.rope(weights.rms_norm("q_norm", queries[0::2]), config.rotary)
    k = ops.rope(weights.rms_norm("k_norm", k), config.rotary)
    return q, queries[1::2], k, v, ops.KvCache(weights.prefix, *k.shape)


def delta_net(config: Qwen35Config, weights: Weights, x: Value) -> Value:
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
    return weights.linear("out_proj", ops.silu(z) * recalled.flatten(), x.width)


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
            return ops.store(*_attention_heads(config, own / "self_attn", x)[2:])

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


# Vision

START = "<|vision_start|>"
END = "<|vision_end|>"
PADS = {"image": "<|image_pad|>", "video": "<|video_pad|>"}
_PLACEHOLDER = re.compile("|".join(re.escape(START + pad + END) for pad in PADS.values()))
_VISION_LAYER = EncoderLayer(
    norm1="norm1", qkv=("attn.qkv",), out="attn.proj", norm2="norm2", up="mlp.linear_fc1", down="mlp.linear_fc2"
)


class VisionConfig(BaseModel, frozen=True):
    depth: Depth
    hidden_size: PositiveInt
    intermediate_size: PositiveInt
    num_heads: PositiveInt
    out_hidden_size: PositiveInt
    num_position_embeddings: PositiveInt
    patch_size: PositiveInt = 16
    spatial_merge_size: PositiveInt = 2
    temporal_patch_size: Literal[2] = 2
    deepstack_visual_indexes: tuple[()] = ()
    hidden_act: Literal["gelu_pytorch_tanh"] = "gelu_pytorch_tanh"
    layer_norm_eps: float = 1e-6
    rope_theta: float = 10000
    image_mean: Colour = (0.5, 0.5, 0.5)
    image_std: Colour = (0.5, 0.5, 0.5)
    picture_area: tuple[PositiveInt, PositiveInt] = Sizing.picture_area
    clip_area: tuple[PositiveInt, PositiveInt] = Sizing.clip_area

    @model_validator(mode="after")
    def _is_consistent(self) -> Self:
        if self.hidden_size % (4 * self.num_heads):
            raise ValueError("the vision tower's heads do not divide its width")
        return self

    @property
    def unit(self) -> int:
        """The side, in pixels, of what one token covers."""
        return self.patch_size * self.spatial_merge_size

    @property
    def patch_numbers(self) -> int:
        return 3 * self.temporal_patch_size * self.patch_size**2


class VisionTower:
    """A pair of frames in, and one embedding for each 2 by 2 block of patches out."""

    def __init__(self, config: VisionConfig, weights: Weights, tokenizer: Tokenizer) -> None:
        self.config = config
        weights = weights.of_encoder(config.layer_norm_eps)
        width, merged = config.hidden_size, config.hidden_size * config.spatial_merge_size**2
        side = math.isqrt(config.num_position_embeddings)
        self._places = weights.table("pos_embed.weight", config.num_position_embeddings, width).reshape(side, side, -1)
        # Half of a head's rotary pairs follow the patch's row, and half its column.
        frequencies = ops.frequencies(config.rope_theta, width // config.num_heads // 2)
        rotary = ops.Rotary(np.tile(frequencies, 2), np.repeat([0, 1], len(frequencies)))
        block = partial(_VISION_LAYER, heads=config.num_heads, inner=config.intermediate_size, rotary=rotary)

        def embed(patches: Value, places: Value) -> Value:
            return weights.linear("patch_embed.proj", patches, width) + places

        def merge(x: Value) -> Value:
            hidden = ops.gelu(weights.linear("merger.linear_fc1", x, merged))
            return weights.linear("merger.linear_fc2", hidden, config.out_hidden_size)

        self._embed = weights.record(embed, config.patch_numbers, width)
        self._blocks = [weights.record(partial(block, weights / "blocks" / n), width) for n in range(config.depth)]
        self._norm = weights.record(partial(weights.layer_norm, "merger.norm"), width)
        self._merge = weights.record(merge, merged)

    def __call__(self, frames: np.ndarray) -> Generator[float, None, Array]:
        rows, columns = (side // self.config.patch_size for side in frames.shape[1:3])
        places = _stretched(_stretched(self._places, rows).swapaxes(0, 1), columns).swapaxes(0, 1)
        (x,) = self._embed(self.patches(frames), self._in_blocks(places))
        positions = self._in_blocks(np.indices((rows, columns)).transpose(1, 2, 0))
        for done, block in enumerate(self._blocks, 1):
            (x,) = block(x, positions=positions)
            yield done / len(self._blocks)
        return self._merge(self._norm(x)[0].reshape(len(x) // self.config.spatial_merge_size**2, -1))[0]

    def embed(self, media: Media, seen: Array, lookup: Lookup) -> Embedded:
        """Row y, column x of an image lies at (p, p + y, p + x), and the text goes on past its longer side."""
        rows, columns = (side // self.config.unit for side in media.inputs.shape[1:3])
        return Embedded(seen, np.indices((1, rows, columns)).reshape(3, -1).T, advance=max(rows, columns))

    def patches(self, frames: np.ndarray) -> np.ndarray:
        """Bytes [1 or 2, height, width, 3] as normalized rows of (channel, time, y, x). A still fills both times."""
        size = self.config.patch_size
        rows, columns = (side // size for side in frames.shape[1:3])
        pixels = normalized(frames, self.config.image_mean, self.config.image_std)
        grid = np.broadcast_to(pixels, (2, *pixels.shape[1:])).reshape(2, rows, size, columns, size, 3)
        return self._in_blocks(grid.transpose(1, 3, 5, 0, 2, 4).reshape(rows, columns, -1))

    def _in_blocks(self, grid: np.ndarray) -> np.ndarray:
        """[rows, columns, n] as [patches, n], with the patches that will merge side by side."""
        merge = self.config.spatial_merge_size
        rows, columns, size = grid.shape
        return grid.reshape(rows // merge, merge, columns // merge, merge, size).swapaxes(1, 2).reshape(-1, size)


def _stretched(table: np.ndarray, count: int) -> np.ndarray:
    """So many rows, interpolated evenly from the table's first to its last."""
    places = np.linspace(0, len(table) - 1, count, dtype=np.float32)
    below = places.astype(int)
    share = (places - np.floor(places))[:, None, None]
    return table[below] * (1 - share) + table[np.minimum(below + 1, len(table) - 1)] * share


class QwenProcessor:
    def __init__(self, config: VisionConfig, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer
        self._sizing = Sizing(config.unit, config.picture_area, config.clip_area)
        require_tokens(tokenizer, START, END, *PADS.values())
        self._pads = {kind: tokenizer.encode(pad)[0] for kind, pad in PADS.items()}

    def placeholder(self, kind: str) -> str:
        return START + PADS[kind] + END

    def view(self, attachment: Attachment, detail: Detail) -> View:
        media = open_media(attachment)
        if not isinstance(media, Picture):
            return self._view_clip(media, detail)
        size = self._sizing.picture(media.size, media.budget(detail))
        piece = self._piece("image", media.pixels(size)[None], attachment.identity)
        return View(len(piece.tokens), media.notes_at(size), [{"type": "image"}], [piece], self.placeholder("image"))

    def _view_clip(self, clip: Clip, detail: Detail) -> View:
        board = Storyboard.of(clip, detail)
        longest_label = time_label(clip.timeline.duration) + START + END  # each digit is a token
        label_tokens = len(self._tokenizer.encode(longest_label))
        copies = 2 if board.scenes else 1  # the model takes frames in pairs, and two scenes must not be blended
        timeline = clip.timeline
        is_uneven = not board.scenes and not timeline.steady  # as a screen recording is
        wanted = len(timeline.paired(board.count, timeline.allowance(detail))) if is_uneven else copies * board.count
        count, size = self._sizing.clip(clip.size, wanted, board.tokens, label_tokens)
        indices = timeline.paired(min(count, board.count), count) if is_uneven else board.indices(count // copies)
        frames = [frame for frame in clip.frames(indices, size) for _ in range(copies)]
        if len(frames) % 2:
            frames.append(frames[-1])
        said = board.words_after([time for time, _ in frames[::2]])
        text = ""
        pieces = []
        for (early, first), (late, second), words in zip(frames[::2], frames[1::2], said, strict=True):
            text += time_label((early + late) / 2) + self.placeholder("video") + self._tokenizer.escape(words)
            pieces.append(self._piece("video", np.stack([first, second]), clip.attachment.digest, (early, late)))
        tokens = len(self._tokenizer.encode(text)) + sum(len(piece.tokens) - 1 for piece in pieces)
        return View(tokens, board.notes(len(pieces)), [{"type": "video"}], pieces, text)

    def _piece(self, kind: str, frames: np.ndarray, source: str, times: tuple[float, ...] = ()) -> Media:
        _, height, width, _ = frames.shape
        tokens = [self._pads[kind]] * (height * width // self._sizing.unit**2)
        return Media(tokens, " ".join([source, *map(str, times), f"{width}x{height}"]), frames, times)

    def shot(self, piece: Media) -> Shot:
        return Shot(piece.inputs, piece.times, len(piece.tokens), self._sizing.unit)

    def segments(self, text: str, views: Sequence[View]) -> list[Segment]:
        first, *rest = _PLACEHOLDER.split(text)
        if len(rest) != len(views):
            raise MediaError(
                f"The chat template shows {len(rest)} of {len(views)} attachments: put them in user messages."
            )
        tokens = self._tokenizer.encode(
            first + "".join(view.text + after for view, after in zip(views, rest, strict=True))
        )
        return with_media(tokens, set(self._pads.values()), views)


# Safetensors

_IMPLEMENTED: formats.Implemented = {
    "rope_type": ["default"],
    "mrope_interleaved": [True],
    "attention_bias": [False],
    "attn_output_gate": [True],
    "output_gate_type": ["swish", "silu"],
}
_PATCHES = "visual.patch_embed.proj.weight"


def read_folder(folder: Folder) -> Checkpoint:
    text = _folder_text_config(formats.folder_settings(folder.config, _IMPLEMENTED))
    tensors = dict(_settled(name, tensor) for name, tensor in formats.folder_tensors(folder, text.num_experts).items())
    if "vision_config" not in folder.config or _PATCHES not in tensors:
        return Checkpoint(text, None, {name: t for name, t in tensors.items() if not name.startswith("visual.")})
    vision = _folder_vision_config(folder)
    tensors[_PATCHES] = tensors[_PATCHES].reshaped(vision.patch_numbers)
    return Checkpoint(text, vision, tensors)


def _folder_text_config(settings: formats.Settings) -> Qwen35Config:
    interval = settings.get("full_attention_interval", 4)
    kinds = settings.get("layer_types") or _layer_types(settings.get("num_hidden_layers", 0), interval)
    rotary_dim = int(settings.get("head_dim", 0) * settings.get("partial_rotary_factor", 0.25))
    derived = {"layer_types": kinds, "num_hidden_layers": len(kinds), "rotary_dim": rotary_dim}
    return Qwen35Config.model_validate({**settings, **derived})


def _folder_vision_config(folder: Folder) -> VisionConfig:
    settings = folder.config["vision_config"]
    pictures, clips = formats.processor_settings(folder)
    return VisionConfig.model_validate(
        settings
        | (settings.get("rope_parameters") or {})
        | {key: pictures[key] for key in ("image_mean", "image_std") if key in pictures}
        | {"picture_area": _areas(pictures, Sizing.picture_area), "clip_area": _areas(clips, Sizing.clip_area)}
    )


def _settled(name: str, tensor: Stored) -> tuple[str, Stored]:
    """The checkpoint's norms scale by 1 + weight, except the delta rule's and the vision tower's."""
    if name.endswith("A_log"):
        return name.replace("A_log", "decay_rate"), Stored.of(-np.exp(tensor.floats()))
    if "norm" in name and not name.startswith("visual.") and not name.endswith("linear_attn.norm.weight"):
        return name, Stored.of(1 + tensor.floats())
    return name, tensor


def _areas(processor: formats.Settings, default: tuple[int, int]) -> tuple[int, int]:
    size = processor.get("size") or {}  # despite their names, these are areas
    least, most = size.get("shortest_edge") or default[0], size.get("longest_edge") or default[1]
    return processor.get("min_pixels") or least, processor.get("max_pixels") or most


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
_VISION_NAMES = formats.modules(
    {
        "v.patch_embd": "visual.patch_embed.proj",
        "v.position_embd": "visual.pos_embed",
        "v.blk.{}.ln1": "visual.blocks.{}.norm1",
        "v.blk.{}.attn_qkv": "visual.blocks.{}.attn.qkv",
        "v.blk.{}.attn_out": "visual.blocks.{}.attn.proj",
        "v.blk.{}.ln2": "visual.blocks.{}.norm2",
        "v.blk.{}.ffn_up": "visual.blocks.{}.mlp.linear_fc1",
        "v.blk.{}.ffn_down": "visual.blocks.{}.mlp.linear_fc2",
        "v.post_ln": "visual.merger.norm",
        "mm.0": "visual.merger.linear_fc1",
        "mm.2": "visual.merger.linear_fc2",
    }
)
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
_VISION_SETTINGS = {
    "depth": "block_count",
    "hidden_size": "embedding_length",
    "intermediate_size": "feed_forward_length",
    "num_heads": "attention.head_count",
    "out_hidden_size": "projection_dim",
    **{key: key for key in ("image_size", "patch_size", "spatial_merge_size", "image_mean", "image_std")},
}


def read_gguf(file: GgufFile, mmproj: GgufFile | None) -> Checkpoint:
    language = _language_part(file)
    text = _gguf_text_config(language)
    tensors = _with_draft_head(formats.renamed(language.tensors, _TEXT_NAMES), text.num_hidden_layers)
    vision = None
    if mmproj:
        vision = _gguf_vision_config(mmproj)
        tensors |= formats.renamed(_with_whole_patches(mmproj.tensors, vision), _VISION_NAMES)
    elif file.has_vision_tower:
        vision, tower = _vision_part(file)
        tensors |= tower
    return Checkpoint(text, vision, formats.split_experts(tensors, text.num_experts))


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


def _gguf_vision_config(mmproj: GgufFile) -> VisionConfig:
    settings = formats.gguf_vision_settings(mmproj, _VISION_SETTINGS)
    deepstack = mmproj.metadata.get("clip.vision.is_deepstack_layers", [])
    derived = {
        "num_position_embeddings": (settings["image_size"] // max(settings["patch_size"], 1)) ** 2,
        "deepstack_visual_indexes": [number for number, flag in enumerate(deepstack) if flag],
        "layer_norm_eps": mmproj.metadata.get("clip.vision.attention.layer_norm_epsilon", 1e-6),
    }
    return VisionConfig.model_validate(settings | derived)


def _with_draft_head(tensors: Mapping[str, Stored], layers: int) -> dict[str, Stored]:
    """The block after the last layer is the draft head's. Its other tensors, if any, are copies of the model's."""
    return {
        name.replace(f"layers.{layers}.", "mtp.layers.0.", 1): tensor
        for name, tensor in tensors.items()
        if not name.startswith(f"blk.{layers}.nextn.")
    }


def _with_whole_patches(tensors: Mapping[str, Stored], vision: VisionConfig) -> Mapping[str, Stored]:
    """Join the patch embedding, which the converter cuts into a half for each frame."""
    others = dict(tensors)
    halves = [others.pop(name) for name in ("v.patch_embd.weight", "v.patch_embd.weight.1") if name in tensors]
    if [2 * half.size for half in halves] != [vision.hidden_size * vision.patch_numbers] * 2:
        return tensors  # the check of shapes will say so
    whole = np.stack([half.floats().reshape(-1, 3, vision.patch_size**2) for half in halves], 2)
    return others | {"v.patch_embd.weight": Stored.of(whole.reshape(len(whole), -1)).converted(halves[0].kind)}


# Ollama's own blobs: one GGUF with the vision tower inside, and other names and keys than llama.cpp's

# Other names for what the file says elsewhere too.
_REPEATS = ("image_token_id", "vision_start_token_id", "vision_end_token_id", "mrope_sections", "rope.mrope_section")
_OLLAMA_NAMES = formats.modules(
    {
        "v.patch_embed": "visual.patch_embed.proj",
        "v.pos_embed": "visual.pos_embed",
        "v.blk.{}.attn_qkv": "visual.blocks.{}.attn.qkv",
        "v.blk.{}.attn_out": "visual.blocks.{}.attn.proj",
        **{
            f"v.blk.{{}}.{x}": f"visual.blocks.{{}}.{x}" for x in ("norm1", "norm2", "mlp.linear_fc1", "mlp.linear_fc2")
        },
        **{f"v.merger.{x}": f"visual.merger.{x}" for x in ("norm", "linear_fc1", "linear_fc2")},
    }
)
_OLLAMA_SETTINGS = {
    "depth": "block_count",
    "hidden_size": "embedding_length",
    "num_heads": "attention.head_count",
    "layer_norm_eps": "attention.layer_norm_epsilon",
    "rope_theta": "rope.freq_base",
    **{key: key for key in ("patch_size", "spatial_merge_size", "temporal_patch_size", "deepstack_visual_indexes")},
    **{key: key for key in ("image_mean", "image_std")},
}


def _language_part(file: GgufFile) -> GgufFile:
    """The language model, as llama.cpp would describe it. A file of llama.cpp's comes back as it is.

    Ollama's older `mtp.*` tensors stay out: whether their norms have had 1 added differs from blob to blob.
    """
    prefix = f"{file.architecture}."
    metadata = {key: value for key, value in file.metadata.items() if not key.startswith(f"{prefix}vision.")}
    for key in _REPEATS:
        metadata.pop(prefix + key, None)
    if not metadata.pop(f"{prefix}rope.mrope_interleaved", True):
        raise formats.unimplemented(file, f"{prefix}rope.mrope_interleaved")
    if f"{prefix}norm_top_k_prob" in metadata:
        metadata[f"{prefix}expert_weights_norm"] = metadata.pop(f"{prefix}norm_top_k_prob")
    key_heads = metadata.get(f"{prefix}attention.head_count_kv")
    if isinstance(key_heads, list) and 0 in key_heads:
        metadata[f"{prefix}attention.recurrent_layers"] = [heads == 0 for heads in key_heads]
    tensors = {name: tensor for name, tensor in file.tensors.items() if not name.startswith(("v.", "mtp."))}
    return replace(file, metadata=metadata, tensors=tensors)


def _vision_part(file: GgufFile) -> tuple[VisionConfig, dict[str, Stored]]:
    """The tower's config, and its tensors under our names."""
    tensors = formats.renamed(_with_fused_attention(file), _OLLAMA_NAMES)

    def need(name: str) -> Stored:
        if name not in tensors:
            raise LoadError(f"{file.path.name} lacks the tensor {name}: pull the model again.")
        return tensors[name]

    metadata = file.under(f"{file.architecture}.vision.")
    settings = {name: metadata[key] for name, key in _OLLAMA_SETTINGS.items() if key in metadata}
    if "shortest_edge" in metadata and "longest_edge" in metadata:
        settings["picture_area"] = metadata["shortest_edge"], metadata["longest_edge"]
    sizes = {
        "intermediate_size": need("visual.blocks.0.mlp.linear_fc1.weight").rows,
        "num_position_embeddings": need("visual.pos_embed.weight").rows,
        "out_hidden_size": file.need(f"{file.architecture}.embedding_length"),
    }
    config = VisionConfig.model_validate(settings | sizes)
    tensors[_PATCHES] = need(_PATCHES).reshaped(config.patch_numbers)
    return config, tensors


def _with_fused_attention(file: GgufFile) -> dict[str, Stored]:
    """The tower's tensors, with each block's query, key and value projections joined as the checkpoint has them."""
    tensors = {name: tensor for name, tensor in file.tensors.items() if name.startswith("v.")}
    for query in [name for name in tensors if re.fullmatch(r".*\.attn_q\.(weight|bias)", name)]:
        names = [query.replace("attn_q", f"attn_{x}") for x in "qkv"]
        if len({tensors[name].columns if name in tensors else None for name in names}) == 1:
            fused = Stored.stacked([tensors.pop(name) for name in names])
            tensors[query.replace("attn_q", "attn_qkv")] = fused.reshaped(fused.size) if "bias" in query else fused
    return tensors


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
    vision=Vision("qwen3vl_merger", QwenProcessor, VisionTower),
    draft_head=MultiTokenHead,
    spare_template=str(ASSETS / "templates" / "qwen3_5.jinja"),
    template_defaults=template_defaults,
)
