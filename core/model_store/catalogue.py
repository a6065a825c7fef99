"""The models that Mull recommends, and what one on disk can do. Each comes with whether it fits in memory."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from core.model_store.disk import InstalledModel
from core.models.chat_files import template_in
from core.models.families import family_of
from core.models.locate import Expected, ModelFiles, locate
from core.models.placement import CPU, MLX, gpu, room
from core.models.planning import shortage, why_no_kernels
from core.models.verdict import slowness
from core.prompt.chat import Template
from core.reply.formats import format_of
from core.system.settings import ModelSettings
from core.weights.folder import Folder
from core.weights.gguf_file import GgufFile

# The sizes of recommended models are worked out from their shapes, so that listing asks no server.

Fit = Literal["GPU", "CPU", "no"]
# Billions of weights in the language model and in the vision tower, and what the size is good for.
_QWEN = {
    "0.8B": (0.76, 0.10, "The fastest; for simple questions"),
    "2B": (1.9, 0.33, "A good start without a GPU"),
    "4B": (4.2, 0.33, "Reasons well"),
    "9B": (9.0, 0.46, "Strong; slow without a GPU"),
    "27B": (26.9, 0.46, "The strongest; needs a large GPU"),
    "35B-A3B": (34.7, 0.45, "Experts: large, but about as fast as 4B"),
}
_CHECKPOINTS = {f"Qwen/Qwen3.5-{size}": facts for size, facts in _QWEN.items()} | {
    "google/gemma-4-E4B-it": (7.5, 0.5, "Many languages; sees and thinks on a laptop"),
    "google/gemma-4-26B-A4B-it": (25.2, 0.6, "Experts: strong prose, at the speed of a small model"),
    "Qwen/Qwen3-VL-4B-Instruct": (4.0, 0.42, "Reads documents and finds objects, without thinking first"),
    "mistralai/Ministral-3-8B-Instruct-2512": (8.5, 0.43, "European languages and tools; answers at once"),
}
# Bits for each weight in the file, and in a CPU's memory.
_FORMS = {"Q4_K_M": (5.2, 5.6), "Q8_0": (8.5, 8.5), "16-bit": (16, 16), "FP8": (9, 9.5)}


@dataclass(frozen=True)
class Offer:
    source: str  # as `--model` takes it
    name: str
    form: str
    about: str
    download: int  # bytes, as are the next two
    on_cpu: int  # quantized, as it also is on a GPU that runs Mull's kernels
    on_gpu: int  # in plain PyTorch


def _offers(checkpoint: str, text: float, vision: float, about: str) -> Iterator[Offer]:
    name = checkpoint.partition("/")[2]
    sources = {form: f"unsloth/{name}-GGUF:{form}" for form in ("Q4_K_M", "Q8_0")}
    for form, source in (sources | {"FP8" if checkpoint.startswith("mistralai/") else "16-bit": checkpoint}).items():
        sizes = (round(1e9 * (text * bits / 8 + vision * 2)) for bits in (*_FORMS[form], 16))
        yield Offer(source, name, form, about, *sizes)


OFFERS = [offer for checkpoint, facts in _CHECKPOINTS.items() for offer in _offers(checkpoint, *facts)]
_GPT_OSS = "Experts: maths, code and tools; text only", 12_100_000_000, 12_700_000_000, 41_800_000_000
OFFERS.append(Offer("ggml-org/gpt-oss-20b-GGUF:MXFP4", "gpt-oss-20b", "MXFP4", *_GPT_OSS))


def fits(settings: ModelSettings, offers: Sequence[Offer] = OFFERS) -> dict[str, Fit]:
    """Where each offer would run, by its source. One that is split between the two counts as on the CPU."""
    device = None if settings.device == "cpu" else gpu()
    gpu_bytes = room(device) if device else 0
    in_memory = room(CPU) if settings.device in ("auto", "cpu") else 0
    stays_quantized = device is not None and not why_no_kernels(device, settings)
    splits = stays_quantized and device != MLX  # whose memory is the CPU's too

    def fit(offer: Offer) -> Fit:
        if (offer.on_cpu if stays_quantized else offer.on_gpu) <= gpu_bytes:
            return "GPU"
        return "CPU" if offer.on_cpu <= in_memory + (max(gpu_bytes, 0) if splits else 0) else "no"

    return {offer.source: fit(offer) for offer in offers}


@dataclass(frozen=True)
class Traits:
    """What a model on disk can do, and whether it fits in memory, told from its files without loading it."""

    sees: bool
    thinks: bool
    calls_tools: bool
    too_large: str | None  # why it would not fit, even in place of the model that runs
    slow: str | None = None  # how slow and large it is, if it runs through transformers
    context: int = 0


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
    expected = Expected(model.name, tensors, native=family is not None)
    return Traits(
        sees=_sees(files),
        thinks=template.switches_thinking or format_of(template.source).tags.thought_start in template.source,
        calls_tools=template.shows_tools,
        too_large=shortage(expected, settings),
        slow=None if family else slowness(expected),
        context=min(_context(files.weights) or settings.context, settings.context),
    )


def sees_natively(model: InstalledModel) -> bool:
    files = locate(str(model.path))
    return family_of(files.weights) is not None and _sees(files)


def _context(weights: Folder | GgufFile) -> int:
    if isinstance(weights, Folder):
        return (weights.config.get("text_config") or weights.config).get("max_position_embeddings", 0)
    return weights.metadata.get(f"{weights.architecture}.context_length", 0)


def _sees(files: ModelFiles) -> bool:
    if isinstance(files.weights, Folder):
        return "vision_config" in files.weights.config
    family = family_of(files.weights)
    return bool(family and family.vision) and (files.mmproj is not None or files.weights.has_vision_tower)
