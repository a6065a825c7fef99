"""What each kind of server takes beyond OpenAI's protocol, by its own documentation."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

_OPENAI = ("temperature", "top_p", "presence_penalty", "frequency_penalty", "logit_bias", "seed", "max_tokens")


def _fields(*same: str, **renamed: str) -> dict[str, str]:
    return {name: name for name in (*_OPENAI, "tool_choice", "parallel_tool_calls", *same)} | renamed


@dataclass(frozen=True)
class Switch:
    """The fields of a request that turn thinking on, and those that turn it off."""

    on: Mapping[str, Any]
    off: Mapping[str, Any]

    def applied(self, body: Mapping[str, Any], *, thinking: bool) -> dict[str, Any]:
        """The body with the switch set. An object that the body has already keeps its other keys."""
        changed = dict(body)
        for name, value in (self.on if thinking else self.off).items():
            changed[name] = body.get(name, {}) | value if isinstance(value, dict) else value
        return changed


BY_TEMPLATE = Switch(
    on={"chat_template_kwargs": {"enable_thinking": True}}, off={"chat_template_kwargs": {"enable_thinking": False}}
)
BY_EFFORT = Switch(on={"reasoning_effort": "medium"}, off={"reasoning_effort": "none"})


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
    switches: Sequence[Switch] = (BY_TEMPLATE,)
    """Those that it may have, in the order in which they are tried."""
    thought_field: str = "reasoning_content"
    """Where it reads the thought of an earlier reply."""
    truncates: bool = False
    """It drops the start of a prompt that is too long, and does not say so."""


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

OLLAMA = Dialect(
    "Ollama",
    {name: name for name in _OPENAI if name != "logit_bias"},
    switches=(BY_EFFORT,),
    thought_field="reasoning",
    truncates=True,
)
LM_STUDIO = Dialect("LM Studio", _fields("top_k", "repeat_penalty"), switches=(BY_EFFORT,))
DIALECTS = {  # by the `owned_by` of their models
    "vllm": Dialect("vLLM", _VLLM, _EACH_CHUNK, on_gpu=True, salts=True),
    "sglang": Dialect("SGLang", _SGLANG, _EACH_CHUNK, top_k_off=-1, on_gpu=True, salts=True),
    "llamacpp": Dialect("llama-server", _LLAMA, {"timings_per_token": True}, continues_thought=True, echoes=True),
    "mull": Dialect("Mull", _LLAMA | _fields("repetition_penalty", "min_new_tokens"), continues_thought=True),
    "organization_owner": LM_STUDIO,
}
UNKNOWN = Dialect("server", _fields(), switches=(BY_TEMPLATE, BY_EFFORT))
