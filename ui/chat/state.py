"""What the server remembers of one open page."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from core.chats.records import ChatSettings, StoredChat
from core.conversation.service import ChatService, Visit
from core.sharing.policy import Policy
from core.system.preferences import Person, changing_preferences, read_preferences
from ui.common.gradio_insides import event_owner


@dataclass(frozen=True)
class ReplacedPrompt:
    """What Undo would bring back."""

    name: str
    text: str
    notice: str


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
    replaced_prompt: ReplacedPrompt | None = None

    @cached_property
    def visit(self) -> Visit:
        """It is made in the page's first event. The allowlist keeps other owners' events from this page."""
        return Visit(event_owner())


@dataclass(frozen=True)
class KeptSettings:
    """Whose the settings are: an open chat has its own, and those chosen before a first question are for new chats."""

    service: ChatService
    policy: Policy

    def person(self, state: PageState) -> Person:
        if not self.policy.uses_home:
            return state.visitor
        return read_preferences().people.get(state.visit.owner, Person())

    @contextmanager
    def changing_person(self, state: PageState) -> Iterator[Person]:
        if not self.policy.uses_home:
            yield state.visitor
            return
        with changing_preferences() as preferences:
            yield preferences.people.setdefault(state.visit.owner, Person())

    def of(self, state: PageState, chat: StoredChat | None) -> ChatSettings:
        return self.person(state).settings if chat is None or chat.settings is None else chat.settings

    def on_opening(self, state: PageState, chat: StoredChat | None) -> ChatSettings:
        """Returns the settings to show for the chat, and notes them as the page's starting point."""
        state.settings_at_opening = dict(self.of(state, chat))
        state.settings_known = dict(state.settings_at_opening)
        return state.settings_at_opening

    def save(self, state: PageState, shown: Mapping[str, Any], names: Sequence[str], changed: ChatSettings) -> None:
        """Saves only the named settings, since another window may have changed the rest.

        `shown` is the page's list of chats, which says what was open when the user changed them.
        """
        if not shown.get("temporary") and not self._save_with_chat(state, str(shown.get("open") or ""), names, changed):
            with self.changing_person(state) as person:
                person.settings = _with_changes(person.settings, names, changed)
        if state.settings_known is not None:
            state.settings_known = _with_changes(state.settings_known, names, changed)

    def _save_with_chat(self, state: PageState, chat: str, names: Sequence[str], changed: ChatSettings) -> bool:
        def change(found: StoredChat) -> ChatSettings:
            return _with_changes(self.of(state, found), names, changed)

        return self.service.kept.change_settings(state.visit.owner, chat, change) is not None

    def for_asking(self, state: PageState, on_page: ChatSettings) -> ChatSettings:
        """Returns the open chat's settings as any window has left them, with this page's unsaved changes."""
        chat = self.service.kept.chat(state.visit.owner, state.visit.chat)
        if chat is None or chat.settings is None:
            return on_page
        if (known := state.settings_known) is None:
            return on_page | chat.settings
        unsaved = [name for name in known | on_page if known.get(name, ...) != on_page.get(name, ...)]
        return _with_changes(chat.settings, unsaved, on_page)

    def save_as_asked(self, state: PageState, settings: ChatSettings) -> None:
        self.service.kept.change_settings(state.visit.owner, state.visit.chat, lambda _: settings)
        state.settings_known = dict(settings)


def _with_changes(settings: ChatSettings, names: Sequence[str], changed: ChatSettings) -> ChatSettings:
    others = {name: value for name, value in settings.items() if name not in names}
    return others | {name: changed[name] for name in names if name in changed}
