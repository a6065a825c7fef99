"""What the server remembers of one open page."""

from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from core.chats.records import ChatSettings
from core.conversation.service import Visit
from core.system.preferences import Person
from ui.common.gradio_insides import event_owner


@dataclass
class PageState:
    view: int = 0  # counts what the page has been given to show, so that whoever follows an older view can leave
    search: str = ""
    most: int = 50  # chats in the list
    outcomes: dict[str, str] = field(default_factory=dict)  # of the latest actions, by ticket: a problem, or ""
    sent: dict[str, Any] | None = None  # the latest message that was taken, which the page takes out of its box
    visitor: Person = field(default_factory=Person)  # stands in for the preferences on a server that keeps none
    settings_at_opening: ChatSettings = field(default_factory=dict)  # of the chat that is shown
    settings_known: ChatSettings | None = None  # as the page last loaded or saved them; None after a restart
    deleted_while_open: str = ""  # the chat that Undo would open again
    replaced_prompt: tuple[str, str] | None = None  # the name and the text that Undo would bring back

    @cached_property
    def visit(self) -> Visit:
        """It is made in the page's first event. The gate lets no other owner's events reach this page."""
        return Visit(event_owner())
