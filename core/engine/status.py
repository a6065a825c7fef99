"""How the loading of models stands, as front ends show it."""

from dataclasses import dataclass, replace

from core.engine.base import ModelInfo
from core.engine.choice import STAND_IN
from core.request.progress import Progress

DEMO_NOTE = "The demo model is a toy that knows only its examples."
NO_MODEL = "The server could not load its model."
QWEN_LABEL = "Qwen3.5"


@dataclass(frozen=True)
class Fallback:
    """Why the model that runs is not the one that was wanted."""

    wanted: str
    reason: str = ""


@dataclass(frozen=True)
class Status:
    model: ModelInfo | None = None  # the one that answers, which goes on doing so while another loads
    progress: Progress | None = None
    error: str | None = None
    fallback: Fallback | None = None
    source: str = ""  # of the model, as `--model` takes it

    @property
    def summary(self) -> tuple[object, ...]:
        """Differs when a load begins or ends, or the model changes, and not with each step of a load."""
        name = self.model.name if self.model else None
        return self.source, name, self.progress is not None, self.error, self.fallback

    @property
    def offers_thinker(self) -> bool:
        """Whether the model that runs is only a stand-in, and another could be had from where that came."""
        return self.model is not None and bool(self.fallback) and self.source == STAND_IN

    @property
    def notices(self) -> list[str]:
        """What a user should know about the model that runs."""
        if self.model is None:
            return []
        notices = []
        if self.fallback:
            notices.append(
                f"Running {self.model.name} in place of {self.fallback.wanted}. {self.fallback.reason}".strip()
            )
        if self.model.name == "demo":
            notices.append(DEMO_NOTE)
        return [*notices, *self.model.notes]

    def for_visitors(self) -> "Status":
        """Without the paths, addresses and flags, which only whoever started Mull should see or can use."""
        return Status(
            model=replace(self.model, notes=(), files=()) if self.model else None,
            progress=Progress("Loading the model", self.progress.fraction) if self.progress else None,
            error=NO_MODEL if self.error and not self.model else None,
            fallback=Fallback("the model that was wanted") if self.fallback else None,
        )
