"""What the settings panel does: show the model's defaults, remember changes, and keep named system prompts."""

import html
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import gradio as gr
from gradio.events import Dependency

from core.chats.records import TOOL_SETTING
from core.engine.manager import ModelManager
from core.request.errors import MullError, RequestError
from ui.chat.controls import Controls, Values
from ui.chat.state import KeptSettings, PageState, ReplacedPrompt
from ui.common.widgets import QUIET

Updates = dict[Any, Any]


@dataclass(frozen=True)
class Panel:
    manager: ModelManager
    kept: KeptSettings
    state: gr.State
    chats: gr.HTML
    controls: Controls

    @property
    def _shown(self) -> Any:
        """Gradio puts a set in a fixed order, which a page that stays open through a restart relies on."""
        return {*self.controls.inputs, self.controls.prompts}

    def on_load(self, blocks: gr.Blocks) -> Dependency:
        return blocks.load(self.restore, self.state, self._shown, **QUIET)

    def connect(self, model_changes: Sequence[Dependency]) -> None:
        controls = self.controls
        latest = {**QUIET, "trigger_mode": "always_last"}
        values: Any = {self.state, self.chats, *controls.inputs}
        shown = self._shown
        for event in model_changes:
            event.then(self.show_defaults, values, shown, **QUIET)
        controls.think.input(self.show_defaults, values, shown, **latest)
        editable: dict[str, Any] = controls.editable
        for name, control in editable.items():
            if control is not controls.system:
                control.input(partial(self.remember, [name]), values, **latest)
        controls.system.change(self.remember_system, values, **latest)  # a text box's `input` misses some edits
        controls.for_new_chats.input(self.remember_all, values, **latest)
        if isinstance(controls.tools_off, gr.HTML):
            controls.tools_off.select(self.remember_tool, values, trigger_mode="multiple", **QUIET)
        numbers = [*controls.sliders, "budget", "seed"]
        controls.reset.click(self.reset, values, shown, **QUIET).then(partial(self.remember, numbers), values, **QUIET)
        in_order = {**QUIET, "trigger_mode": "multiple", "concurrency_limit": 1}
        controls.prompts.select(self.use_prompts, values, shown, **in_order)

    def restore(self, state: PageState, request: gr.Request) -> Updates:
        chat = self.kept.service.kept.chat(state.visit.owner, dict(request.query_params).get("chat", ""))
        settings = self.kept.on_opening(state, chat)
        names = sorted(self.kept.person(state).prompts)
        return self.controls.restoring(settings) | {self.controls.prompts: {"names": names}}

    def remember(self, names: Sequence[str], values: Values) -> None:
        state = values[self.state]
        shown = values[self.chats] or {}
        settings = self.controls.changed(values)
        if not shown.get("open") and not values[self.controls.for_new_chats]:
            settings = state.settings_at_opening  # new chats get back what they had
        try:
            self.kept.save(state, shown, names, settings)
        except MullError as error:
            gr.Warning(html.escape(f"This setting holds only until you reload. {error}"))

    def remember_system(self, values: Values) -> None:
        """The box changes as a page or a chat opens too, and that must not undo what another window has saved since."""
        state, text = values[self.state], values[self.controls.system]
        if state.settings_known is None or text != state.settings_known.get("system", ""):
            self.remember(["system"], values)

    def remember_all(self, values: Values) -> None:
        known = values[self.state].settings_known or {}
        self.remember([*self.controls.editable, *self.controls.changed(values), *known], values)

    def remember_tool(self, values: Values, event: gr.EventData) -> None:
        self.remember([f"{TOOL_SETTING}{event.switch}"], values)

    def show_defaults(self, values: Values) -> Updates:
        return self.controls.showing(self.manager.status.model, values)

    def reset(self, values: Values) -> Updates:
        controls = self.controls
        numbers = {number: number.value for number in (controls.budget, controls.seed)}
        return controls.showing(self.manager.status.model, values, keep_moved=False) | numbers

    def use_prompts(self, values: Values, event: gr.EventData) -> Updates:
        """A named prompt that is deleted or saved over can be brought back, until the next change."""
        controls = self.controls
        state = values[self.state]
        name = " ".join(event.name.split())
        system = values[controls.system]
        updates = Updates()
        problem = ""
        replaced = state.replaced_prompt
        try:
            if not self.kept.policy.uses_home:
                raise RequestError("A public server keeps no prompts: copy it to keep it.")
            with self.kept.changing_person(state) as person:
                before = person.prompts.get(name)
                if event.action == "use" and before is not None:
                    updates[controls.system] = before
                elif event.action == "delete" and before is not None:
                    del person.prompts[name]
                    replaced = ReplacedPrompt(name, before, f"{name} was deleted.")
                elif event.action == "undo" and replaced:
                    person.prompts[replaced.name] = replaced.text
                    replaced = None
                elif event.action == "save":
                    if not name or not system.strip():
                        raise RequestError("Write a system prompt and a name for it, and then save.")
                    person.prompts[name] = system
                    if before != system:
                        replaced = ReplacedPrompt(name, before, f"The earlier {name} was replaced.") if before else None
            state.replaced_prompt = replaced
        except MullError as error:
            problem = str(error)
        names = sorted(self.kept.person(state).prompts)
        undoable = state.replaced_prompt.notice if state.replaced_prompt else ""
        return updates | {controls.prompts: {"names": names, "problem": problem, "undoable": undoable}}
