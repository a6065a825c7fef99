"""What `mull doctor` finds out about this machine."""

import importlib.metadata
import platform
import statistics
import time
from dataclasses import dataclass, field
from itertools import groupby

import psutil
import torch
from gguf import GGMLQuantizationType as Kind
from llvmlite import binding

import core
from core.engine.base import Engine
from core.engine.manager import ModelManager
from core.kernels.cpu.processor import INSTRUCTION_SET
from core.kernels.threads import available_cores, dismiss_threads, use_threads
from core.model_store.catalogue import OFFERS, fits
from core.models.placement import CPU, MLX, device_for, free_bytes, gpu, nvidia_gpus, torch_device, type_of, why_no_gpu
from core.models.planning import backend_for, fault_note, why_no_kernels
from core.request.errors import LoadError
from core.request.events import Report, gigabytes
from core.request.groups import Sampling, Speed, Stopping, Thinking
from core.request.request import Message, Request
from core.system.settings import ModelSettings

PROBE_BYTES = 2**29  # far more than a cache holds


def story(tokens: int) -> Request:
    """A request for exactly so many tokens, each of which takes a step of its own."""
    return Request(
        [Message("user", "Tell me a story about the sea.")],
        Sampling(temperature=0),
        Thinking(enable_thinking=False),
        Stopping(max_tokens=tokens, ignore_eos=True),
        speed=Speed(no_speculation=True),
    )


def tokens_per_second(engine: Engine, request: Request) -> float:
    return engine.stream(request).result().finished.tokens_per_second


def memory_bandwidth(device: str) -> float:
    """Bytes a second, for PyTorch's sum of a large array: the best of three rounds."""
    memory = torch.ones(PROBE_BYTES // 4, device=torch_device(device))
    sums = 8 if device == "cpu" else 64

    def seconds() -> float:
        start = time.perf_counter()
        totals = [memory.sum() for _ in range(sums)]
        totals[-1].item()  # which waits for a GPU
        return time.perf_counter() - start

    best = min(seconds() for _ in range(3))
    dismiss_threads()
    return sums * PROBE_BYTES / best


USUAL_KINDS = (Kind.Q4_K, Kind.Q5_K, Kind.Q6_K, Kind.Q8_0, Kind.IQ4_XS, Kind.F16, Kind.BF16)
BENCH_TOKENS = 64
Row = tuple[str, str]


@dataclass
class Findings:
    rows: list[Row] = field(default_factory=list)
    bandwidths: dict[str, float] = field(default_factory=dict)  # by the type of device
    healthy: bool = True


def examine(settings: ModelSettings, report: Report) -> Findings:
    use_threads(settings.threads)
    device = device_for(settings.device)
    devices = list(dict.fromkeys([device, CPU]))  # the CPU takes what does not fit on a GPU
    findings = Findings(bandwidths={type_of(each): memory_bandwidth(each) for each in devices})
    processor = f"{binding.get_host_cpu_name()} ({platform.machine()}), {available_cores()} cores, {INSTRUCTION_SET}"
    findings.rows = [
        ("Mull", f"{core.VERSION} on Python {platform.python_version()}, {platform.platform()}"),
        ("Libraries", _libraries()),
        ("Processor", processor),
        ("Memory", _memory(CPU, psutil.virtual_memory().total, findings)),
        ("GPU", _gpu(device)),
    ]
    if device == MLX:
        findings.rows.append(("GPU memory", _memory(device, psutil.virtual_memory().total, findings)))
    if type_of(device) == "cuda":
        findings.rows.append(("GPU memory", _memory(device, torch.cuda.mem_get_info(device)[1], findings)))
    findings.rows.append(("Backend", _backend_and_why(device, settings)))
    fitting = _models_that_fit(settings)  # first, since a failed check may leave the GPU unusable
    for each in devices:
        backend = backend_for(each, settings)
        if backend.key == "pytorch":
            continue
        try:
            fault = fault_note(backend, USUAL_KINDS, report, afresh=True)
        except LoadError as error:
            fault = str(error)
        findings.rows.append(("Self-check", fault or f"{backend.name} agree with plain PyTorch"))
        findings.healthy &= fault is None
    findings.rows += fitting
    return findings


def _libraries() -> str:
    versions = [f"PyTorch {torch.__version__}"]
    for name in ("numba", "triton", "triton-windows", "mlx"):
        versions += [f"{name} {found.version}" for found in importlib.metadata.distributions(name=name)][:1]
    return ", ".join(versions)


def _memory(device: str, total: int, findings: Findings) -> str:
    bandwidth = findings.bandwidths[type_of(device)] / 1e9
    return f"{gigabytes(free_bytes(device))} free of {gigabytes(total)}, read at {bandwidth:.0f} GB/s"


def _gpu(chosen: str) -> str:
    device = gpu() if chosen == CPU else chosen
    if device is None:
        return why_no_gpu() or "none found"
    if type_of(device) != "cuda":
        return "Apple's, through MLX"
    facts = [torch.cuda.get_device_name(device), "capability {}.{}".format(*torch.cuda.get_device_capability(device))]
    return ", ".join([*facts, *(f"driver {found.driver}" for found in nvidia_gpus()[:1])])


def _backend_and_why(device: str, settings: ModelSettings) -> str:
    if settings.device != "auto":
        why = f"--device is {settings.device}"
    elif device == CPU:
        why = "there is no GPU to use"
    else:
        why = "a GPU comes first"
    chosen = f"{backend_for(device, settings).name} on {device}, because {why}"
    return " and ".join(filter(None, [chosen, why_no_kernels(device, settings)]))


def _models_that_fit(settings: ModelSettings) -> list[Row]:
    fit = fits(settings)
    rows = []
    for place in ("GPU", "CPU"):
        fitting = [offer for offer in OFFERS if fit[offer.source] == place]
        for number, (name, offers) in enumerate(groupby(fitting, lambda offer: offer.name)):
            forms = ", ".join(offer.form for offer in offers)
            rows.append(("" if number else f"Fits {place}", f"{name} in {forms}"))
    return rows or [("Fits", "no recommended model, in the memory that is free now")]


def time_model(manager: ModelManager, bandwidths: dict[str, float]) -> list[Row]:
    """Times the model that the manager has loaded: the median of three replies, after one to warm up."""
    engine = manager.engine
    info = engine.info
    speeds = [tokens_per_second(engine, story(BENCH_TOKENS)) for _ in range(4)]
    speed = statistics.median(speeds[1:])
    decoding = f"{speed:.1f} tokens/s"
    if info.bytes_per_token and info.device in bandwidths:
        read = speed * info.bytes_per_token
        decoding += (
            f", which reads {read / 1e9:.1f} GB/s of weights: {read / bandwidths[info.device]:.0%} of the bandwidth"
        )
    return [("Model", f"{info.name} on {info.runtime or 'another server'}, {info.device}"), ("Decoding", decoding)]
