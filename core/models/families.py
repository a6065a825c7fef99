"""The families that run on Mull's own code. Any other model goes through transformers."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from core.models.base import Model
from core.models.layers.weights import Weights
from core.models.llama import model as llama
from core.models.llama.files import LLAMA, LlamaReaders
from core.models.native.checkpoint import Checkpoint
from core.models.qwen35 import card as qwen35_card
from core.models.qwen35 import from_folder as qwen35_folder
from core.models.qwen35 import from_gguf as qwen35_gguf
from core.models.qwen35 import model as qwen35
from core.models.qwen35.processor import QwenProcessor
from core.models.smolvlm import files as smolvlm_files
from core.models.smolvlm import model as smolvlm
from core.models.smolvlm.processor import AROUND, SmolVlmProcessor
from core.prompt.segments import MediaProcessor
from core.prompt.tokenizer import Tokenizer
from core.reply.format import ReplyFormat
from core.request.groups import Thinking
from core.sampling.defaults import OTHER, Defaults, card_row
from core.system.paths import ASSETS
from core.weights.folder import Folder
from core.weights.gguf_file import GgufFile

CHATML_ENDS = ("<|im_end|>", "<|endoftext|>")
_QWEN3_FORMAT = ReplyFormat(model_opens_thought=True, call_syntax="json", end_tokens=CHATML_ENDS)
_QWEN3_SAMPLING = Defaults(thinking=card_row(0.6, 0.95), plain=card_row(0.7, 0.8))


@dataclass(frozen=True)
class Vision:
    """How a family takes in pictures and video."""

    projector: str  # the `clip.projector_type` of its mmproj files
    processor: Callable[[Tokenizer, Any], MediaProcessor]  # from the tokenizer and the vision config


@dataclass(frozen=True)
class Readers:
    """Those of a family that has layers of its own."""

    read_folder: Callable[[Folder], Checkpoint[Any, Any]]
    read_gguf: Callable[[GgufFile, GgufFile | None], Checkpoint[Any, Any]]


@dataclass(frozen=True)
class Family:
    """The defaults are those of a model with Llama's layers."""

    name: str
    model_types: tuple[str, ...]  # in a config.json
    architectures: tuple[str, ...]  # in a GGUF
    reply_format: ReplyFormat
    readers: LlamaReaders | Readers
    sampling: Callable[[Any], Defaults] = lambda config: OTHER  # from the text config
    build: Callable[[Checkpoint[Any, Any], Weights, Tokenizer], Model] = llama.build
    vision: Vision | None = None
    telling_token: str | None = None  # tells its GGUFs from those of a later row with the same architecture
    spare_template: str | None = None  # for files that have none
    template_defaults: Callable[[Thinking], Mapping[str, Any]] | None = None


FAMILIES = (
    Family(
        name="Qwen3.5",
        model_types=("qwen3_5", "qwen3_5_text", "qwen3_5_moe", "qwen3_5_moe_text"),
        architectures=("qwen35", "qwen35moe"),
        reply_format=ReplyFormat(call_syntax="xml", end_tokens=CHATML_ENDS),
        sampling=qwen35_card.sampling,
        readers=Readers(qwen35_folder.read_folder, qwen35_gguf.read_gguf),
        build=qwen35.build,
        vision=Vision("qwen3vl_merger", QwenProcessor),
        spare_template=str(ASSETS / "templates" / "qwen3_5.jinja"),
        template_defaults=qwen35_card.template_defaults,
    ),
    Family(
        name="SmolVLM2",
        model_types=("smolvlm",),
        architectures=("llama",),
        reply_format=ReplyFormat(call_syntax="json", end_tokens=("<end_of_utterance>",)),
        readers=Readers(smolvlm_files.read_folder, smolvlm_files.read_gguf),
        build=smolvlm.build,
        vision=Vision("idefics3", SmolVlmProcessor),
        telling_token=AROUND,
    ),
    Family(
        name="Llama",
        model_types=("llama",),
        architectures=("llama",),
        reply_format=ReplyFormat(call_syntax="bare_json", end_tokens=("<|eot_id|>", "<|eom_id|>", "<|im_end|>")),
        readers=LLAMA,
    ),
    Family(
        name="SmolLM3",
        model_types=("smollm3",),
        architectures=("smollm3",),
        reply_format=ReplyFormat(model_opens_thought=True, call_syntax="json", end_tokens=("<|im_end|>",)),
        readers=LlamaReaders(
            {"use_sliding_window": False, "tie_word_embeddings": True},
            has_layers_without_rotary=True,
            permuted_in_gguf=True,
        ),
        sampling=lambda config: Defaults(thinking=card_row(0.6, 0.95), plain=card_row(0.6, 0.95)),
    ),
    Family(
        name="Qwen2.5",
        model_types=("qwen2",),
        architectures=("qwen2",),
        reply_format=ReplyFormat(call_syntax="json", end_tokens=CHATML_ENDS),
        readers=LlamaReaders({"use_sliding_window": False}, always_biased=("q_proj", "k_proj", "v_proj")),
    ),
    Family(
        name="Qwen3",
        model_types=("qwen3",),
        architectures=("qwen3",),
        reply_format=_QWEN3_FORMAT,
        readers=LlamaReaders({"use_sliding_window": False, "head_dim": 128}, norms_queries_and_keys=True),
        sampling=lambda config: _QWEN3_SAMPLING,
    ),
    Family(
        name="Qwen3 MoE",
        model_types=("qwen3_moe",),
        architectures=("qwen3moe",),
        reply_format=_QWEN3_FORMAT,
        readers=LlamaReaders({"use_sliding_window": False, "norm_topk_prob": False}, norms_queries_and_keys=True),
        sampling=lambda config: _QWEN3_SAMPLING,
    ),
)


def family_of(weights: Folder | GgufFile) -> Family | None:
    for family in FAMILIES:
        if isinstance(weights, Folder):
            if weights.architecture in family.model_types:
                return family
        elif weights.architecture in family.architectures:
            token = family.telling_token
            if token is None or token in weights.metadata.get("tokenizer.ggml.tokens", ()):
                return family
    return None
