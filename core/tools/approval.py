"""Which tools may run without asking."""

from collections.abc import Collection
from dataclasses import dataclass
from typing import Literal

from core.system.preferences import Person, changing_preferences, read_preferences
from core.tools.base import Tool

Decision = Literal["once", "always", "deny"]


@dataclass(frozen=True)
class Approval:
    named: Collection[str] = ()  # by --allow-tool
    owner: str | None = None
    """Whose "Always" counts, and is remembered. With None, it is nobody's."""
    can_ask: bool = False

    def is_given(self, tool: Tool) -> bool:
        return not tool.approval_key or self.names(tool) or tool.approval_key in self.remembered()

    def names(self, tool: Tool) -> bool:
        return tool.name in self.named or tool.full_name in self.named

    def remembered(self) -> list[str]:
        if self.owner is None:
            return []
        return read_preferences().people.get(self.owner, Person()).allowed_tools

    def remember(self, approval_key: str, *, allowed: bool = True) -> None:
        assert self.owner is not None
        with changing_preferences() as preferences:
            person = preferences.people.setdefault(self.owner, Person())
            others = [key for key in person.allowed_tools if key != approval_key]
            person.allowed_tools = [*others, approval_key] if allowed else others
