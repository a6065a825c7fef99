"""What each kind of server takes beyond OpenAI's protocol, by its own documentation."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

_OPENAI = ("temperature", "top_p", "presence_penalty", "frequency_penalty", "logit_bias", "seed", "max_tokens")


def _fields(*same: str, **renamed: str) -> dict[str, str]:
    return {name: name for name in (*_OPENAI, "tool_choice", "parallel_tool_calls", *same)} | renamed


@dataclass(frozen=True)
class Dialect:
    name: str
    fields: Mapping[str, str]
    """Our settings under the server's names. A dot leads into an object."""
    counting: Mapping[str, Any] = field(default_factory=dict)
    """Has every chunk carry the token counts, so that a reply that we end ourselves has them too."""
    top_k_off: int = 0
    on_gpu: bool = False
    salts: bool = False
    """It can keep each owner's prompt cache apart."""
    continues_thought: bool = False
    echoes: bool = False
    """A reply that is continued may be sent again from its start."""


_EACH_CHUNK = {"stream_options": {"include_usage": True, "continuous_usage_stats": True}}
_COMMON = ("top_k", "min_p", "ignore_eos")
_VLLM = _fields(
    *_COMMON,
    "repetition_penalty",
    min_new_tokens="min_tokens",
    grammar="structured_outputs.grammar",
    reasoning_budget_tokens="thinking_token_budget",
)
_SGLANG = _fields(*_COMMON, "repetition_penalty", min_new_tokens="min_tokens", grammar="ebnf")
_LLAMA = _fields(*_COMMON, "repeat_penalty", "repeat_last_n", "grammar", "cache_prompt")

DIALECTS = {  # by the `owned_by` of their models
    "vllm": Dialect("vLLM", _VLLM, _EACH_CHUNK, on_gpu=True, salts=True),
    "sglang": Dialect("SGLang", _SGLANG, _EACH_CHUNK, top_k_off=-1, on_gpu=True, salts=True),
    "llamacpp": Dialect("llama-server", _LLAMA, {"timings_per_token": True}, continues_thought=True, echoes=True),
    "mull": Dialect("Mull", _LLAMA | _fields("repetition_penalty", "min_new_tokens"), continues_thought=True),
}
UNKNOWN = Dialect("server", _fields())
