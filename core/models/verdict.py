"""From a model's headers alone: whether it runs on Mull's kernels, slowly through transformers, or not at all."""

from dataclasses import replace
from typing import Literal, NamedTuple

import gguf
import numpy as np

from core.models.checking import inspected_model
from core.models.families import FAMILIES
from core.models.locate import Expected, ModelFiles
from core.request.errors import LoadError, NotNativeError
from core.request.events import gigabytes
from core.weights.folder import Folder
from core.weights.forms import FLOAT_KINDS
from core.weights.gguf_file import GgufFile
from core.weights.stored import Stored, bytes_of

_ON_OUR_KERNELS = ", ".join(dict.fromkeys(family.name.removesuffix(" MoE") for family in FAMILIES))


class Verdict(NamedTuple):
    runs: Literal["kernels", "transformers", "no"]
    reason: str = ""  # a whole message, unless it runs on the kernels


def verdict_on(expected: Expected) -> Verdict:
    """It is checked as a load would check it, but for the numbers in its tensors."""
    if expected.weights is None:
        return Verdict("kernels" if expected.native else "transformers")
    tensors = {name: _unread(tensor) for name, tensor in expected.tensors.items()}
    weights = expected.weights
    weights = replace(weights, announced=tensors) if isinstance(weights, Folder) else replace(weights, tensors=tensors)
    try:
        try:
            inspected_model(ModelFiles(expected.name, weights))
        except NotNativeError as error:
            _check_for_transformers(expected.name, weights)
            return Verdict("transformers", slowness(expected, str(error)))
    except LoadError as error:
        return Verdict("no", str(error))
    return Verdict("kernels")


def slowness(expected: Expected, because: str = "") -> str:
    size = gigabytes(4 * sum(tensor.size for tensor in expected.tensors.values()))
    return (
        f"{expected.name} runs through transformers{f' ({because})' if because else ''}: on a CPU it takes {size} "
        "of memory, and decodes at about a tenth of the speed of a quantized model on Mull's kernels."
    )


def _unread(tensor: Stored) -> Stored:
    """With ones for its floats, since a reader may look at a few, such as scales."""

    def read(start: int, stop: int) -> np.ndarray:
        if tensor.kind in FLOAT_KINDS:
            return gguf.quantize(np.ones((stop - start, tensor.columns), np.float32), tensor.kind).view(np.uint8)
        return np.zeros((stop - start, bytes_of(tensor.columns, tensor.kind)), np.uint8)

    return replace(tensor, read=read)


def _check_for_transformers(name: str, weights: Folder | GgufFile) -> None:
    from core.models.others.loading import check_readable, knows  # transformers takes seconds to import

    if not knows(weights):
        other_form = "its safetensors, which may run slowly through transformers, or " * isinstance(weights, GgufFile)
        raise LoadError(
            f"{name} has the architecture {weights.architecture}, which Mull cannot run in this form: "
            f"use {other_form}a model of one of these families: {_ON_OUR_KERNELS}."
        )
    check_readable(weights)
