"""What Qwen's model cards and templates ask of a caller."""

from typing import Any

from core.models.layers.config import TextConfig
from core.request.groups import THINKING_LEVELS, Thinking
from core.sampling.defaults import QWEN, Defaults, card_row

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
