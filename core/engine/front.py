"""What the engines over a loaded model have in common: all that is done on the caller's thread."""

from abc import ABC, abstractmethod

from core.attachment import Attachment
from core.engine.base import ModelInfo
from core.engine.cache.store import Store
from core.engine.intake import Intake
from core.engine.scheduler import CPU_PACE, GPU_PACE, Pace
from core.engine.stream import Stream, the_only
from core.errors import memory_explained
from core.models.base import LoadedModel
from core.prompt.segments import Preview, Sight
from core.request import Detail, Request


class Front(ABC):
    def __init__(self, loaded: LoadedModel, store: Store) -> None:
        prompts = loaded.prompts
        template = prompts.template
        self._loaded = loaded
        self.tokenizer = prompts.tokenizer
        usual = CPU_PACE if loaded.device == "cpu" else GPU_PACE
        self._pace = Pace(
            chunk=template.extras.chunk or usual.chunk,
            drafts=usual.drafts,
            running=template.extras.batch or usual.running,
        )
        self.info = ModelInfo(
            name=loaded.name,
            device=loaded.device,
            context=loaded.context,
            sees=prompts.eyes is not None,
            switches_thinking=template.switches_thinking,
            sampling=loaded.sampling,
            detail=loaded.detail,
            notes=loaded.notes,
            template=template.source,
            shows_tools=template.shows_tools,
            adapters=loaded.adapters.names if loaded.adapters else (),
            places=self._pace.running,
            end_token=_end_token(loaded),
            files=tuple(loaded.files),
            reply_format=prompts.reply_format,
            runtime=loaded.runtime,
        )
        self._intake = Intake(loaded, store, self._pace)

    @abstractmethod
    def streams(self, request: Request) -> list[Stream]: ...

    def stream(self, request: Request) -> Stream:
        return the_only(self.streams, request)

    def check(self) -> None:  # noqa: B027
        """A loaded model is always at hand."""

    def prompt_text(self, request: Request, marker: str) -> str:
        return self._intake.text(request, marker)

    def count(self, request: Request) -> int:
        return len(self._intake.prompt(request))

    def text_tokens(self, text: str) -> int:
        return self.tokenizer.count(self.tokenizer.shield(text), most=self.info.context)

    def preview(self, request: Request) -> Preview:
        return self._loaded.prompts.preview(self._intake.prompt(request))

    @memory_explained()
    def sight(self, attachment: Attachment, detail: Detail) -> Sight:
        return self._loaded.prompts.sight(attachment, detail.over(self._loaded.detail))


def _end_token(loaded: LoadedModel) -> str:
    """Returns the token that ends a reply. Of several, it is the first that the chat template writes."""
    tokens = [loaded.prompts.tokenizer.text_of(token) for token in sorted(loaded.end_ids)]
    for token in tokens:
        if token in loaded.prompts.template.source:
            return token
    return tokens[0] if tokens else ""
