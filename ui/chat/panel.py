"""What the settings panel does: show the model's defaults, remember changes, and keep named system prompts."""

import html
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

import gradio as gr
from gradio.events import Dependency

from core.engine.host import Host
from core.request.errors import MullError, RequestError
from core.sharing.policy import Policy
from core.system.preferences import Person, changing_preferences, read_preferences
from ui.chat.controls import Controls, Values
from ui.chat.state import PageState
from ui.common.widgets import QUIET

Updates = dict[Any, Any]


@dataclass(frozen=True)
class Panel:
    host: Host
    policy: Policy
    state: gr.State
    controls: Controls

    @property
    def _shown(self) -> Any:
        """Gradio puts a set in a fixed order, which a page that stays open through a restart relies on."""
        return {*self.controls.inputs, self.controls.prompts} - {self.controls.tools_off}

    def on_load(self, blocks: gr.Blocks) -> Dependency:
        return blocks.load(self.restore, self.state, self._shown, **QUIET)

    def connect(self, model_changes: Sequence[Dependency]) -> None:
        controls = self.controls
        latest = {**QUIET, "trigger_mode": "always_last"}
        values: Any = {self.state, *controls.inputs}
        shown = self._shown
        for event in model_changes:
            event.then(self.show_defaults, values, shown, **QUIET)
        controls.think.input(self.show_defaults, values, shown, **latest)
        editable: dict[str, Any] = controls.editable
        for name, control in editable.items():
            if control is not controls.system:
                control.input(partial(self.remember, [name]), values, **latest)
        controls.system.change(self.remember_system, values, **latest)  # a text box's `input` misses some edits
        numbers = [*controls.sliders, "budget", "seed"]
        controls.reset.click(self.reset, values, shown, **QUIET).then(partial(self.remember, numbers), values, **QUIET)
        controls.prompts.select(self.use_prompts, values, shown, **QUIET)

    def _person(self, owner: str) -> Person:
        return read_preferences().people.get(owner, Person()) if self.policy.uses_home else Person()

    @contextmanager
    def _changing(self, owner: str) -> Iterator[Person]:
        if not self.policy.uses_home:
            raise RequestError("A public server keeps no prompts: copy it to keep it.")
        with changing_preferences() as preferences:
            yield preferences.people.setdefault(owner, Person())

    def restore(self, state: PageState) -> Updates:
        person = self._person(state.visit.owner)
        state.system_prompt = str(person.settings.get("system", ""))
        return self.controls.restoring(person.settings) | {self.controls.prompts: {"names": sorted(person.prompts)}}

    def remember(self, names: Sequence[str], values: Values) -> None:
        """Saves only the settings that the user has just changed, since another window may have changed the rest."""
        if not self.policy.uses_home:
            return
        changed = self.controls.changed(values)
        try:
            with self._changing(values[self.state].visit.owner) as person:
                for name in names:
                    if name in changed:
                        person.settings[name] = changed[name]
                    else:
                        person.settings.pop(name, None)
        except MullError as error:
            gr.Warning(html.escape(f"This setting holds only until you reload. {error}"))

    def remember_system(self, values: Values) -> None:
        """The box changes as the page loads too, and that must not undo what another window has saved since."""
        state, text = values[self.state], values[self.controls.system]
        if text != state.system_prompt:
            state.system_prompt = text
            self.remember(["system"], values)

    def show_defaults(self, values: Values) -> Updates:
        return self.controls.showing(self.host.status.model, values)

    def reset(self, values: Values) -> Updates:
        controls = self.controls
        numbers = {number: number.value for number in (controls.budget, controls.seed)}
        return controls.showing(self.host.status.model, values, keep_moved=False) | numbers

    def use_prompts(self, values: Values, event: gr.EventData) -> Updates:
        """A named prompt that is deleted or saved over can be brought back, until the next change."""
        controls = self.controls
        state = values[self.state]
        name = " ".join(event.name.split())
        system = values[controls.system]
        updates = Updates()
        problem = ""
        undoable = ""
        try:
            with self._changing(state.visit.owner) as person:
                before = person.prompts.get(name)
                if event.action == "use" and before is not None:
                    updates[controls.system] = person.settings["system"] = before
                elif event.action == "delete" and before is not None:
                    del person.prompts[name]
                    undoable = f"{name} was deleted."
                elif event.action == "undo" and state.replaced_prompt:
                    person.prompts.update([state.replaced_prompt])
                elif event.action == "save":
                    if not name or not system.strip():
                        raise RequestError("Write a system prompt and a name for it, and then save.")
                    person.prompts[name] = system
                    undoable = "" if before in (None, system) else f"The earlier {name} was replaced."
            state.replaced_prompt = (name, before) if undoable else None
        except MullError as error:
            problem = str(error)
            undoable = ""
        names = sorted(self._person(state.visit.owner).prompts)
        return updates | {controls.prompts: {"names": names, "problem": problem, "undoable": undoable}}
