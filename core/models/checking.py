"""Check a model's files against its family, by recording its forward pass without loading any weights."""

import re
from collections.abc import Callable
from typing import NamedTuple

from pydantic import ValidationError

from core.kernels.graph import Value
from core.models.chat_files import ChatFiles, read_chat_files
from core.models.families import family_of
from core.models.family import Checkpoint, Family
from core.models.locate import ModelFiles
from core.models.native import NativeModel
from core.models.weights import Weights, inspected
from core.request.errors import LoadError, NotNativeError
from core.weights.folder import Folder
from core.weights.stored import Stored

# A draft head that is not whole only goes unused, and a trainer's value head has no part in a reply.
_HARMLESS = re.compile(r"(mtp|v_head)\..*|.*\.(inv_freq|position_ids)")


class Inspected(NamedTuple):
    family: Family
    checkpoint: Checkpoint
    chat: ChatFiles
    tensors: dict[str, Stored]  # those that it uses
    steps: list[Value]


def inspected_model(files: ModelFiles) -> Inspected:
    """Raises `NotNativeError` if transformers must run it, and another `LoadError` if nothing can."""
    if not (family := family_of(files.weights)):
        raise NotNativeError("")
    checkpoint = read_checkpoint(family, files)
    chat = read_chat_files(files.weights)
    if chat.tokenizer.size > checkpoint.text.vocab_size + family.tokens_without_embedding:
        raise NotNativeError("its tokenizer is larger than its embedding")
    chat.tokenizer.size = min(chat.tokenizer.size, checkpoint.text.vocab_size)
    stored, steps = _checked(
        files, checkpoint, lambda weights: NativeModel(family, checkpoint, weights, chat.tokenizer).finish_loading()
    )
    return Inspected(family, checkpoint, chat, stored, steps)


def _checked(
    files: ModelFiles, checkpoint: Checkpoint, build: Callable[[Weights], object]
) -> tuple[dict[str, Stored], list[Value]]:
    """The tensors that the model uses, and its operations. Any other tensor refuses it."""
    try:
        used, steps = inspected(files.name, checkpoint.tensors, build)
        for key in checkpoint.tensors:
            if key not in used and not _HARMLESS.fullmatch(key):
                raise LoadError(
                    f"{files.name} holds the tensor {key}, which Mull does not know how to apply, and its answers "
                    "would be wrong without it: use another file of this model, such as its Q4_K_M."
                )
    except LoadError as error:
        if isinstance(files.weights, Folder) and files.weights.is_mlx:
            raise LoadError(
                f"{files.name} is an MLX conversion that Mull cannot read: use a GGUF or the original. ({error})"
            ) from error
        raise
    return used, steps


def read_checkpoint(family: Family, files: ModelFiles) -> Checkpoint:
    try:
        if isinstance(files.weights, Folder):
            return family.read_folder(files.weights)
        assert family.read_gguf, "it names no architecture of a GGUF"
        return family.read_gguf(files.weights, files.mmproj)
    except ValidationError as error:
        problem = error.errors()[0]
        cause = ": ".join([*map(str, problem["loc"][:1]), problem["msg"].removeprefix("Value error, ")])
        if isinstance(files.weights, Folder):
            raise NotNativeError(cause) from error
        raise LoadError(
            f"{files.name} has a setting that Mull cannot use ({cause}): use the files as they were published."
        ) from error
    except (
        TypeError,
        LookupError,
        AttributeError,
        ArithmeticError,
        ValueError,
    ) as error:  # met while deriving one from others
        raise LoadError(
            f"{files.name} has a setting that is missing or of the wrong kind ({error}): "
            "use the files as they were published."
        ) from error
