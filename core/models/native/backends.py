"""Choose a model's backend: the fastest that works here, on the card as far as the model fits there."""

import importlib
import re
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field, replace
from functools import cache
from pathlib import Path

import torch
from gguf import GGMLQuantizationType as Kind

from core.kernels.backend import Backend, HeadShapes
from core.kernels.check import fault_of
from core.kernels.cpu.precompile import check_record, wait_for_kernels
from core.kernels.twins import TorchBackend
from core.models.layers.config import TextConfig
from core.models.placement import CPU, LEAST_CACHE_BYTES, Placement, device_for, gpu_dtype, place, room
from core.request.errors import LoadError
from core.request.progress import Report
from core.system.settings import ModelSettings
from core.weights.forms import FLOAT_KINDS
from core.weights.stored import Stored

_NEEDS_COMPILER = re.compile(r"C compiler|gcc|clang|Python\.h")
_WEIGHT_KINDS = {"bfloat16": Kind.BF16, "float16": Kind.F16}
GROWTH = 1.5  # keys and values are given room for half as many again
LEAST_CONTEXT = {"cpu": 32768, "cuda": 8192, "mps": 8192}  # to which the usual context is lowered, if memory is short


@dataclass(frozen=True)
class Plan:
    placement: Placement
    backend: Backend
    needed_bytes: int  # on that backend
    spilled: Mapping[str, Backend] = field(default_factory=dict)  # by the prefix of tensors: what the CPU takes
    notes: tuple[str, ...] = ()
    lowered_context: int | None = None  # if the usual one would not fit
    state_bytes: int = 0  # of one chat that fills the context

    @property
    def layers_on_cpu(self) -> int:
        return sum(prefix.startswith("layers.") for prefix in self.spilled)

    @property
    def backends(self) -> list[Backend]:
        return [self.backend, *list(self.spilled.values())[:1]]


def why_no_kernels(device: torch.device, settings: ModelSettings) -> str | None:
    """Why plain PyTorch does the arithmetic on this device, if it does."""
    if settings.dtype == "float32":
        return "--dtype is float32"
    if device == CPU:
        return None
    if device.type != "cuda":
        return f"Mull has no kernels for {device.type}"
    if settings.gpu_kernels != "auto":
        return f"--gpu-kernels is {settings.gpu_kernels}"
    return triton_fault()


@cache
def triton_fault() -> str | None:
    try:
        importlib.import_module("core.kernels.gpu.backend")
    except (ImportError, AttributeError, OSError) as error:  # it is missing, too old, or lacks a library
        return f"Triton 3.5 or later cannot be imported ({error}): install triton, or on Windows triton-windows"
    return None


def backend_for(
    device: torch.device, settings: ModelSettings, stored_dtype: str | None = None, faulty: Collection[str] = ()
) -> Backend:
    """`faulty` names the types of device whose kernels have failed their check.

    To kernels, a 16-bit `dtype` says how they keep every weight.
    """
    if device.type in faulty or why_no_kernels(device, settings):
        if device == CPU:
            return TorchBackend(device, torch.float32)
        dtype = gpu_dtype(device, stored_dtype) if settings.dtype == "auto" else getattr(torch, settings.dtype)
        return TorchBackend(device, dtype)
    if device == CPU:
        from core.kernels.cpu.backend import CpuBackend

        return CpuBackend(_WEIGHT_KINDS.get(settings.dtype))
    from core.kernels.gpu.backend import TritonBackend

    return TritonBackend(device, _WEIGHT_KINDS.get(settings.dtype))


def plan_for(
    name: str,
    tensors: Mapping[str, Stored],
    settings: ModelSettings,
    stored_dtype: str | None = None,
    faulty: Collection[str] = (),
    config: TextConfig | None = None,
    *,
    replacing: bool,
) -> Plan:
    """Refuses a model that would not fit. A card must also hold a full context's keys and values, and the cache."""
    parts = _movable_parts(tensors)

    def bytes_on(device: torch.device, some: Collection[Stored] = tensors.values()) -> int:
        return sum(map(backend_for(device, settings, stored_dtype, faulty).bytes_for, some))

    def state_of(prefix: str, tokens: int) -> int:
        layer = re.fullmatch(r"layers\.(\d+)\.", prefix)
        return int(GROWTH * tokens * config.bytes_of_keys_and_values(int(layer[1]))) if config and layer else 0

    def state_bytes(tokens: int) -> int:
        return sum(state_of(prefix, tokens) for prefix in parts)

    def needed_on(device: torch.device) -> int:
        return bytes_on(device) + (0 if device == CPU else state_bytes(context) + cache)

    def part_bytes_on(device: torch.device) -> list[int]:
        tokens = 0 if device == CPU else context
        return [bytes_on(device, part) + state_of(prefix, tokens) for prefix, part in parts.items()]

    stays_packed = keeps_quantised_off_mps(settings) and _mostly_quantised(tensors.values()) and CPU.type not in faulty
    wanted = CPU.type if stays_packed else settings.device
    cache = LEAST_CACHE_BYTES if settings.cache_memory is None else settings.cache_memory * 10**6
    context = usual = min(settings.context, config.max_position_embeddings if config else settings.context)
    if config and "context" not in settings.model_fields_set:
        device = device_for(wanted)
        spare = room(device, replacing=replacing) - bytes_on(device) - cache
        while context > LEAST_CONTEXT[device.type] and state_bytes(context) > spare:
            context = max(context // 2, LEAST_CONTEXT[device.type])
    placement = place(name, wanted, needed_on, replacing=replacing, part_bytes=part_bytes_on)
    device = placement.device
    plan = Plan(
        placement=placement,
        backend=backend_for(device, settings, stored_dtype, faulty),
        needed_bytes=needed_on(device) - sum(part_bytes_on(device)[: placement.spilled]),
        lowered_context=context if context < usual else None,
        state_bytes=state_bytes(context),
        spilled=dict.fromkeys(list(parts)[: placement.spilled], backend_for(CPU, settings, stored_dtype, faulty))
        if placement.spilled
        else {},
    )
    notes = list(placement.notes)
    if plan.lowered_context:
        notes.append(f"Memory is short, so the context holds {context:,} tokens. --context sets another length.")
    if stays_packed:
        notes.append(f"{name} runs on the CPU, where it stays quantised. --device mps widens it for Apple's GPU.")
    reason = why_no_kernels(device, settings)
    if reason and reason.startswith("Triton"):  # the other reasons are the user's own choices
        notes.append(f"Plain PyTorch runs on the GPU, slower and with weights in 16 bits, because {reason}.")
    if plan.layers_on_cpu:
        layers = sum(prefix.startswith("layers.") for prefix in parts)
        notes.append(
            f"{name} does not fit in the GPU's free memory, "
            f"so the CPU runs {plan.layers_on_cpu} of its {layers} layers. A smaller quantisation would be faster."
        )
    return replace(plan, notes=tuple(notes))


def keeps_quantised_off_mps(settings: ModelSettings) -> bool:
    """A Mac's GPU reads the same memory as its CPU, and would read two to three times as many bytes for a token."""
    return settings.device == "auto" and settings.dtype == "auto" and device_for("auto").type == "mps"


def _mostly_quantised(tensors: Collection[Stored]) -> bool:
    quantised = sum(tensor.size for tensor in tensors if tensor.kind not in FLOAT_KINDS)
    return 2 * quantised > sum(tensor.size for tensor in tensors)


def _movable_parts(tensors: Mapping[str, Stored]) -> dict[str, list[Stored]]:
    """By prefix, in the order in which they leave a card that is too small.

    An embedding that is not also the output head goes first, since a token reads only one row of it.
    """
    layers: dict[int, list[Stored]] = {}
    for key, tensor in tensors.items():
        if key.startswith("layers."):
            layers.setdefault(int(key.split(".")[1]), []).append(tensor)
    parts = {}
    if "lm_head.weight" in tensors and "embed_tokens.weight" in tensors:
        parts["embed_tokens."] = [tensors["embed_tokens.weight"]]
    return parts | {f"layers.{number}.": layers[number] for number in sorted(layers)}


def checked_plan(
    name: str,
    tensors: Mapping[str, Stored],
    settings: ModelSettings,
    stored_dtype: str | None,
    report: Report,
    config: TextConfig,
    *,
    replacing: bool,
) -> Plan:
    """Kernels that fail their check give way to plain PyTorch, and the model is placed anew."""
    kinds = {tensor.kind for tensor in tensors.values()}
    faults: dict[str, str] = {}
    while True:
        plan = plan_for(name, tensors, settings, stored_dtype, faults, config, replacing=replacing)
        notes = ((backend, fault_note(backend, kinds, report, config.head_shapes())) for backend in plan.backends)
        found = {backend.device.type: note for backend, note in notes if note}
        if not found:
            return replace(plan, notes=(*faults.values(), *plan.notes))
        faults |= found


def fault_note(
    backend: Backend, kinds: Collection[Kind], report: Report, shapes: HeadShapes | None = None, *, afresh: bool = False
) -> str | None:
    """Checks kernels that have not run on this machine before, or any `afresh`."""
    if isinstance(backend, TorchBackend):
        return None
    if backend.device == CPU:
        wait_for_kernels(report)
        shapes = None  # only a card's kernels are compiled anew for each shape
    fault = fault_of(backend, kinds, None if afresh else _record_of(backend.device), report, shapes)
    if fault is None:
        return None
    if backend.device.type == "cuda" and not _still_answers(backend.device):
        raise LoadError(
            f"{backend.name} failed their check: {fault}. The GPU is of no more use to this process: "
            "start Mull again with --gpu-kernels pytorch, and report this."
        )
    cure = "report this with the output of `mull doctor`"
    if _NEEDS_COMPILER.search(fault):
        cure = "install a C compiler and Python's headers"
    return f"{backend.name} failed their check: {fault}. Plain PyTorch, which is slower, takes their place: {cure}."


def _still_answers(card: torch.device) -> bool:
    """After a kernel has touched memory that is not its own, CUDA refuses all further work."""
    try:
        torch.cuda.synchronize(card)
    except RuntimeError:
        return False
    return True


def _record_of(device: torch.device) -> Path:
    if device == CPU:
        return check_record()
    from core.kernels.gpu import launching

    return launching.check_record(device)
