"""The side panel and the switches under the message box, and the request that their values make."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import gradio as gr
from gradio.components import Component
from pydantic import ValidationError

from core.engine.base import ModelInfo
from core.errors import RequestError
from core.media.sizing import CPU_DETAIL
from core.request import (
    DEFAULT_THINKING_BUDGET,
    DETAIL_LEVELS,
    THINKING_LEVELS,
    Detail,
    Message,
    Request,
    Sampling,
    Thinking,
    with_system,
)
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


class Controls:
    """Sliders show the model's own values, which change with thinking. Only those that were moved are sent."""

    def __init__(self) -> None:
        self.think = _switch("Think", THINKING_LEVELS, "Auto")
        self.detail = _switch("Detail", DETAIL_LEVELS, "Normal")
        first = dict(QWEN.thinking) | dict(CPU_DETAIL)
        self.defaults = gr.State({name: first[name] for name in _SAMPLING | _DETAIL})
        with gr.Sidebar(position="right", open=False, width=340, elem_id="settings"):
            self.system = gr.Textbox(
                "", label="System prompt", lines=3, placeholder="How should the model behave?", elem_id="system"
            )
            self.prompts = widget("prompts", {"names": [], "problem": ""})
            budget = f"The most tokens of thought on Auto. Brief allows {THINKING_LEVELS['Brief']}, and Long any."
            self.budget = gr.Number(
                DEFAULT_THINKING_BUDGET, label="Thinking budget", info=budget, precision=0, step=128
            )
            self.sliders = self._sliders(Detail, _DETAIL, first) | self._sliders(Sampling, _SAMPLING, first)
            self.seed = gr.Number(-1, label="Seed", info=Sampling.model_fields["seed"].description, precision=0)
            self.reset = gr.Button("Use the model's defaults", size="sm", elem_classes="plain")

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
        return {name: getattr(self, name) for name in ("think", "detail", "system", "budget", "seed")}

    @property
    def editable(self) -> dict[str, Component]:
        return {**self._plain, **self.sliders}

    @property
    def inputs(self) -> set[Component]:
        return {self.defaults, *self.editable.values()}

    def changed(self, values: Values) -> dict[str, Any]:
        """What is worth remembering."""
        return {name: values[own] for name, own in self._plain.items() if values[own] != own.value} | self._moved(
            values
        )

    def restoring(self, remembered: Mapping[str, Any]) -> dict[Any, Any]:
        """Updates that undo `changed`. A slider with no default counts as moved, whatever its value."""
        defaults = {name: None if name in remembered else value for name, value in self.defaults.value.items()}
        updates = {own: remembered[name] for name, own in (self._plain | self.sliders).items() if name in remembered}
        return updates | {self.defaults: defaults}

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
        thinking = values[self.think] != "Off" and model.switches_thinking
        own = dict(model.sampling.of_mode(thinking=thinking)) | dict(model.detail)
        with_media = dict(model.sampling.of_mode(thinking=thinking, media=model.sees))
        moved = self._moved(values) if keep_moved else {}
        updates: dict[Any, Any] = {self.defaults: {name: None if name in moved else own[name] for name in self.sliders}}
        for name, slider in self.sliders.items():
            if name not in moved:  # the server's settings may lie outside the usual range
                info = slider.info
                if with_media.get(name, own[name]) != own[name]:
                    info = f"{info} Unless you move this, a chat with pictures or video gets {with_media[name]:g}."
                updates[slider] = gr.update(
                    info=info,
                    value=own[name],
                    minimum=min(own[name], slider.minimum),
                    maximum=max(own[name], slider.maximum),
                )
        shown = {self.think: model.switches_thinking, self.detail: model.sees}
        return updates | {switch: gr.update(visible=visible) for switch, visible in shown.items()}

    def request(self, values: Values, model: ModelInfo, messages: Sequence[Message]) -> Request:
        moved, system, level = self._moved(values), values[self.system], values[self.think]
        seed = None if values[self.seed] == self.seed.value else values[self.seed]  # untouched, it is not sent
        try:
            return Request(
                with_system(system, messages),
                sampling=Sampling(seed=seed, **{k: v for k, v in moved.items() if k in _SAMPLING}),
                thinking=Thinking(
                    enable_thinking=level != "Off" if model.switches_thinking else None,
                    reasoning_budget_tokens=values[self.budget] if level == "Auto" else THINKING_LEVELS[level],
                ),
                detail=Detail(**{k: v for k, v in moved.items() if k in _DETAIL})
                .over(model.detail)
                .scaled(DETAIL_LEVELS[values[self.detail]]),
            )
        except ValidationError as error:
            problem = error.errors()[0]
            label = self.sliders.get(str(problem["loc"][0]), self.budget).label
            raise RequestError(f"In Settings, {label} cannot be {problem['input']}: {problem['msg']}.") from error
