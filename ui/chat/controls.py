"""The side panel and the switches under the message box, and the options for a turn that their values make."""

from collections.abc import Iterable, Mapping
from typing import Any

import gradio as gr
from gradio.components import Component
from pydantic import ValidationError

from core.chats.records import TOOL_SETTING, with_tools_off
from core.conversation.exchange import TurnOptions, thinking_switch
from core.engine.base import ModelInfo
from core.media.sizing import CPU_DETAIL
from core.request.errors import RequestError
from core.request.groups import DEFAULT_THINKING_BUDGET, DETAIL_LEVELS, THINKING_LEVELS, Detail, Sampling, Thinking
from core.request.request import Request
from core.sampling.defaults import QWEN
from ui.common.widgets import widget

Values = Mapping[Any, Any]  # Gradio's: from component to value

# The label, and the range that is useful rather than the one that is allowed.
_SAMPLING = {
    "temperature": ("Temperature", 0, 2, 0.05),
    "top_k": ("Top-k", 0, 100, 1),
    "top_p": ("Top-p", 0, 1, 0.01),
    "min_p": ("Min-p", 0, 1, 0.01),
    "presence_penalty": ("Presence penalty", 0, 2, 0.1),
    "frequency_penalty": ("Frequency penalty", 0, 2, 0.1),
    "repeat_penalty": ("Repeat penalty", 1, 2, 0.01),
}
_DETAIL = {
    "picture_tokens": ("Tokens for a picture", 4, 4096, 4),
    "video_tokens": ("Tokens for a video", 32, 12288, 32),
}


def _switch(label: str, choices: Iterable[str], value: str) -> gr.Radio:
    return gr.Radio(list(choices), value=value, label=label, elem_id=label.lower(), render=False, scale=0, min_width=0)


def _can_show(control: Component | None, value: Any) -> bool:
    """The settings of an imported chat may be anything."""
    match control:
        case gr.Radio():
            return (value, value) in control.choices
        case gr.Checkbox():
            return isinstance(value, bool)
        case gr.Textbox():
            return isinstance(value, str)
        case gr.Slider():
            return type(value) in (int, float) and control.minimum <= value <= control.maximum
        case gr.Number():
            return value is None or type(value) in (int, float)
    return False


class Controls:
    """Sliders show the model's own values, which change with thinking. Only those that were moved are sent."""

    def __init__(self, *, listens: bool = True, looks_again: bool = False, has_mcp: bool = True) -> None:
        self.think = _switch("Think", THINKING_LEVELS, "Auto")
        self.detail = _switch("Detail", DETAIL_LEVELS, "Normal")
        self.look_again = gr.Checkbox(
            looks_again, label="Look again", elem_id="look-again", container=False, render=False, scale=0, min_width=0
        )
        first = dict(QWEN.thinking) | dict(CPU_DETAIL)
        self.defaults = gr.State({name: first[name] for name in _SAMPLING | _DETAIL})
        with gr.Sidebar(position="right", open=False, width=340, elem_id="settings"):
            self.for_new_chats = gr.Checkbox(
                True,
                label="Keep for new chats",
                info="Otherwise they are for this chat alone.",
                elem_id="for-new-chats",
            )
            self.system = gr.Textbox(
                "", label="System prompt", lines=3, placeholder="How should the model behave?", elem_id="system"
            )
            self.prompts = widget("prompts", {"names": [], "problem": ""})
            self.tools_off = widget("tools", []) if has_mcp else gr.State([])
            self.listen = gr.Checkbox(
                listens, label="Listen to clips", info="Give the model a clip's speech with its frames."
            )
            budget = f"The most tokens of thought on Auto. Brief allows {THINKING_LEVELS['Brief']}, and Long any."
            self.budget = gr.Number(
                DEFAULT_THINKING_BUDGET, label="Thinking budget", info=budget, precision=0, step=128
            )
            self.sliders = self._sliders(Detail, _DETAIL, first) | self._sliders(Sampling, _SAMPLING, first)
            self.seed = gr.Number(-1, label="Seed", info=Sampling.model_fields["seed"].description, precision=0)
            self.reset = gr.Button("Use the model's defaults", size="sm", elem_classes="plain")
            widget("connect")

    @staticmethod
    def _sliders(group: type[Sampling | Detail], ranges: Mapping[str, Any], first: Values) -> dict[str, gr.Slider]:
        return {
            name: gr.Slider(
                low,
                high,
                first[name],
                step=step,
                label=label,
                info=group.model_fields[name].description,
                buttons=[],
                precision=0 if isinstance(step, int) else None,
            )
            for name, (label, low, high, step) in ranges.items()
        }

    @property
    def _plain(self) -> dict[str, Component]:
        """Those whose default does not depend on the model."""
        return {
            name: getattr(self, name)
            for name in ("think", "detail", "look_again", "listen", "system", "budget", "seed")
        }

    @property
    def editable(self) -> dict[str, Component]:
        return {**self._plain, **self.sliders}

    @property
    def inputs(self) -> set[Component]:
        return {self.defaults, self.tools_off, self.for_new_chats, *self.editable.values()}

    def changed(self, values: Values) -> dict[str, Any]:
        """What is worth remembering."""
        plain = {name: values[control] for name, control in self._plain.items() if values[control] != control.value}
        return with_tools_off(plain | self._moved(values), map(str, values[self.tools_off] or ()))

    def restoring(self, remembered: Mapping[str, Any]) -> dict[Any, Any]:
        """Updates that undo `changed`. A slider with no default counts as moved, whatever its value."""
        usable = {name: value for name, value in remembered.items() if _can_show(self.editable.get(name), value)}
        defaults = {name: None if name in usable else value for name, value in self.defaults.value.items()}
        off = [name.removeprefix(TOOL_SETTING) for name in remembered if name.startswith(TOOL_SETTING)]
        others = {self.defaults: defaults, self.tools_off: off}
        return {self.editable[name]: value for name, value in usable.items()} | others

    def values_for(self, remembered: Mapping[str, Any]) -> dict[Any, Any]:
        """The values of the controls when they show these settings."""
        return {control: control.value for control in self.editable.values()} | self.restoring(remembered)

    def switching(self, remembered: Mapping[str, Any], model: ModelInfo | None, values: Values) -> dict[Any, Any]:
        """Updates that show another chat's settings in place of those in `values`."""
        if self.changed(values) == remembered:
            return {}
        restored = self.values_for(remembered)
        for_model = self.showing(model, restored)
        return restored | {
            part: for_model[part] for part in (self.defaults, *self.sliders.values()) if part in for_model
        }

    def _moved(self, values: Values) -> dict[str, Any]:
        return {
            name: values[slider]
            for name, slider in self.sliders.items()
            if values[slider] != values[self.defaults][name]
        }

    def showing(self, model: ModelInfo | None, values: Values, *, keep_moved: bool = True) -> dict[Any, Any]:
        """Updates that show the model's defaults."""
        if model is None:
            return {self.defaults: values[self.defaults]}
        thinking = bool(thinking_switch(values[self.think] != "Off", model))
        usual = dict(model.sampling.of_mode(thinking=thinking)) | dict(model.detail)
        with_media = dict(model.sampling.of_mode(thinking=thinking, media=model.sees))
        moved = self._moved(values) if keep_moved else {}
        updates: dict[Any, Any] = {
            self.defaults: {name: None if name in moved else usual[name] for name in self.sliders}
        }
        for name, slider in self.sliders.items():
            if name not in moved:  # the server's settings may lie outside the usual range
                info = slider.info
                if with_media.get(name, usual[name]) != usual[name]:
                    info = f"{info} Unless you move this, a chat with pictures or video gets {with_media[name]:g}."
                updates[slider] = gr.update(
                    info=info,
                    value=usual[name],
                    minimum=min(usual[name], slider.minimum),
                    maximum=max(usual[name], slider.maximum),
                )
        shown = {self.think: model.switches_thinking, self.detail: model.sees, self.look_again: model.shows_tools}
        return updates | {switch: gr.update(visible=visible) for switch, visible in shown.items()}

    def options(self, values: Values, model: ModelInfo | None) -> TurnOptions:
        """`model` is None while it loads."""
        moved = self._moved(values)
        level = values[self.think]
        switch_is_hidden = model is not None and not model.switches_thinking
        budget = values[self.budget] if level == "Auto" else THINKING_LEVELS[level]
        seed = None if values[self.seed] == self.seed.value else values[self.seed]  # untouched, it is not sent
        try:
            thinking = Thinking(reasoning_budget_tokens=budget)
            sampling = Sampling(seed=seed, **{name: value for name, value in moved.items() if name in _SAMPLING})
            detail = Detail(**{name: value for name, value in moved.items() if name in _DETAIL})
        except ValidationError as error:
            problem = error.errors()[0]
            label = self.sliders.get(str(problem["loc"][0]), self.budget).label
            raise RequestError(f"In Settings, {label} cannot be {problem['input']}: {problem['msg']}.") from error
        return TurnOptions(
            system=values[self.system],
            think=level != "Off" or switch_is_hidden,
            thinking_budget=thinking.reasoning_budget_tokens,
            detail_scale=DETAIL_LEVELS[values[self.detail]],
            settings=Request(sampling=sampling, detail=detail),
            listen=values[self.listen],
            look_again=values[self.look_again] and (model is None or model.shows_tools),
            tools_off=frozenset(map(str, values[self.tools_off] or ())),
            cites=True,
        )
