"""What a family's file provides: a config, readers for both formats, a forward pass, and perhaps a vision tower."""

from collections.abc import Callable, Generator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Annotated, Any, NamedTuple, Protocol, Self

import numpy as np
from pydantic import BaseModel, Field, NonNegativeInt, PositiveFloat, PositiveInt, model_validator

from core.kernels.graph import Value
from core.kernels.ops import Rotary, frequencies
from core.kernels.state import Array, LayerState
from core.models.rope_scaling import stretched
from core.models.weights import Recorded, Weights
from core.prompt.segments import Media, MediaProcessor
from core.prompt.tokenizer import Tokenizer
from core.reply.format import COMMON_FORMAT, ReplyFormat
from core.request.groups import Thinking
from core.sampling.defaults import OTHER, Defaults
from core.weights.folder import Folder
from core.weights.gguf_file import GgufFile
from core.weights.lora import LowRank
from core.weights.stored import Stored

CHATML_ENDS = ("<|im_end|>", "<|endoftext|>")
Colour = tuple[float, float, float]
Depth = Annotated[int, Field(gt=0, le=1024)]
Sixteens = Annotated[int, Field(gt=0, multiple_of=16)]  # the kernels take these in whole vectors


class TextConfig(BaseModel, frozen=True, allow_inf_nan=False):
    """What most language models have, under the names of a `config.json`. A family's own config adds to it."""

    vocab_size: PositiveInt
    hidden_size: Sixteens
    num_hidden_layers: Depth
    max_position_embeddings: PositiveInt
    rms_norm_eps: float
    intermediate_size: NonNegativeInt = 0
    biased: frozenset[str] = frozenset()  # the projections that have a bias, such as `q_proj`

    num_attention_heads: PositiveInt
    num_key_value_heads: PositiveInt
    head_dim: PositiveInt
    rotary_dim: PositiveInt
    rope_theta: PositiveFloat
    rope_factors: tuple[PositiveFloat, ...] = ()  # each frequency is divided by its own, to stretch the context
    rope_magnitude: PositiveFloat = 1

    num_experts: Annotated[int, Field(ge=0, le=4096)] = 0
    num_experts_per_tok: NonNegativeInt = 0
    moe_intermediate_size: Sixteens = 0
    shared_expert_intermediate_size: NonNegativeInt = 0
    norm_topk_prob: bool = True  # whether the chosen experts' shares add up to 1

    @model_validator(mode="before")
    @classmethod
    def _with_stretched_rope(cls, settings: Mapping[str, Any]) -> dict[str, Any]:
        return {**settings, **stretched(settings)}

    @model_validator(mode="after")
    def _is_consistent(self) -> Self:
        """The kernels check no bounds."""
        if self.num_attention_heads % self.num_key_value_heads:
            raise ValueError("num_attention_heads is no multiple of num_key_value_heads")
        if self.rotary_dim % 2 or self.rotary_dim > self.head_dim:
            raise ValueError("the rotary dimensions do not fit in head_dim")
        if len(self.rope_factors) not in (0, self.rotary_dim // 2):
            raise ValueError("there is not one rope factor for each frequency")
        if self.num_experts and not 0 < self.num_experts_per_tok <= self.num_experts:
            raise ValueError("num_experts_per_tok does not fit num_experts")
        return self

    @cached_property
    def rotary(self) -> Rotary:
        slowed = frequencies(self.rope_theta, self.rotary_dim) / np.array(self.rope_factors or 1, np.float32)
        return Rotary(slowed, self.rotary_axes, self.rope_magnitude)

    @property
    def rotary_axes(self) -> np.ndarray | None:
        return None

    def logits(self, x: Value) -> Value:
        """What becomes of the output head's results."""
        return x

    @property
    def qkv_rows(self) -> dict[str, int]:
        keys = self.num_key_value_heads * self.head_dim
        return {"q_proj": self.num_attention_heads * self.head_dim, "k_proj": keys, "v_proj": keys}

    def in_own_order(self, module: str, change: LowRank) -> LowRank:
        """Takes an adapter's change from a safetensors checkpoint's order of heads to this model's."""
        return change


@dataclass(frozen=True)
class Checkpoint:
    """A model as both formats are read into it, so that one forward pass serves them.

    Tensors have a safetensors checkpoint's names, less the prefix; the vision tower's begin with `visual.`. A norm's
    weight is its whole scale, and each expert has its own three names.
    """

    text: Any  # the family's `TextConfig`
    vision: Any  # its tower's config, or None
    tensors: Mapping[str, Stored]


class Embedded(NamedTuple):
    """The language model's input for some tokens."""

    embeddings: Array
    offsets: np.ndarray  # [tokens, 3]: time, height and width, from the state's position
    advance: int  # how far that position then moves
    mutual: bool = False  # whether they attend to each other both ways, and so must be read in one step
    side: Array | None = None  # their side input, if it is not that of their token ids

    @classmethod
    def in_line(cls, embeddings: Array, *, mutual: bool = False) -> "Embedded":
        """Each token stands one place after the last, as in text."""
        return cls(embeddings, np.arange(len(embeddings))[:, None].repeat(3, 1), len(embeddings), mutual)


Lookup = Callable[[Sequence[int]], Array]


class SideInput(NamedTuple):
    """A second input of the forward pass, which its layers take beside the residual stream."""

    width: int
    lookup: Lookup
    earlier: int = 0  # so many tokens before those that are wanted come with them, and -1 before the first


class Tower(Protocol):
    def __call__(self, frames: np.ndarray) -> Generator[float, None, Array]:
        """Pauses after each layer, with the share done, so that a large image can be stopped and holds nobody up."""

    def embed(self, media: Media, seen: Array, lookup: Lookup) -> Embedded:
        """What the tower has seen, as the input for all of the media's tokens."""


@dataclass(frozen=True)
class Vision:
    """How a family takes in images and video. Both parts are made from its vision config."""

    projectors: tuple[str, ...]  # as its mmproj files name their type
    processor: Callable[[Any, Tokenizer], MediaProcessor]
    tower: Callable[[Any, Weights, Tokenizer], Tower]
    comes_with: Callable[[GgufFile], bool] = lambda model: True  # whether this size was published with a tower


class DraftHead(Protocol):
    """Guesses the next tokens, for speculative decoding."""

    remember: Recorded
    """Keeps up with the model, from each token's embedding and the hidden state before it."""

    def draft(
        self, states: Mapping[str, LayerState], hidden: Array, position: int, token: int, count: int
    ) -> list[int]:
        """Up to `count` tokens to follow `token`. The states are left as they were."""


@dataclass(frozen=True)
class Family:
    name: str
    model_types: tuple[str, ...]  # in a config.json
    architectures: tuple[str, ...]  # in a GGUF
    read_folder: Callable[[Folder], Checkpoint]
    read_gguf: Callable[[GgufFile, GgufFile | None], Checkpoint] | None  # with its mmproj
    forward: Callable[..., Value]
    """With a config and `Weights`: from embeddings, and any side input, to hidden states after the last norm."""
    end_tokens: tuple[str, ...]  # these end a turn, even where the model's files do not list them
    reply_format: ReplyFormat = COMMON_FORMAT  # where the template does not show one
    sampling: Callable[[Any], Defaults] = lambda config: OTHER
    vision: Vision | None = None
    side_input: Callable[[Any, Weights], SideInput | None] = lambda config, weights: None
    draft_head: Callable[[Any, Weights, int], DraftHead] | None = None  # with the size of the vocabulary
    telling_token: str | None = None  # tells its GGUFs from those of a later family with the same architecture
    spare_template: str | None = None  # for files that have none
    template_defaults: Callable[[Thinking], Mapping[str, Any]] | None = None
    overflows_float16: bool = False  # whether its activations outgrow that type
    tokens_without_embedding: int = 0  # how many its tokenizers may list past the embedding's end
