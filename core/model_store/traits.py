"""What a model on disk can do, and whether it fits in memory, told from its files without loading it."""

from dataclasses import dataclass
from pathlib import Path

from core.model_store.disk import InstalledModel
from core.models.chat_files import template_in
from core.models.families import family_of
from core.models.locate import Expected, ModelFiles, locate
from core.models.planning import shortage
from core.prompt.template import Template
from core.reply.format import format_of
from core.system.settings import ModelSettings
from core.weights.folder import Folder


@dataclass(frozen=True)
class Traits:
    sees: bool
    thinks: bool
    calls_tools: bool
    too_large: str | None  # why it would not fit, even in place of the model that runs


def traits_of(model: InstalledModel, settings: ModelSettings) -> Traits:
    """Asks no server. A model whose files are damaged raises `LoadError`."""
    files = locate(str(model.path), settings.mmproj)
    family = family_of(files.weights)
    source = template_in(files.weights)
    if not source and family and family.spare_template:
        source = Path(family.spare_template).read_text("utf-8")
    template = Template(source or "")
    tensors = files.weights.tensors() if isinstance(files.weights, Folder) else files.weights.tensors
    if files.mmproj:
        tensors = tensors | files.mmproj.tensors
    return Traits(
        sees=_sees(files),
        thinks=template.switches_thinking or format_of(template.source).tags.thought_start in template.source,
        calls_tools=template.shows_tools,
        too_large=shortage(Expected(model.name, tensors, native=family is not None), settings),
    )


def _sees(files: ModelFiles) -> bool:
    if isinstance(files.weights, Folder):
        return "vision_config" in files.weights.config
    family = family_of(files.weights)
    return bool(family and family.vision) and (files.mmproj is not None or files.weights.has_vision_tower)
