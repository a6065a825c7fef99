"""The side panel and the Think switch, and the request that their values make."""

from collections.abc import Mapping, Sequence
from typing import Any

import gradio as gr
from gradio.components import Component
from pydantic import ValidationError

from core.engine.base import ModelInfo
from core.errors import RequestError
from core.request import DEFAULT_THINKING_BUDGET, Detail, Message, Request, Sampling, Thinking
from core.sampling.defaults import QWEN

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


class Controls:
    """Sliders show the model's own values, which change with the Think switch. Only those that were moved are sent."""

    def __init__(self) -> None:
        self.think = gr.Checkbox(
            True, label="Think", elem_id="think", container=False, render=False, scale=0, min_width=0
        )
        first = dict(QWEN.thinking) | {"picture_tokens": 384, "video_tokens": 1024}
        self.defaults = gr.State({name: first[name] for name in _SAMPLING | _DETAIL})
        with gr.Sidebar(position="right", open=False, width=340, elem_id="settings"):
            self.system = gr.Textbox(
                label="System prompt", lines=3, placeholder="How should the model behave?", elem_id="system"
            )
            budget = "The thought is closed after this many tokens; -1 is no limit."
            self.budget = gr.Number(
                DEFAULT_THINKING_BUDGET, label="Thinking budget", info=budget, precision=0, step=128
            )
            self.sliders = self._sliders(Detail, _DETAIL, first) | self._sliders(Sampling, _SAMPLING, first)
            self.seed = gr.Number(-1, label="Seed", info=Sampling.model_fields["seed"].description, precision=0)
            self.reset = gr.Button("Use the model's defaults", size="sm")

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
    def inputs(self) -> set[Component]:
        return {self.think, self.defaults, self.system, self.budget, self.seed, *self.sliders.values()}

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
        own = dict(model.sampling.of_mode(thinking=values[self.think] and model.switches_thinking)) | dict(model.detail)
        moved = self._moved(values) if keep_moved else {}
        updates: dict[Any, Any] = {self.defaults: {name: own[name] for name in self.sliders}}
        for name, slider in self.sliders.items():
            if name not in moved:  # the server's settings may lie outside the usual range
                updates[slider] = gr.update(
                    value=own[name], minimum=min(own[name], slider.minimum), maximum=max(own[name], slider.maximum)
                )
        return updates | {self.think: gr.update(visible=model.switches_thinking)}

    def request(self, values: Values, model: ModelInfo, messages: Sequence[Message]) -> Request:
        moved, system = self._moved(values), values[self.system]
        try:
            return Request(
                [*([Message("system", system)] if system.strip() else []), *messages],
                sampling=Sampling(seed=values[self.seed], **{k: v for k, v in moved.items() if k in _SAMPLING}),
                thinking=Thinking(
                    enable_thinking=values[self.think] if model.switches_thinking else None,
                    reasoning_budget_tokens=values[self.budget],
                ),
                detail=Detail(**{k: v for k, v in moved.items() if k in _DETAIL}),
            )
        except ValidationError as error:
            problem = error.errors()[0]
            label = self.sliders.get(str(problem["loc"][0]), self.budget).label
            raise RequestError(f"In Settings, {label} cannot be {problem['input']}: {problem['msg']}.") from error
