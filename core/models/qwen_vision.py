"""The vision tower of Qwen3-VL and its successors, with its processor and its positions."""

import math
import re
from collections.abc import Generator, Sequence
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
from core.models.family import (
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
from core.request.errors import MediaError
from core.request.groups import Detail
from core.request.request import Attachment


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
