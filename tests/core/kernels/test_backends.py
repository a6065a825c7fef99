"""Which backend a model gets: the self-check, a GPU that is too small or unusable, and `mull doctor`."""

import os
import re
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from dataclasses import replace
from types import SimpleNamespace

import psutil
import pytest
import torch
from gguf import GGMLQuantizationType as Kind

import core
from core import LoadError
from core.engine.local import LocalEngine
from core.kernels.check import TOLERANCE, checks_for, distance, fault_of
from core.kernels.cpu.backend import CpuBackend, CpuProgram
from core.kernels.cpu.processor import INSTRUCTION_SET
from core.kernels.graph import Value
from core.kernels.ops import KvCache
from core.kernels.threads import dismiss_threads
from core.model_store import catalogue
from core.models import placement, planning
from core.models.loading import load_model
from core.system.settings import ModelSettings
from core.weights.stored import Stored
from tests.support.commands import mull
from tests.support.servers import eventually
from tests.support.toy import TOY, asking

GPU = "cuda"


def raising(message):
    def fail(*_, **__):
        raise RuntimeError(message)

    return fail


@pytest.fixture
def unchecked(monkeypatch, tmp_path):
    monkeypatch.setattr(planning, "check_record", lambda: tmp_path / "record")


def test_a_check_that_has_passed_is_not_run_again(tmp_path, monkeypatch):
    assert fault_of(CpuBackend(), [Kind.Q4_K], tmp_path / "record") is None
    monkeypatch.setattr(CpuBackend, "matrix", raising("Broken"))
    assert fault_of(CpuBackend(), [Kind.Q4_K], tmp_path / "record") is None
    for _ in range(2):  # a failure is not recorded
        assert fault_of(CpuBackend(), [Kind.Q6_K], tmp_path / "record") == "the Q6_K matmul could not run (Broken)"


def filling(number):
    """In place of an operation: its first operand times a number."""

    def lower(program, out, **arguments):
        first = next(x for x in arguments.values() if isinstance(x, type(out)))
        program.scale(first._replace(head_count=out.head_count, size=out.size, head_stride=0), number, out)

    return lower


@pytest.mark.parametrize(
    ("broken", "replacement", "said"),
    [
        ("gated_delta", filling(0.0), r"the delta rule came out wrong by \d+%.*doctor"),
        ("attention", filling(float("nan")), "the attention came out wrong"),
        ("layer_norm", filling(1.0), "the vision tower's steps came out wrong"),
        ("activation", raising("Failed to find C compiler."), "could not run.*install a C compiler"),
    ],
)
def test_kernels_that_fail_their_check_give_way_to_pytorch(unchecked, monkeypatch, broken, replacement, said):
    monkeypatch.setattr(CpuProgram, broken, replacement)
    with closing(core.load("demo")) as engine:
        assert engine.info.runtime == "PyTorch"
        assert re.search(said, engine.info.notes[0])
        assert engine.stream(asking("Hello")).result().answer == "Hello! How can I help?"


@pytest.mark.skipif(sys.platform != "linux", reason="needs GNU OpenMP")
def test_a_thread_can_dismiss_its_idle_threads_and_still_compute():
    def own_threads():
        return {thread.id for thread in psutil.Process().threads()}

    def compute():
        torch.set_num_threads(2)
        before = own_threads()
        assert torch.ones(10**6).sum() == 10**6
        started = own_threads() - before
        dismiss_threads()
        assert started and eventually(lambda: not started & own_threads())
        assert torch.ones(10**6).sum() == 10**6

    with ThreadPoolExecutor(1) as thread:
        thread.submit(compute).result()


def with_gpu(monkeypatch, gpu_bytes, memory_bytes=10**11):
    def free(device):
        return gpu_bytes + placement.GPU_WORKING_BYTES if device == GPU else memory_bytes

    for module in (placement, catalogue):
        monkeypatch.setattr(module, "gpu", lambda: GPU)
    monkeypatch.setattr(placement, "free_bytes", free)
    monkeypatch.setattr(placement, "_free_after_release", free)


def plan(config=None, **settings):
    """For twelve tensors of 100 MB each in 16 bits. Triton is not imported, since other tests say how it runs."""
    names = ["embed_tokens.weight", "lm_head.weight", *(f"layers.{number}.weight" for number in range(10))]
    tensors = dict.fromkeys(names, Stored(50_000, 1000, Kind.F16, raising("It is not read")))
    settings = ModelSettings(
        **{"device": "auto", "gpu_kernels": "pytorch", "dtype": "float16", "cache_memory": 0} | settings
    )
    return planning.plan_for("m", tensors, settings, needs=config, replacing=False)


def test_a_gpus_plan_counts_the_context_and_the_cache(monkeypatch):
    steps = [Value("attention", (), {"state": KvCache(f"layers.{number}.", 2, 128)}) for number in range(10)]
    config = planning.Needs(steps, 10**6)  # 10 kB for each token
    with_gpu(monkeypatch, 2300 * 10**6)
    assert (plan(config).lowered_context, plan(config).offloaded) == (None, {})
    short = plan(config, cache_memory=None)
    assert (short.lowered_context, short.offloaded) == (32768, {}) and "32,768" in short.notes[0]
    assert plan(config, context=131072).layers_on_cpu == 3


def test_a_models_own_heads_are_checked():
    steps = load_model(str(TOY / "odd"), ModelSettings()).model.forward.graph.steps
    names = checks_for([], steps).keys() - checks_for([]).keys()
    assert sorted(name.split()[0] for name in names) == ["attention", "delta"]
    assert all(distance(CpuBackend(), checks_for([], steps)[name]) < TOLERANCE for name in names)


def test_the_prompt_cache_is_sized_by_the_machine(monkeypatch, loaded):
    monkeypatch.setattr("psutil.virtual_memory", lambda: SimpleNamespace(total=64 * 10**9))
    for free, budget in ((10.5e9, 4e9), (1e9, 512e6), (60e9, 16e9)):
        monkeypatch.setattr(placement, "free_bytes", lambda _, free=free: int(free))
        with closing(LocalEngine(replace(loaded, state_bytes=2 * 10**9), ModelSettings())) as engine:
            assert engine.store.budget == budget


@pytest.mark.parametrize("device", ["auto", "cuda"])
def test_a_small_gpu_gives_up_the_embedding_and_then_the_first_layers(monkeypatch, device):
    with_gpu(monkeypatch, 1150 * 10**6)
    assert (list(plan(device=device).offloaded), plan(device=device).notes) == (["embed_tokens."], ())
    with_gpu(monkeypatch, 850 * 10**6)
    split = plan(device=device)
    assert list(split.offloaded) == ["embed_tokens.", "layers.0.", "layers.1.", "layers.2."]
    assert [backend.device for backend in split.backends] == ["cuda", "cpu"]
    assert split.needed_bytes == 800 * 10**6
    assert "the CPU runs 3 of its 10 layers" in split.notes[0]


def test_a_gpu_without_room_for_one_layer_is_left_out(monkeypatch):
    with_gpu(monkeypatch, 150 * 10**6)
    assert (plan().backend.device, plan().offloaded) == ("cpu", {})
    assert plan().notes[0].endswith("so it runs on the CPU.")


def test_a_model_that_gpu_and_memory_cannot_hold_together_is_refused(monkeypatch):
    with_gpu(monkeypatch, 850 * 10**6, memory_bytes=800 * 10**6)
    with pytest.raises(LoadError, match="choose a smaller model"):
        plan()


def test_without_triton_the_gpu_runs_pytorch_and_says_so(monkeypatch):
    with_gpu(monkeypatch, 10**10)
    monkeypatch.setattr(planning, "triton_fault", planning.triton_fault.__wrapped__)
    monkeypatch.setitem(sys.modules, "core.kernels.gpu.backend", None)  # which makes its import fail
    found = plan(gpu_kernels="auto")
    assert (found.backend.name, found.backend.device) == ("PyTorch", GPU)
    assert "install triton" in found.notes[0]


def test_a_fault_that_takes_the_gpu_down_names_the_way_round_it(monkeypatch):
    backend = CpuBackend()
    backend.device = GPU
    monkeypatch.setattr(planning, "fault_of", lambda *_: "the layers could not run (an illegal memory access)")
    monkeypatch.setattr("torch.cuda.synchronize", raising("an illegal memory access"))
    with pytest.raises(LoadError, match=r"illegal memory access.*--gpu-kernels pytorch"):
        planning.fault_note(backend, [], print, afresh=True)


def test_a_quantized_model_fits_a_gpu_by_its_quantized_size(monkeypatch):
    with_gpu(monkeypatch, 8 * 10**9)
    monkeypatch.setattr(planning, "triton_fault", lambda: None)
    nine = "unsloth/Qwen3.5-9B-GGUF:Q4_K_M"
    assert catalogue.fits(ModelSettings(device="auto"))[nine] == "GPU"
    assert catalogue.fits(ModelSettings(device="auto", gpu_kernels="pytorch"))[nine] == "CPU"


@pytest.mark.parametrize(
    ("listed", "cuda", "visible", "cure"),
    [
        ("NVIDIA GeForce RTX 4060, 8.9, 581.15", None, "0", "built without CUDA: install one with it"),
        ("NVIDIA GeForce GTX 1080, 6.1, 581.15", "13.0", "0", "too old for CUDA 13: install PyTorch for CUDA 12.6"),
        (
            "NVIDIA GeForce RTX 3060, 8.6, 550.54",
            "13.0",
            "0",
            "driver, 550.54, is too old for CUDA 13: update it to 580",
        ),
        ("NVIDIA GeForce RTX 3060, 8.6, 581.15", "13.0", "", "CUDA_VISIBLE_DEVICES hides it"),
        ("NVIDIA A100, [N/A], [N/A]", "13.0", "0", "cannot start it"),
    ],
)
def test_a_gpu_that_cannot_be_used_is_named_with_the_cure(monkeypatch, tmp_path, listed, cuda, visible, cure):
    program = tmp_path / "nvidia-smi"
    program.write_text(f"#!/bin/sh\necho '{listed}'\n")
    program.chmod(0o755)
    monkeypatch.setenv("PATH", f"{tmp_path}{os.pathsep}{os.environ['PATH']}")
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
    monkeypatch.setattr(torch.version, "cuda", cuda)
    monkeypatch.setattr(placement, "gpu", lambda: None)
    (note,) = placement.place("m", "auto", lambda _: 1).notes
    assert listed.partition(",")[0] in note and cure in note
    assert placement.place("m", "cpu", lambda _: 1).notes == ()
    with pytest.raises(LoadError, match=cure):
        placement.place("m", "cuda", lambda _: 1)


def test_the_doctor_describes_the_machine_and_times_a_model():
    result = mull("doctor", "--bench", "--model", "demo")
    rows = {line[:12].strip(): line[12:] for line in result.stdout.splitlines()}
    assert result.exit_code == 0
    assert rows["Processor"].endswith(INSTRUCTION_SET)
    assert re.fullmatch(r"[\d.]+ [GM]B free of [\d.]+ GB, read at \d+ GB/s", rows["Memory"])
    assert rows["Backend"] == "Mull's kernels on cpu, because --device is cpu"
    assert rows["Self-check"].startswith("Mull's kernels agree")
    assert rows["Fits CPU"].startswith("Qwen3.5-0.8B in Q4_K_M")
    assert re.fullmatch(r"[\d.]+ tokens/s, which reads .* \d+% of the bandwidth", rows["Decoding"])


def test_the_doctor_checks_afresh_and_fails_if_the_kernels_do(monkeypatch):
    monkeypatch.setattr(CpuProgram, "rope", raising("Illegal instruction"))
    result = mull("doctor")
    assert result.exit_code == 1
    assert "the attention could not run (Illegal instruction)" in result.stdout


@pytest.mark.parametrize(("bf16", "usual", "wide"), [(True, "bfloat16", "bfloat16"), (False, "float16", "float32")])
def test_a_model_that_overflows_float16_never_gets_it(monkeypatch, bf16, usual, wide):
    monkeypatch.setattr(torch.cuda, "is_bf16_supported", lambda **_: bf16)
    assert [placement.gpu_dtype("cuda", stored) for stored in ("bfloat16", placement.WIDE)] == [usual, wide]
