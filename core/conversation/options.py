"""How a turn is asked. This is the one place that decides whether the model thinks."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace

from core.conversation.exchange import Exchange
from core.engine.base import ModelInfo
from core.media.documents import notes_on_words, with_names
from core.request.groups import Detail, Thinking
from core.request.messages import Message
from core.request.request import Request


def thinking_switch(wanted: bool, model: ModelInfo) -> bool | None:
    """Returns the request's `enable_thinking`. A model that has no switch is not asked to think."""
    if not wanted:
        return False
    return True if model.switches_thinking else None


@dataclass(frozen=True)
class TurnOptions:
    """These can be chosen before it is known which model will answer."""

    system: str = ""
    think: bool = True
    thinking_budget: int | None = None
    detail_scale: float = 1
    """Multiplies the token budgets of pictures and video."""
    settings: Request = field(default_factory=Request)
    """Holds every other setting, and the owner. Its messages and its `thinking` are not used."""
    listen: bool = True
    """Whether a clip's speech goes into the prompt with its frames."""
    look_again: bool = False
    tools_off: frozenset[str] = frozenset()
    """The switches of the MCP servers and tools that the model is not offered."""
    model: str = ""
    """The source of a model that has just been asked for. The turn waits for it, and no other may answer."""

    def detail(self, model: ModelInfo) -> Detail:
        return self.settings.detail.over(model.detail).scaled(self.detail_scale)

    def request(self, model: ModelInfo, history: Sequence[Message], last: Exchange) -> Request:
        """If `last` has the beginning of a reply, the request continues that."""
        system = [Message("system", self.system)] if self.system.strip() else []
        last = last if model.sees else last.in_words()
        thinking = Thinking(
            enable_thinking=thinking_switch(self.think, model),
            reasoning_budget_tokens=self.thinking_budget,
        )
        return replace(
            self.settings,
            messages=with_names([*system, *history, last.question_message(), *last.reply_messages()]),
            thinking=thinking,
            detail=self.detail(model),
            notes=(*self.settings.notes, *notes_on_words(last.files)),
        )
