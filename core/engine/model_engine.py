"""The base of the engines that hold a model themselves. It does the work that needs no pass through the weights."""

from abc import ABC, abstractmethod

from core.engine.base import ModelInfo, check_single
from core.engine.cache.store import Store
from core.engine.intake import Intake
from core.engine.scheduler import CPU_LIMITS, GPU_LIMITS, BatchLimits
from core.engine.stream import Stream
from core.models.base import LoadedModel
from core.prompt.segments import Preview, View
from core.request.attachment import Attachment
from core.request.errors import ContextError, memory_explained
from core.request.groups import Detail
from core.request.request import Request


class ModelEngine(ABC):
    """Builds prompts and counts tokens, on the caller's thread. A subclass runs the model, in `streams`."""

    def __init__(self, loaded: LoadedModel, store: Store) -> None:
        prompts = loaded.prompts
        template = prompts.template
        self._loaded = loaded
        self.tokenizer = prompts.tokenizer
        usual = CPU_LIMITS if loaded.device == "cpu" or loaded.layers_on_cpu else GPU_LIMITS
        # A template in MLC LLM's format may override the chunk size and the slots.
        self._limits = BatchLimits(
            chunk=template.extras.chunk or usual.chunk,
            drafts=usual.drafts,
            slots=template.extras.batch or usual.slots,
        )
        self.info = ModelInfo(
            name=loaded.name,
            device=loaded.device,
            context=loaded.context,
            sees=prompts.processor is not None,
            switches_thinking=template.switches_thinking,
            sampling=loaded.sampling,
            detail=loaded.detail,
            notes=loaded.notes,
            template=template.source,
            shows_tools=template.shows_tools,
            adapters=loaded.adapters.names if loaded.adapters else (),
            places=self._limits.slots,  # `places` is the public API's name for slots
            end_token=_end_token(loaded),
            end_ids=tuple(sorted(loaded.end_ids)),
            files=tuple(loaded.files),
            reply_format=prompts.reply_format,
            backend=loaded.backend,
            runtime=loaded.runtime,
            bytes_per_token=loaded.bytes_per_token,
        )
        self._intake = Intake(loaded, store, self._limits)

    @abstractmethod
    def streams(self, request: Request) -> list[Stream]: ...

    def stream(self, request: Request) -> Stream:
        check_single(request)
        return self.streams(request)[0]

    def check(self) -> None:  # noqa: B027
        """The health check. It has nothing to do here, since a loaded model cannot be out of reach."""

    def prompt_text(self, request: Request, marker: str) -> str:
        return self._intake.text(request, marker)

    def count(self, request: Request, *, past_context: bool = False) -> int:
        try:
            return len(self._intake.prompt(request))
        except ContextError:
            if not past_context:
                raise
        return self._intake.length(request)

    def text_tokens(self, text: str) -> int:
        escaped = self.tokenizer.escape(text)  # as in a message, a typed control token stays text
        return self.tokenizer.count(escaped, most=self.info.context)

    def preview(self, request: Request) -> Preview:
        prompt = self._intake.prompt(request)
        return self._loaded.prompts.preview(prompt)

    @memory_explained()
    def sight(self, attachment: Attachment, detail: Detail) -> View:
        """Returns what the model is shown of a file: its pictures or frames, scaled to the token budget."""
        budgets = detail.over(defaults=self._loaded.detail)
        return self._loaded.prompts.sight(attachment, budgets)


def _end_token(loaded: LoadedModel) -> str:
    """Returns the first end token whose text appears in the chat template, or else the first of all."""
    tokens = [loaded.prompts.tokenizer.text_of(token) for token in sorted(loaded.end_ids)]
    for token in tokens:
        if token in loaded.prompts.template.source:
            return token
    return tokens[0] if tokens else ""
