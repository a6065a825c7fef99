"""Other servers' names and conventions for our settings."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from core.request.errors import SettingError
from core.request.groups import MAX_SEQUENCES, RTP_NAMES

ALIASES = {
    "max_tokens": ("max_completion_tokens", "n_predict", "max_new_tokens", "gen_length"),
    "min_new_tokens": ("min_tokens",),
    "reasoning_budget_tokens": ("thinking_budget_tokens", "max_thinking_tokens", "thinking_budget"),
    "enable_thinking": ("in_think_mode",),
    "n": ("n_cmpl", "num_return_sequences"),
    "seed": ("random_seed",),
    "stop": ("stop_words_str",),
    "top_logprobs": ("n_probs",),
    "stream": ("is_streaming", "yield_generator"),
    "return_logits": ("output_logits",),
    "return_hidden_states": ("output_hidden_states",),
    "return_input_ids": ("output_input_ids",),
    **{name: (alias,) for alias, name in RTP_NAMES.items()},
}
PER_SEQUENCE = (
    "temperature", "top_k", "top_p", "repetition_penalty", "min_new_tokens", "no_repeat_ngram_size", "seed",
    "top_p_decay", "top_p_min", "bad_words_list",
)  # fmt: skip

_OURS = {alias: name for name, aliases in ALIASES.items() for alias in aliases}
_MEANS: dict[tuple[str, float], Any] = {
    ("max_thinking_tokens", 0): None,
    ("num_return_sequences", 0): None,
    ("n_probs", 0): None,
}
_OPENAI_MEANS = _MEANS | {("max_tokens", -1): None, ("n_predict", -1): None, ("n_predict", -2): None, ("top_k", -1): 0}
_RTP_MEANS = _MEANS | {("top_p", 0): 1}


@dataclass
class Respelled:
    values: dict[str, Any] = field(default_factory=dict)
    sent_as: dict[str, str] = field(default_factory=dict)
    lists: dict[str, list[Any]] = field(default_factory=dict)  # with a value for each sequence

    def add(self, body: Mapping[str, Any], *, rtp: bool) -> None:
        """Of two names for one setting, the later counts; but stops add up, and any name may ask for a stream."""
        means = _RTP_MEANS if rtp else _OPENAI_MEANS
        for sent, value in body.items():
            name = _OURS.get(sent, sent)
            if value is None or (name == "stream" and value is False):
                continue
            self.sent_as[name] = sent
            self.lists.pop(name, None)
            if name in PER_SEQUENCE and _has_several(name, value):
                self.lists[name] = [_meaning(sent, item, means) for item in value]
                self.values.pop(name, None)
            else:
                self.values[name] = self._joined(name, _meaning(sent, _listed(name, value), means))

    def _joined(self, name: str, value: Any) -> Any:
        before = self.values.get(name)
        if name == "stop" and isinstance(before, list) and isinstance(value, list):
            return before + value
        return value

    def body(self) -> dict[str, Any]:
        count = self.values.get("n") or 1
        several = {name: values for name, values in self.lists.items() if len(values) != 1}
        for name, values in several.items():
            if len(values) != count or len(values) > MAX_SEQUENCES:
                raise SettingError(
                    self.sent_as[name], f"there are {len(values)} values: give one, or one for each reply."
                )
        body = self.values | {name: values[0] for name, values in self.lists.items() if len(values) == 1}
        rows = [dict(zip(several, row, strict=True)) for row in zip(*several.values(), strict=True)]
        return body | {"per_sequence": rows} if rows else body


def _has_several(name: str, value: Any) -> bool:
    if name != "bad_words_list":
        return isinstance(value, list)
    sets = [item for item in value if isinstance(item, list)] if isinstance(value, list) else []
    return any(isinstance(word, list) for words in sets for word in words)


def _listed(name: str, value: Any) -> Any:
    if name == "stop" and isinstance(value, str):
        return [value] if value else []
    return [value] if name in ("eos_token_id", "top_p_reset_ids") and isinstance(value, int) else value


def _meaning(sent: str, value: Any, means: Mapping[tuple[str, float], Any]) -> Any:
    return means.get((sent, value), value) if type(value) in (int, float) else value
