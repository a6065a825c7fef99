"""Gemma 3: five layers in six see only a sliding window, and each half of a layer is normed before and after."""

import math
from collections.abc import Generator, Mapping, Sequence
from dataclasses import replace
from functools import cached_property, partial
from typing import Any

import numpy as np
from PIL import Image
from pydantic import PositiveFloat, PositiveInt

from core.kernels import ops
from core.kernels.graph import Value
from core.kernels.state import Array
from core.media.loader import Clip
from core.media.picture import Picture
from core.media.pixels import Size, at_most
from core.media.storyboard import Storyboard
from core.models import formats, rope_scaling, siglip
from core.models.family import Checkpoint, Embedded, Family, Lookup, TextConfig, Vision
from core.models.frames import FrameProcessor, frame_label, frames_view, picture_view, require_tokens
from core.models.layers import gated_mlp
from core.models.weights import Weights
from core.prompt.segments import Media, Segment, View, with_media
from core.prompt.tokenizer import Tokenizer
from core.reply.format import JSON_CALLS
from core.request.errors import NotNativeError
from core.request.groups import Detail, Sampling
from core.request.request import Attachment
from core.sampling.defaults import NEUTRAL, Defaults
from core.system.paths import ASSETS
from core.weights.folder import Folder
from core.weights.gguf_file import GgufFile
from core.weights.stored import Stored


class Gemma3Config(TextConfig, frozen=True):
    """`rope_theta` and `rope_factors` are those of the layers that see everything."""

    sliding_layers: frozenset[int]
    sliding_window: PositiveInt
    rope_local_base_freq: PositiveFloat
    query_pre_attn_scalar: PositiveFloat

    @cached_property
    def local_rotary(self) -> ops.Rotary:
        return ops.Rotary(ops.frequencies(self.rope_local_base_freq, self.head_dim))


def forward(config: Gemma3Config, weights: Weights, x: Value) -> Value:
    x = x * math.sqrt(config.hidden_size)
    for number in range(config.num_hidden_layers):
        layer = weights / "layers" / number
        slides = number in config.sliding_layers
        y = attention(config, layer / "self_attn", layer.rms_norm("input_layernorm", x), slides=slides)
        x = x + layer.rms_norm("post_attention_layernorm", y)
        y = layer.rms_norm("pre_feedforward_layernorm", x)
        y = gated_mlp(layer / "mlp", y, config.intermediate_size, partial(ops.gelu, tanh=True))
        x = x + layer.rms_norm("post_feedforward_layernorm", y)
    return weights.rms_norm("norm", x)


def attention(config: Gemma3Config, weights: Weights, x: Value, *, slides: bool) -> Value:
    rotary, window = (config.local_rotary, config.sliding_window) if slides else (config.rotary, 0)
    q, k, v = (y.heads(config.head_dim) for y in weights.linears(x, config.qkv_rows))
    q, k = ops.rope(weights.rms_norm("q_norm", q), rotary), ops.rope(weights.rms_norm("k_norm", k), rotary)
    cache = ops.KvCache(weights.prefix, config.num_key_value_heads, config.head_dim, window)
    attended = ops.attention(q, k, v, cache, scale=config.query_pre_attn_scalar**-0.5)
    return weights.linear("o_proj", attended.flatten(), x.width)


# Vision

START, END = "<start_of_image>", "<end_of_image>"
_AROUND = f"\n\n{START}{END}\n\n"  # an image's own tokens stand in the middle
_IMAGE = -1  # marks their place among a prompt's tokens
_NORM, _PROJECTION = "multi_modal_projector.mm_soft_emb_norm", "multi_modal_projector.mm_input_projection"


class Gemma3Tower:
    """SigLIP over the whole image, whose patches are then averaged in square blocks."""

    def __init__(self, config: siglip.SiglipConfig, weights: Weights, tokenizer: Tokenizer) -> None:
        self.config = config
        self._encoder = siglip.Siglip(config, weights)
        projector = replace(weights, eps=config.layer_norm_eps, biased=(), bulk=True)

        def project(x: Value) -> Value:
            """It undoes the scale that the forward pass gives its input, which is meant for text alone."""
            seen = projector.linear(_PROJECTION, projector.rms_norm(_NORM, x), config.out_hidden_size)
            return seen * config.out_hidden_size**-0.5

        self._project = weights.record(project, config.hidden_size)

    def __call__(self, frames: np.ndarray) -> Generator[float, None, Array]:
        patches = yield from self._encoder(frames[0])
        return self._project(patches.mean(1))[0]

    def embed(self, media: Media, seen: Array, lookup: Lookup) -> Embedded:
        return Embedded.in_line(seen, mutual=True)


class Gemma3Processor(FrameProcessor):
    """Every image and frame is stretched to one square, and so takes the same number of tokens."""

    def __init__(self, config: siglip.SiglipConfig, tokenizer: Tokenizer) -> None:
        require_tokens(tokenizer, START, END)
        super().__init__(tokenizer, START)
        self._size = Size(config.image_size, config.image_size)
        self._tokens = [tokenizer.id_of("<image_soft_token>") or 0] * config.tile_tokens
        self._around = len(tokenizer.encode(_AROUND))

    def view(self, attachment: Attachment, detail: Detail) -> View:
        view = super().view(attachment, detail)
        return replace(view, tokens=view.tokens + self._around * len(view.pieces))

    def segments(self, text: str, views: Sequence[View]) -> list[Segment]:
        """The blank lines may merge with the text beside them, so they are written in before it is tokenized."""
        self.check_shown(text, views)
        start = self.tokenizer.id_of(START)
        tokens = []
        for token in self.tokenizer.encode(text.replace(START, _AROUND)):
            tokens += [token, _IMAGE] if token == start else [token]
        return with_media(tokens, [_IMAGE], views)

    def _view_picture(self, picture: Picture, detail: Detail) -> View:
        piece = self._piece(picture.pixels(at_most(picture.size, 2 * self._size.width)), picture.attachment.identity)
        return picture_view(picture, piece, picture.budget(detail), self._size)

    def _view_clip(self, clip: Clip, detail: Detail) -> View:
        board = Storyboard.of(clip, detail)
        each = len(self._tokens) + self._around + len(self.tokenizer.encode(frame_label(clip.timeline.duration)))
        indices = board.indices(max(min(board.count, board.tokens // each), 1))
        frames = clip.frames(indices, at_most(clip.size, 2 * self._size.width))
        pieces = [self._piece(pixels, f"{clip.attachment.digest} {time}", time) for time, pixels in frames]
        return frames_view(board, "A video:", pieces, self.tokenizer)

    def _piece(self, pixels: np.ndarray, digest: str, *times: float) -> Media:
        square = Image.fromarray(pixels).resize(self._size, Image.Resampling.BILINEAR)
        return Media(self._tokens, digest, np.array([square]), times)


def _with_tower(text: Gemma3Config, vision: siglip.SiglipConfig, tensors: Mapping[str, Stored]) -> Checkpoint:
    """Both formats keep the projection transposed."""
    tensors = vision.with_whole_patches(tensors)
    if projection := tensors.get(name := f"visual.{_PROJECTION}.weight"):
        tensors[name] = Stored.of(projection.floats().T).converted(projection.kind)
    return Checkpoint(text, vision, tensors)


def _patches_to_a_token(settings: Mapping[str, Any], tokens: int) -> int:
    """Along each side."""
    return settings.get("image_size", 224) // settings.get("patch_size", 16) // math.isqrt(tokens)


def _config(settings: dict[str, Any], slides: Sequence[bool] | None, pattern: int) -> Gemma3Config:
    """Unless the file lists which layers slide, all do but the last of each `pattern`."""
    layers = range(min(settings["num_hidden_layers"], 1025))  # so that a damaged count costs no memory
    derived = {
        "sliding_layers": [n for n in layers if (slides[n] if slides else (n + 1) % pattern)],
        "rotary_dim": settings["head_dim"],
    }
    return Gemma3Config.model_validate(settings | derived)


# Safetensors

_DEFAULTS: dict[str, Any] = {  # what transformers takes for a key that is left out, as the larger models' configs do
    "vocab_size": 262_208,
    "hidden_size": 2304,
    "intermediate_size": 9216,
    "num_hidden_layers": 26,
    "num_attention_heads": 8,
    "num_key_value_heads": 4,
    "head_dim": 256,
    "max_position_embeddings": 131_072,
    "rms_norm_eps": 1e-6,
    "query_pre_attn_scalar": 256,
    "sliding_window": 4096,
    "rope_theta": 1_000_000,
    "rope_local_base_freq": 10_000,
}
_IMPLEMENTED: formats.Implemented = {
    "hidden_act": ["gelu_pytorch_tanh"],
    "hidden_activation": ["gelu_pytorch_tanh"],
    "attention_bias": [False],
    "use_bidirectional_attention": [False],
    "attn_logit_softcapping": [],
    "final_logit_softcapping": [],
}


def read_folder(folder: Folder) -> Checkpoint:
    text = _folder_config(formats.folder_settings(folder.config, _IMPLEMENTED))
    tensors = dict(_settled(*named) for named in formats.folder_tensors(folder, 0, tied_by_default=True).items())
    if folder.architecture == "gemma3_text" or formats.is_without_tower(folder, tensors):
        return Checkpoint(text, None, tensors)
    pictures, _ = formats.processor_settings(folder)
    formats.check_implemented(pictures, {"do_pan_and_scan": [False], "resample": [Image.Resampling.BILINEAR]})
    settings = folder.config.get("vision_config") or {}
    vision = siglip.SiglipConfig.model_validate(
        settings
        | {key: pictures[key] for key in ("image_mean", "image_std") if key in pictures}
        | {"scale_factor": _patches_to_a_token(settings, folder.config.get("mm_tokens_per_image", 256))}
        | {"out_hidden_size": text.hidden_size}
    )
    return _with_tower(text, vision, tensors)


def _folder_config(given: dict[str, Any]) -> Gemma3Config:
    """Newer configs have rotary settings for each type of layer, and older ones only those of the full layers."""
    full, local = given.get("full_attention") or {}, given.get("sliding_attention") or {}
    formats.check_implemented(full, {"rope_type": rope_scaling.KINDS})
    formats.check_implemented(local, {"rope_type": ["default"]})
    settings = _DEFAULTS | given | full | ({"rope_local_base_freq": local["rope_theta"]} if local else {})
    kinds = settings.get("layer_types", ())
    if other := set(kinds) - {"full_attention", "sliding_attention"}:
        raise NotNativeError(f"layer_types has {min(other)}")
    slides = [kind == "sliding_attention" for kind in kinds]
    return _config(settings, slides, settings.get("sliding_window_pattern", 6))


def _settled(name: str, tensor: Stored) -> tuple[str, Stored]:
    """The checkpoint's RMS norms scale by 1 + weight."""
    if name.endswith("norm.weight") and (not name.startswith("visual.") or _NORM in name):
        return name, Stored.of(1 + tensor.floats())
    return name.replace("projection_weight", "projection.weight"), tensor


# GGUF, as llama.cpp or Ollama writes it

_TEXT_NAMES = formats.TEXT_NAMES | formats.modules(
    {
        "blk.{}.post_attention_norm": "layers.{}.post_attention_layernorm",
        "blk.{}.ffn_norm": "layers.{}.pre_feedforward_layernorm",
        "blk.{}.post_ffw_norm": "layers.{}.post_feedforward_layernorm",
    }
)
_PROJECTOR = {"mm.soft_emb_norm": f"visual.{_NORM}", "mm.input_projection": f"visual.{_PROJECTION}"}
_OWN_KEYS = (
    "attention.sliding_window",
    "attention.sliding_window_pattern",
    "rope.freq_base_swa",
)
_OLLAMA_KEYS = {"rope.global.freq_base": "rope.freq_base", "rope.local.freq_base": "rope.freq_base_swa"}
_OLLAMA_NAMES = {
    "patch_embedding": "patch_embd",
    "position_embedding": "position_embd",
    "post_layernorm": "post_ln",
    "layer_norm": "ln",
    "attn_output": "attn_out",
    "mlp.fc1": "ffn_up",
    "mlp.fc2": "ffn_down",
    "mm.mm_": "mm.",
}
_LAYERS_OF_27B = 62


def read_gguf(file: GgufFile, mmproj: GgufFile | None) -> Checkpoint:
    language = _language_part(file)
    text, tensors = _gguf_config(language), formats.renamed(language.tensors, _TEXT_NAMES)
    if not (mmproj := mmproj or (_vision_part(file) if file.has_vision_tower else None)):
        return Checkpoint(text, None, tensors)
    settings, tower = siglip.read_mmproj(mmproj, _PROJECTOR)
    vision = siglip.SiglipConfig(**settings, scale_factor=mmproj.metadata.get("clip.vision.projector.scale_factor", 4))
    return _with_tower(text, vision, tensors | tower)


def _gguf_config(file: GgufFile) -> Gemma3Config:
    own = file.under("gemma3.")
    settings = _DEFAULTS | formats.gguf_settings(file, _OWN_KEYS)
    is_27b = settings["num_hidden_layers"] == _LAYERS_OF_27B  # no key holds the one size's own scale of queries
    settings |= {
        "sliding_window": own.get("attention.sliding_window") or 1,
        "rope_local_base_freq": own.get("rope.freq_base_swa", _DEFAULTS["rope_local_base_freq"]),
        "query_pre_attn_scalar": settings["hidden_size"] // settings["num_attention_heads"]
        if is_27b
        else settings["head_dim"],
    }
    pattern = own.get("attention.sliding_window_pattern", 6) if own.get("attention.sliding_window") else 1
    return _config(settings, pattern, 6) if isinstance(pattern, list) else _config(settings, None, pattern)


def _language_part(file: GgufFile) -> GgufFile:
    """Ollama's blobs leave out what its own code takes for granted. A file of llama.cpp's comes back as it is."""
    own = file.under("gemma3.")
    if not file.has_vision_tower and not own.keys() & _OLLAMA_KEYS and "attention.layer_norm_rms_epsilon" in own:
        return file
    own = {_OLLAMA_KEYS.get(key, key): value for key, value in own.items() if not key.startswith(("vision.", "mm."))}
    own.setdefault("attention.layer_norm_rms_epsilon", _DEFAULTS["rms_norm_eps"])
    if file.has_vision_tower and "rope.scaling.type" not in own:  # as in all the sizes that see
        own |= {"rope.scaling.type": "linear", "rope.scaling.factor": 8.0}
    if own.get("final_logit_softcapping") == 30:  # Gemma 2's, which its converter once wrote for any model
        del own["final_logit_softcapping"]
    metadata = {key: value for key, value in file.metadata.items() if not key.startswith("gemma3.")}
    tensors = {name: tensor for name, tensor in file.tensors.items() if not name.startswith(("v.", "mm."))}
    return replace(file, metadata=metadata | {f"gemma3.{key}": value for key, value in own.items()}, tensors=tensors)


def _vision_part(file: GgufFile) -> GgufFile:
    """The tower in one of Ollama's blobs, as the mmproj that llama.cpp would have."""
    settings = {"image_mean": [0.5] * 3, "image_std": [0.5] * 3, "attention.layer_norm_epsilon": 1e-6}
    settings |= file.under("gemma3.vision.")
    tokens = file.metadata.get("gemma3.mm.tokens_per_image", 256)
    sizes = {"projection_dim": file.need("gemma3.embedding_length")}
    sizes["projector.scale_factor"] = _patches_to_a_token(settings, tokens)
    tensors = {name: tensor for name, tensor in file.tensors.items() if name.startswith(("v.", "mm."))}
    for theirs, usual in _OLLAMA_NAMES.items():
        tensors = {name.replace(theirs, usual): tensor for name, tensor in tensors.items()}
    metadata = {f"clip.vision.{key}": value for key, value in (*settings.items(), *sizes.items())}
    return replace(file, metadata=metadata, tensors=tensors)


def _comes_with_tower(model: GgufFile) -> bool:
    """Just the sizes that see have a stretched context."""
    return model.metadata.get("gemma3.rope.scaling.type") == "linear"


_SAMPLING = Sampling(temperature=1, top_k=64, top_p=0.95).over(NEUTRAL)

FAMILY = Family(
    name="Gemma 3",
    model_types=("gemma3", "gemma3_text"),
    architectures=("gemma3",),
    read_folder=read_folder,
    read_gguf=read_gguf,
    forward=forward,
    end_tokens=("<end_of_turn>",),
    reply_format=JSON_CALLS,
    sampling=lambda config: Defaults(thinking=_SAMPLING, plain=_SAMPLING),
    vision=Vision(("gemma3",), Gemma3Processor, Gemma3Tower, _comes_with_tower),
    spare_template=str(ASSETS / "templates" / "gemma3.jinja"),
    overflows_float16=True,
    tokens_without_embedding=1,  # <image_soft_token>, in the sizes that do not see
)
