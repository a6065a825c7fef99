"""What the settings panel does: show the model's defaults, remember changes, and keep named system prompts."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import Any

import gradio as gr
from gradio.events import Dependency

from core.engine.host import Host
from core.errors import MullError, RequestError
from core.preferences import Person, changing_preferences, read_preferences
from ui.chat.controls import Controls, Values
from ui.chat.desk import Desk, Visit
from ui.common.widgets import QUIET

Updates = dict[Any, Any]


@dataclass(frozen=True)
class Panel:
    host: Host
    desk: Desk
    visit: gr.State
    controls: Controls

    def on_load(self, blocks: gr.Blocks) -> Dependency:
        controls = self.controls
        return blocks.load(self.restore, self.visit, [*controls.inputs, controls.prompts], **QUIET)

    def connect(self, model_changes: Sequence[Dependency]) -> None:
        controls, latest = self.controls, {**QUIET, "trigger_mode": "always_last"}
        values: Any = {self.visit, *controls.inputs}
        shown = [*controls.inputs, controls.prompts]
        for event in model_changes:
            event.then(self.show_defaults, values, shown, **QUIET)
        controls.think.input(self.show_defaults, values, shown, **latest)
        edits: Any = controls.editable
        gr.on([own.input for own in edits], self.remember, values, **latest)
        controls.reset.click(self.reset, values, shown, **QUIET).then(self.remember, values, **QUIET)
        controls.prompts.select(self.use_prompts, values, shown, **QUIET).then(self.remember, values, **QUIET)

    def _person(self, owner: str) -> Person:
        return Person() if self.desk.public else read_preferences().people.get(owner, Person())

    @contextmanager
    def _changing(self, owner: str) -> Iterator[Person]:
        if self.desk.public:
            raise RequestError("A public server keeps no prompts: copy it to keep it.")
        with changing_preferences() as preferences:
            yield preferences.people.setdefault(owner, Person())

    def restore(self, visit: Visit) -> Updates:
        person = self._person(visit.owner)
        visit.settings = person.settings
        return self.controls.restoring(person.settings) | {self.controls.prompts: {"names": sorted(person.prompts)}}

    def remember(self, values: Values) -> None:
        """Only what this page has changed, since another may have changed the rest."""
        visit, now = values[self.visit], self.controls.changed(values)
        with suppress(MullError), self._changing(visit.owner) as person:
            others = {name: own for name, own in person.settings.items() if name in now or name not in visit.settings}
            person.settings = others | {name: own for name, own in now.items() if visit.settings.get(name) != own}
            visit.settings = now

    def show_defaults(self, values: Values) -> Updates:
        return self.controls.showing(self.host.status.model, values)

    def reset(self, values: Values) -> Updates:
        controls = self.controls
        numbers = {number: number.value for number in (controls.budget, controls.seed)}
        return controls.showing(self.host.status.model, values, keep_moved=False) | numbers

    def use_prompts(self, values: Values, event: gr.EventData) -> Updates:
        controls, owner, name = self.controls, values[self.visit].owner, " ".join(event.name.split())
        updates, problem = Updates(), ""
        try:
            with self._changing(owner) as person:
                if event.action == "use":
                    updates[controls.system] = person.prompts.get(name, values[controls.system])
                elif event.action == "delete":
                    person.prompts.pop(name, None)
                elif name and values[controls.system].strip():
                    person.prompts[name] = values[controls.system]
                else:
                    problem = "Write a system prompt and a name for it, and then save."
        except MullError as error:
            problem = str(error)
        return updates | {controls.prompts: {"names": sorted(self._person(owner).prompts), "problem": problem}}
