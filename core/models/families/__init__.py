"""The families that run on Mull's own backends, one to a file. Any other model goes through transformers."""

from core.models.families import gemma3, gemma4, gpt_oss, llama, mistral, qwen3_5, qwen3_vl, qwen4, smolvlm
from core.models.family import Family
from core.weights.folder import Folder
from core.weights.gguf_file import GgufFile

FAMILIES = (
    qwen3_5.FAMILY,
    qwen3_vl.FAMILY,
    qwen4.FAMILY,
    gemma3.FAMILY,
    gemma4.FAMILY,
    gpt_oss.FAMILY,
    mistral.FAMILY,
    smolvlm.FAMILY,
    *llama.FAMILIES,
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
