"""Run as a script: compiles every kernel for a GPU that is absent, at Qwen3.5's sizes. Prints what each needs."""

import json
import sys
from functools import partial

import numpy as np
import torch
import triton
from gguf import GGMLQuantizationType as Kind
from triton.backends.compiler import GPUTarget

from core.kernels import ops
from core.kernels.check import checks_for, random_matrix
from core.kernels.gpu.backend import TritonBackend
from core.kernels.graph import Value
from core.kernels.ops import DeltaMemory, KvCache
from tests.support.operations import attended, computed, delta_results, layer_results, normal, through_experts, times

WIDTH = 256


class AbsentGpu:
    def __init__(self, name):
        nvidia = name.startswith("sm_")
        self._target = GPUTarget("cuda", int(name[3:]), 32) if nvidia else GPUTarget("hip", name, 32)

    def get_current_target(self):
        return self._target

    def get_current_device(self):
        return 0

    def get_current_stream(self, device):
        return 0


def compile_instead_of_running():
    """Returns the set that the compiled kernels will gather in."""
    compiled, run = set(), triton.JITFunction.run

    def only_compile(kernel, *arguments, warmup, **options):
        compiled.add(run(kernel, *arguments, warmup=True, **options))

    triton.JITFunction.run = only_compile
    return compiled


def launch_matmuls(backend):
    for kind in (Kind.Q4_K, Kind.Q6_K, Kind.IQ4_XS, Kind.Q8_0, Kind.BF16):
        stored = random_matrix(kind, 32, WIDTH)
        backend.matrix(stored).lookup([1])
        for tokens in (1, 4, 30, 600):
            times(backend, normal(tokens, WIDTH), stored)
    stored = random_matrix(Kind.Q4_K, 80, WIDTH)
    for tokens in (2, 200):
        through_experts(backend, stored, normal(tokens, WIDTH), [0] * tokens)
        computed(backend, partial(gelu_gated, backend.matrix(stored)), normal(tokens, WIDTH))


def gelu_gated(matrix, x):
    return ops.matmul(ops.gelu(x, tanh=True) * x, matrix, 32)


def launch_the_rest(backend):
    layer_results(backend, [[1, 1], [1, 1], [512, 512]], 256, True, True, True)
    attended(backend, (1, 1024), KvCache("", 2, 256, 512))
    attended(backend, (1, 1024), KvCache("", 2, 512))
    for check in ("attention", "indexer"):  # with sinks, and with a selection
        checks_for([], [Value("select", ())])[check](backend)
    delta_results(backend, DeltaMemory("", 16, 128, 32, 128, 4), (1, 1024))
    for size in (128, 5376):
        computed(backend, partial(normed, backend.vector(normal(size))), normal(1, 2 * size))
    backend.candidates(torch.empty(1, 248077))


def normed(weight, x):
    return ops.rms_norm(x.heads(len(weight)), weight, 1e-6)


def compiled_for(name):
    triton.runtime.driver.set_active(AbsentGpu(name))
    compiled = compile_instead_of_running()
    with np.errstate(invalid="ignore"):  # results are whatever lay in memory
        launch_matmuls(TritonBackend("cpu"))
        launch_the_rest(TritonBackend("cpu"))
    return compiled


if __name__ == "__main__":
    print(json.dumps([[kernel.name, kernel.metadata.shared] for kernel in compiled_for(sys.argv[1])]))
