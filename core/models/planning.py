"""Choose a model's backend: the fastest that works here, on the GPU as far as the model fits there."""

import importlib
import re
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cache, cached_property
from pathlib import Path

from gguf import GGMLQuantizationType as Kind

from core.kernels.backend import SKETCH_BITS, Backend, worth_screening
from core.kernels.check import fault_of
from core.kernels.cpu.precompile import check_record, wait_for_kernels
from core.kernels.graph import Value
from core.kernels.layout import LANES
from core.kernels.ops import KvCache
from core.models.locate import Expected
from core.models.placement import (
    CPU,
    MIN_CACHE_BYTES,
    MLX,
    WIDE,
    Placement,
    device_for,
    gpu_dtype,
    mlx_dtype,
    place,
    room,
    still_answers,
    transformers_dtype,
    type_of,
)
from core.models.quantizing import quantized
from core.models.weights import stays_on_disk
from core.request.errors import LoadError
from core.request.events import Report, gigabytes
from core.system.settings import ModelSettings
from core.weights.affine import Affine
from core.weights.folder import Folder
from core.weights.stored import Stored

_NEEDS_COMPILER = re.compile(r"C compiler|gcc|clang|Python\.h")
_EXPERT = re.compile(r"\.experts\.|_exps\.")  # in a tensor's name, in any format
_WEIGHT_KINDS = {"bfloat16": Kind.BF16, "float16": Kind.F16}
MUCH_WIDER = 1.25  # than its files, of a model in memory
LONGEST_STEP = 2048  # tokens
GROWTH = 1.5  # keys and values are given room for half as many again
MIN_CONTEXT = {"cpu": 32768, "cuda": 8192, "mlx": 8192}  # to which the usual context is lowered, if memory is short


@dataclass(frozen=True)
class Needs:
    """What a model's recorded operations show."""

    steps: Sequence[Value]
    max_context: int

    @cached_property
    def _caches(self) -> set[KvCache]:
        return {step.arguments["state"] for step in self.steps if step.op in ("attention", "select")}

    def is_shared(self, prefix: str) -> bool:
        """Whether later layers read a cache under this prefix, which must then lie on their device."""
        return any(
            step.arguments["state"].name.startswith(prefix) for step in self.steps if step.op == "shared_attention"
        )

    def cache_bytes(self, prefix: str, tokens: int) -> int:
        """Of the keys and values under a prefix, in 16 bits. A window also holds the step that is being read."""
        own = [cache for cache in self._caches if cache.name.startswith(prefix)]
        held = [min(tokens, cache.window + LONGEST_STEP) if cache.window else tokens for cache in own]
        return int(GROWTH * sum(4 * cache.heads * cache.size * n for cache, n in zip(own, held, strict=True)))


@dataclass(frozen=True)
class Plan:
    placement: Placement
    backend: Backend
    needed_bytes: int  # on that backend
    offloaded: Mapping[str, Backend] = field(default_factory=dict)  # by the prefix of tensors: what the CPU takes
    notes: tuple[str, ...] = ()
    lowered_context: int | None = None  # if the usual one would not fit
    state_bytes: int = 0  # of one chat that fills the context
    paged: bool = False  # whether it is larger than memory, so that experts are read from disk as they are needed

    @property
    def layers_on_cpu(self) -> int:
        return sum(prefix.startswith("layers.") for prefix in self.offloaded)

    @property
    def backends(self) -> list[Backend]:
        return [self.backend, *list(self.offloaded.values())[:1]]


def why_no_kernels(device: str, settings: ModelSettings) -> str | None:
    """Why plain PyTorch does the arithmetic on this device, if it does."""
    if settings.dtype == "float32":
        return "--dtype is float32"
    if device in (CPU, MLX):
        return None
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
    device: str, settings: ModelSettings, stored_dtype: str | None = None, faulty: Collection[str] = ()
) -> Backend:
    """`faulty` names the types of device whose kernels have failed their check.

    To kernels, a 16-bit `dtype` says how they keep every weight.
    """
    if device == MLX:
        from core.kernels.mlx.backend import MlxBackend

        kind = _WEIGHT_KINDS.get(settings.dtype)
        return MlxBackend(settings.dtype if kind else mlx_dtype(stored_dtype), kind)
    if type_of(device) in faulty or why_no_kernels(device, settings):
        from core.kernels.reference import TorchBackend

        if device == CPU:
            return TorchBackend()
        dtype = gpu_dtype(device, stored_dtype) if settings.dtype == "auto" else settings.dtype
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
    needs: Needs | None = None,
    *,
    replacing: bool,
) -> Plan:
    """Refuses a model that would not fit. A GPU must also hold a full context's keys and values, and the cache."""
    tensors = {key: tensor for key, tensor in tensors.items() if not stays_on_disk(key)}
    parts = _movable_parts(tensors)
    movable = min((at + 1 for at, prefix in enumerate(parts) if needs and needs.is_shared(prefix)), default=len(parts))

    def bytes_on(device: str, some: Collection[Stored] = tensors.values()) -> int:
        return sum(map(backend_for(device, settings, stored_dtype, faulty).bytes_for, some))

    def state_of(prefix: str, tokens: int) -> int:
        return needs.cache_bytes(prefix, tokens) if needs else 0

    def state_bytes(tokens: int) -> int:
        return sum(state_of(prefix, tokens) for prefix in parts)

    def needed_on(device: str) -> int:
        return bytes_on(device) + (screen_bytes(tensors) if device == CPU else state_bytes(context) + cache)

    def resident_on(device: str) -> int:
        pages = device == CPU and CPU not in faulty and not why_no_kernels(CPU, settings)
        return needed_on(device) - pages * bytes_on(device, [t for key, t in tensors.items() if _EXPERT.search(key)])

    def part_bytes_on(device: str) -> list[int]:
        tokens = 0 if device == CPU else context
        return [bytes_on(device, part) + state_of(prefix, tokens) for prefix, part in parts.items()][:movable]

    wanted = settings.device
    if device_for(wanted) == MLX and (MLX in faulty or settings.dtype == "float32"):
        wanted = CPU
    cache = MIN_CACHE_BYTES if settings.cache_memory is None else settings.cache_memory * 10**6
    context = usual = min(settings.context, needs.max_context if needs else settings.context)
    if needs and "context" not in settings.model_fields_set:
        device = device_for(wanted)
        spare = room(device, replacing=replacing) - bytes_on(device) - cache
        while context > MIN_CONTEXT[type_of(device)] and state_bytes(context) > spare:
            context = max(context // 2, MIN_CONTEXT[type_of(device)])
    placement = place(name, wanted, resident_on, replacing=replacing, part_bytes=part_bytes_on)
    device = placement.device
    plan = Plan(
        placement=placement,
        backend=backend_for(device, settings, stored_dtype, faulty),
        needed_bytes=needed_on(device) - sum(part_bytes_on(device)[: placement.offloaded]),
        lowered_context=context if context < usual else None,
        state_bytes=state_bytes(context),
        paged=device == CPU and needed_on(CPU) > max(room(CPU, replacing=replacing), resident_on(CPU)),
        offloaded=dict.fromkeys(list(parts)[: placement.offloaded], backend_for(CPU, settings, stored_dtype, faulty))
        if placement.offloaded
        else {},
    )
    notes = list(placement.notes)
    if plan.lowered_context:
        notes.append(f"Memory is short, so the context holds {context:,} tokens. --context sets another length.")
    if plan.paged:
        notes.append(f"{name} is larger than the free memory, so its experts are read from disk, which is slower.")
    reason = why_no_kernels(device, settings)
    if reason and reason.startswith("Triton"):  # the other reasons are the user's own choices
        notes.append(f"Plain PyTorch runs on the GPU, slower and with weights in 16 bits, because {reason}.")
    if plan.layers_on_cpu:
        layers = sum(prefix.startswith("layers.") for prefix in parts)
        notes.append(
            f"{name} does not fit in the GPU's free memory, "
            f"so the CPU runs {plan.layers_on_cpu} of its {layers} layers. A smaller quantization would be faster."
        )
    return replace(plan, notes=tuple(notes))


def screen_bytes(tensors: Mapping[str, Stored]) -> int:
    """What the CPU's sketch of the output head takes."""
    head = tensors.get("lm_head.weight") or tensors.get("embed_tokens.weight")
    return int((head.rows + LANES) * head.columns * SKETCH_BITS / 8) + 4096 if head and worth_screening(head) else 0


def _movable_parts(tensors: Mapping[str, Stored]) -> dict[str, list[Stored]]:
    """By prefix, in the order in which they leave a GPU that is too small.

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
    needs: Needs,
    *,
    replacing: bool,
) -> Plan:
    """Kernels that fail their check give way to plain PyTorch, and the model is placed anew."""
    kinds = {tensor.kind for tensor in tensors.values()}
    faults: dict[str, str] = {}
    while True:
        plan = plan_for(name, tensors, settings, stored_dtype, faults, needs, replacing=replacing)
        notes = ((backend, fault_note(backend, kinds, report, needs.steps)) for backend in plan.backends)
        found = {type_of(backend.device): note for backend, note in notes if note}
        if not found:
            return replace(plan, notes=(*faults.values(), *plan.notes))
        faults |= found


def fault_note(
    backend: Backend,
    kinds: Collection[Kind | Affine],
    report: Report,
    steps: Sequence[Value] = (),
    *,
    afresh: bool = False,
) -> str | None:
    """Checks kernels that have not run on this machine before, or any `afresh`."""
    if backend.key == "pytorch":
        return None
    if backend.device == CPU:
        wait_for_kernels(report)
        steps = ()  # only a GPU's kernels are compiled anew for each shape
    elif backend.device == MLX:
        backend = backend_for(MLX, ModelSettings(dtype="auto"), WIDE)  # in 16 bits, the checks' routers could flip
    fault = fault_of(backend, kinds, None if afresh else _record_of(backend.device), report, steps)
    if fault is None:
        return None
    if type_of(backend.device) == "cuda" and not still_answers(backend.device):
        raise LoadError(
            f"{backend.name} failed their check: {fault}. The GPU is of no more use to this process: "
            "start Mull again with --gpu-kernels pytorch, and report this."
        )
    cure = "report this with the output of `mull doctor`"
    if _NEEDS_COMPILER.search(fault):
        cure = "install a C compiler and Python's headers"
    stand_in = "The CPU" if backend.device == MLX else "Plain PyTorch"
    return f"{backend.name} failed their check: {fault}. {stand_in}, which is slower, takes their place: {cure}."


def _record_of(device: str) -> Path:
    if device == CPU:
        return check_record()
    if device == MLX:
        from core.kernels.mlx import backend

        return backend.check_record()
    from core.kernels.gpu import launching

    return launching.check_record(device)


def transformers_bytes(tensors: Collection[Stored], device: str, settings: ModelSettings) -> int:
    return (4 if transformers_dtype(device, settings.dtype) == "float32" else 2) * sum(
        tensor.size for tensor in tensors
    )


def shortage(expected: Expected, settings: ModelSettings) -> str | None:
    """Why the model would not fit in memory, even in place of the one that runs. None if it would."""
    tensors = quantized(expected.tensors, settings.pack)
    if isinstance(expected.weights, Folder):  # FP8 and MXFP4 come as codes and scales
        tensors = quantized(replace(expected.weights, announced=expected.tensors).tensors(), settings.pack)

    def bytes_on(device: str) -> int:
        if expected.native:
            return sum(map(backend_for(device, settings).bytes_for, tensors.values()))
        return transformers_bytes(tensors.values(), device, settings)

    try:
        if expected.native:
            plan_for(expected.name, tensors, settings, replacing=True)
        else:
            place(expected.name, settings.device, bytes_on, replacing=True)
    except LoadError as error:
        on_disk = sum(tensor.nbytes for tensor in expected.tensors.values())
        if bytes_on(CPU) < MUCH_WIDER * on_disk:
            return str(error)
        width = "at least 4.5 bits in memory" if expected.native else "16 or 32 bits in transformers"
        return f"{error} Its files have only {gigabytes(on_disk)}, but each weight takes {width}."
    return None
