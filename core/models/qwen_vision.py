"""The vision tower of Qwen3-VL and its successors, with its processor, and what else their files have in common."""

import math
import re
from collections.abc import Generator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Literal, Self

import numpy as np
from pydantic import BaseModel, PositiveInt, model_validator

from core.kernels import ops
from core.kernels.graph import Value
from core.kernels.state import Array, to_numpy
from core.media.loader import Clip, open_media
from core.media.picture import Picture
from core.media.sizing import Sizing
from core.media.storyboard import Storyboard
from core.media.timeline import time_label
from core.models import formats
from core.models.family import (
    Checkpoint,
    Colour,
    Depth,
    Embedded,
    Lookup,
    TextConfig,
    Vision,
)
from core.models.frames import require_tokens
from core.models.layers import EncoderLayer, normalized
from core.models.weights import Weights
from core.prompt.segments import Media, Segment, Shot, View, with_media
from core.prompt.tokenizer import Tokenizer
from core.request.errors import LoadError, MediaError
from core.request.groups import Detail
from core.request.request import Attachment
from core.weights.folder import Folder
from core.weights.gguf_file import GgufFile
from core.weights.stored import Stored


class MropeConfig(TextConfig, frozen=True):
    mrope_section: tuple[int, int, int] = (11, 11, 10)  # how many frequencies follow time, height and width

    @property
    def rotary_axes(self) -> np.ndarray:
        """M-RoPE: the frequencies take turns among the three axes."""
        pairs = np.arange(self.rotary_dim // 2)
        return np.where(pairs // 3 < np.array(self.mrope_section)[pairs % 3], pairs % 3, 0)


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
    deepstack_visual_indexes: tuple[int, ...] = ()  # the blocks whose results the first text layers also get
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
        if list(self.deepstack_visual_indexes) != sorted({*self.deepstack_visual_indexes} & {*range(self.depth)}):
            raise ValueError("deepstack_visual_indexes are not blocks of the tower, in order")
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

        def merge(merger: Weights, x: Value) -> Value:
            hidden = ops.gelu(merger.linear("linear_fc1", x, merged))
            return merger.linear("linear_fc2", hidden, config.out_hidden_size)

        def merge_early(merger: Weights, x: Value) -> Value:
            return merge(merger, merger.layer_norm("norm", x))

        self._embed = weights.record(embed, config.patch_numbers, width)
        self._blocks = [weights.record(partial(block, weights / "blocks" / n), width) for n in range(config.depth)]
        self._norm = weights.record(partial(weights.layer_norm, "merger.norm"), width)
        self._merge = weights.record(partial(merge, weights / "merger"), merged)
        self._early_mergers = {
            block: weights.record(partial(merge_early, weights / "deepstack_merger_list" / number), merged)
            for number, block in enumerate(config.deepstack_visual_indexes)
        }

    def __call__(self, frames: np.ndarray) -> Generator[float, None, Array]:
        rows, columns = (side // self.config.patch_size for side in frames.shape[1:3])
        places = _stretched(_stretched(self._places, rows).swapaxes(0, 1), columns).swapaxes(0, 1)
        (x,) = self._embed(self.patches(frames), self._in_blocks(places))
        positions = self._in_blocks(np.indices((rows, columns)).transpose(1, 2, 0))
        tokens = len(x) // self.config.spatial_merge_size**2
        early = []
        for number, block in enumerate(self._blocks):
            (x,) = block(x, positions=positions)
            if merger := self._early_mergers.get(number):
                early += merger(x.reshape(tokens, -1))
            yield (number + 1) / len(self._blocks)
        (seen,) = self._merge(self._norm(x)[0].reshape(tokens, -1))
        return np.hstack([to_numpy(part) for part in (seen, *early)]) if early else seen

    def embed(self, media: Media, seen: Array, lookup: Lookup) -> Embedded:
        """Row y, column x of an image lies at (p, p + y, p + x), and the text goes on past its longer side."""
        rows, columns = (side // self.config.unit for side in media.inputs.shape[1:3])
        offsets, width = np.indices((1, rows, columns)).reshape(3, -1).T, self.config.out_hidden_size
        side = seen[:, width:] if self._early_mergers else None
        return Embedded(seen[:, :width], offsets, advance=max(rows, columns), side=side)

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


VISION = Vision(("qwen3vl_merger",), QwenProcessor, VisionTower)

# Safetensors

_PATCHES = "visual.patch_embed.proj.weight"


def from_folder(folder: Folder, text: TextConfig, tensors: dict[str, Stored]) -> Checkpoint:
    """With the tower, if the checkpoint has one."""
    if "vision_config" not in folder.config or _PATCHES not in tensors:
        return Checkpoint(text, None, {name: t for name, t in tensors.items() if not name.startswith("visual.")})
    vision = _folder_vision_config(folder)
    return Checkpoint(text, vision, tensors | {_PATCHES: tensors[_PATCHES].reshaped(vision.patch_numbers)})


def _folder_vision_config(folder: Folder) -> VisionConfig:
    settings = folder.config["vision_config"]
    pictures, clips = formats.processor_settings(folder)
    return VisionConfig.model_validate(
        settings
        | (settings.get("rope_parameters") or {})
        | {key: pictures[key] for key in ("image_mean", "image_std") if key in pictures}
        | {"picture_area": _areas(pictures, Sizing.picture_area), "clip_area": _areas(clips, Sizing.clip_area)}
    )


def _areas(processor: formats.Settings, default: tuple[int, int]) -> tuple[int, int]:
    size = processor.get("size") or {}  # despite their names, these are areas
    least, most = size.get("shortest_edge") or default[0], size.get("longest_edge") or default[1]
    return processor.get("min_pixels") or least, processor.get("max_pixels") or most


# GGUF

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
_VISION_SETTINGS = {
    "depth": "block_count",
    "hidden_size": "embedding_length",
    "intermediate_size": "feed_forward_length",
    "num_heads": "attention.head_count",
    "out_hidden_size": "projection_dim",
    **{key: key for key in ("image_size", "patch_size", "spatial_merge_size", "image_mean", "image_std")},
}


def from_gguf(file: GgufFile, mmproj: GgufFile | None, text: TextConfig, tensors: dict[str, Stored]) -> Checkpoint:
    """With the tower of the mmproj or of the file itself, if there is one."""
    vision = None
    tower: dict[str, Stored] = {}
    if mmproj:
        vision = _gguf_vision_config(mmproj)
        mergers = {
            f"v.deepstack.{block}.{theirs}": f"visual.deepstack_merger_list.{number}.{ours}"
            for number, block in enumerate(vision.deepstack_visual_indexes)
            for theirs, ours in (("norm", "norm"), ("fc1", "linear_fc1"), ("fc2", "linear_fc2"))
        }
        tower = formats.renamed(_with_whole_patches(mmproj.tensors, vision), _VISION_NAMES | formats.modules(mergers))
    elif file.has_vision_tower:
        vision, tower = _vision_part(file)
    return Checkpoint(text, vision, formats.split_experts(tensors | tower, text.num_experts))


def _gguf_vision_config(mmproj: GgufFile) -> VisionConfig:
    settings = formats.gguf_vision_settings(mmproj, _VISION_SETTINGS)
    deepstack = mmproj.metadata.get("clip.vision.is_deepstack_layers", [])
    derived = {
        "num_position_embeddings": (settings["image_size"] // max(settings["patch_size"], 1)) ** 2,
        "deepstack_visual_indexes": [number for number, flag in enumerate(deepstack) if flag],
        "layer_norm_eps": mmproj.metadata.get("clip.vision.attention.layer_norm_epsilon", 1e-6),
    }
    return VisionConfig.model_validate(settings | derived)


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


def language_part(file: GgufFile) -> GgufFile:
    """The language model, as llama.cpp would describe it. A file of llama.cpp's comes back as it is.

    Ollama's older `mtp.*` tensors stay out: whether their norms have had 1 added differs from blob to blob.
    """
    prefix = f"{file.architecture}."
    metadata = {key: value for key, value in file.metadata.items() if not key.startswith(f"{prefix}vision.")}
    for key in _REPEATS:
        metadata.pop(prefix + key, None)
    if not metadata.pop(f"{prefix}rope.mrope_interleaved", True):
        raise formats.unimplemented(file, f"{prefix}rope.mrope_interleaved")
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
