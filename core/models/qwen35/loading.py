"""Put a Qwen3.5 together from its files."""

from collections.abc import Sequence

import torch
from gguf import GGMLQuantizationType as Kind
from pydantic import ValidationError

from core.errors import LoadError
from core.kernels.backend import Backend
from core.kernels.twins import TorchBackend
from core.models.base import Adapters, LoadedModel
from core.models.placement import gpu_dtype, place
from core.models.qwen35.adapters import fitted
from core.models.qwen35.checkpoint import Checkpoint
from core.models.qwen35.drafting import DraftHead
from core.models.qwen35.eyes import QwenEyes
from core.models.qwen35.from_folder import read_folder
from core.models.qwen35.from_gguf import read_gguf_model
from core.models.qwen35.model import Qwen35
from core.models.qwen35.text import TextModel
from core.models.qwen35.vision import VisionTower
from core.models.qwen35.weights import Weights
from core.paths import ASSETS
from core.progress import Progress, Report, silent
from core.prompt.builder import PromptBuilder
from core.prompt.files import read_template
from core.prompt.template import Template
from core.sampling.defaults import QWEN
from core.settings import ModelSettings
from core.weights.folder import Folder
from core.weights.locate import ModelFiles
from core.weights.lora import Adapter

END_TOKENS = (
    "<|im_end|>",
    "<|endoftext|>",
)  # the published config names only the second, yet a turn ends with the first

PACK_NOTE = "A GPU holds weights in 16 bits, so --pack saves no memory there: add --device cpu, or leave it out."


def load_qwen(files: ModelFiles, settings: ModelSettings, adapters: Sequence[Adapter], report: Report) -> LoadedModel:
    checkpoint = read_checkpoint(files)
    if settings.pack:
        checkpoint = checkpoint.packed(settings.pack)
    tensors, tokenizer = checkpoint.needed(files.name), checkpoint.tokenizer
    adapters = [fitted(adapter, files.name, checkpoint) for adapter in adapters]

    def backend_on(device: torch.device) -> Backend:
        return _backend(device, settings.dtype, checkpoint.dtype)

    placement = place(
        files.name, settings.device, lambda device: sum(map(backend_on(device).bytes_for, tensors.values()))
    )
    own = Template(checkpoint.template) if checkpoint.template and not settings.template else None
    template = own or read_template(settings.template or str(ASSETS / "templates" / "qwen3_5.jinja"))
    weights = weights_of(files.name, checkpoint, backend_on(placement.device), report)
    ends = [*checkpoint.end_ids, *map(tokenizer.id_of, END_TOKENS)]
    return LoadedModel(
        name=files.name,
        model=build(files.name, checkpoint, weights),
        adapters=Adapters(adapters, lambda changes: build(files.name, checkpoint, weights.adapted(changes)))
        if adapters
        else None,
        prompts=PromptBuilder(
            tokenizer, template, QwenEyes(tokenizer, checkpoint.sizing) if checkpoint.vision else None
        ),
        end_ids=frozenset(end for end in ends if end is not None and end < tokenizer.size),
        sampling=QWEN.under(checkpoint.hints),
        detail=placement.detail,
        context=checkpoint.text.max_position_embeddings,
        device=placement.device.type,
        notes=(*placement.notes, *([PACK_NOTE] if settings.pack and placement.device.type != "cpu" else [])),
    )


def read_checkpoint(files: ModelFiles) -> Checkpoint:
    try:
        return (
            read_folder(files.weights)
            if isinstance(files.weights, Folder)
            else read_gguf_model(files.weights, files.mmproj)
        )
    except ValidationError as error:
        problem = error.errors()[0]
        raise LoadError(
            f"{files.name} has a setting that Mull cannot use ({problem['loc'][0]}: {problem['msg']}): "
            "use the files as they were published."
        ) from error


def weights_of(name: str, checkpoint: Checkpoint, backend: Backend, report: Report = silent) -> Weights:
    tensors = checkpoint.needed(name)
    total, done = sum(tensor.size for tensor in tensors.values()), 0

    def loaded(count: int) -> None:
        nonlocal done
        done += count
        report(Progress(f"Loading {name}", done / total))

    return Weights(tensors, backend, loaded)


def build(name: str, checkpoint: Checkpoint, weights: Weights) -> Qwen35:
    try:
        visual = VisionTower(checkpoint.vision, weights / "visual") if checkpoint.vision else None
        text, vocabulary = TextModel(checkpoint.text, weights), checkpoint.tokenizer.size
        mtp = DraftHead(checkpoint.text, weights / "mtp", text, vocabulary) if "mtp.fc.weight" in weights else None
        return Qwen35(text, visual, mtp, vocabulary)
    except NotImplementedError as error:  # the gguf library's word for a type that it cannot dequantise
        raise LoadError(
            f"{name} holds a tensor type that Mull cannot read ({error}): use another quantisation."
        ) from error


def _backend(device: torch.device, wanted: str, stored: str | None) -> Backend:
    """On a CPU, float32 means plain PyTorch; a 16-bit type is how the kernels then keep every weight."""
    if device.type != "cpu" or wanted == "float32":
        return TorchBackend(device, gpu_dtype(device, stored) if wanted == "auto" else getattr(torch, wanted))
    from core.kernels.cpu.backend import CpuBackend

    return CpuBackend({"bfloat16": Kind.BF16, "float16": Kind.F16}.get(wanted))
