"""Tell from a model's settings, without its weights, whether it can chat."""

from core.models.families import family_of
from core.models.native.chat_files import template_in
from core.request.errors import LoadError
from core.weights.folder import Folder
from core.weights.gguf_file import GgufFile

_WRITERS = ("ForCausalLM", "ForConditionalGeneration", "ForImageTextToText", "LMHeadModel")


def check_chats(name: str, model: Folder | GgufFile) -> None:
    """Raise if it is a model for another task, or has no chat template."""
    family = family_of(model)
    if family is None and isinstance(model, Folder):
        architectures = [str(architecture) for architecture in model.config.get("architectures") or ()]
        if architectures and not any(architecture.endswith(_WRITERS) for architecture in architectures):
            raise LoadError(f"{name} cannot chat, since it is a {architectures[0]}: choose a chat or Instruct model.")
    if not template_in(model) and not (family and family.spare_template):
        raise LoadError(
            f"{name} cannot chat, since it has no chat template: choose a chat or Instruct model, "
            "or give a template as --template."
        )
