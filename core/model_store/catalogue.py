"""The Qwen3.5 models that Mull recommends. Sizes are worked out from their shapes, so that listing asks no server."""

from dataclasses import dataclass
from typing import Literal

from core.models.devices import CPU, gpu
from core.models.placement import room
from core.models.planning import keeps_quantized_off_mps, why_no_kernels
from core.system.settings import ModelSettings

Fit = Literal["GPU", "CPU", "no"]
# Billions of weights in the language model and in the vision tower, and what the size is good for.
_SIZES = {
    "0.8B": (0.76, 0.10, "The fastest; for simple questions"),
    "2B": (1.9, 0.33, "A good start without a GPU"),
    "4B": (4.2, 0.33, "Reasons well"),
    "9B": (9.0, 0.46, "Strong; slow without a GPU"),
    "27B": (26.9, 0.46, "The strongest; needs a large GPU"),
    "35B-A3B": (34.7, 0.45, "Experts: large, but writes about as fast as 4B"),
}
# Bits for each weight in the file, and in a CPU's memory.
_FORMS = {"Q4_K_M": (5.2, 5.8), "Q8_0": (8.5, 8.5), "16-bit": (16, 16)}


@dataclass(frozen=True)
class Offer:
    source: str  # as `--model` takes it
    name: str
    form: str
    about: str
    download: int  # bytes, as are the next two
    on_cpu: int  # packed, as it also is on a GPU that runs Mull's kernels
    on_gpu: int  # in plain PyTorch


def _offer(size: str, form: str) -> Offer:
    text, vision, about = _SIZES[size]
    source = f"Qwen/Qwen3.5-{size}" if form == "16-bit" else f"unsloth/Qwen3.5-{size}-GGUF:{form}"
    sizes = (round(1e9 * (text * bits / 8 + vision * 2)) for bits in (*_FORMS[form], 16))
    return Offer(source, f"Qwen3.5-{size}", form, about, *sizes)


OFFERS = [_offer(size, form) for size in _SIZES for form in _FORMS]


def fits(settings: ModelSettings) -> dict[str, Fit]:
    """Where each offer would run, by its source. One that is split between the two counts as on the CPU."""
    device = None if settings.device == "cpu" else gpu()
    gpu_bytes = room(device) if device else 0
    in_memory = room(CPU) if settings.device in ("auto", "cpu") else 0
    stays_quantized = device is not None and not why_no_kernels(device, settings)

    def fit(offer: Offer) -> Fit:
        left_to_cpu = offer.form != "16-bit" and keeps_quantized_off_mps(settings)
        if (offer.on_cpu if stays_quantized else offer.on_gpu) <= gpu_bytes and not left_to_cpu:
            return "GPU"
        return "CPU" if offer.on_cpu <= in_memory + (max(gpu_bytes, 0) if stays_quantized else 0) else "no"

    return {offer.source: fit(offer) for offer in OFFERS}
